"""What all Triton kernels share. A CPU build of torch brings no Triton, so import these only on a GPU's path."""
