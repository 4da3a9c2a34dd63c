"""The processes that hold an engine: starting them, commanding them, and joining them as ranks."""
