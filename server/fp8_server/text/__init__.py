"""A conversation to token ids, and token ids to events. No HTTP, and no torch."""
