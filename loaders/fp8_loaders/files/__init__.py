"""Where a checkpoint's bytes are, and reading them."""
