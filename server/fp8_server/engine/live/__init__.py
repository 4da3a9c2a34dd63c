"""Changing an engine while it runs: its adapters, its weights, and whether it holds the GPU's memory."""
