"""Weights for a model that is already loaded: adapters, another checkpoint, or a trainer's tensors."""
