"""A model: blocks that declare what they need, families that arrange them, and the decoder that runs them."""
