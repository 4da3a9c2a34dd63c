"""What all protocols share: sockets, limits, admission and metrics."""
