"""Matrix products with FP8 weights: the backends, the choice among them, and the layers built on them."""
