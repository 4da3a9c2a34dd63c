"""Checkpoint files: the hub, safetensors, FP8 dialects and the load plan."""
