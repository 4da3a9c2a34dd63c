"""Which tokens run next, and where their state lies. Plain Python, with no tensors."""
