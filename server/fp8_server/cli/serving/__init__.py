"""How `serve` reads a command line, whether it was written for TGI or for vLLM."""
