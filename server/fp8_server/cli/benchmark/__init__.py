"""What `bench` sends, and how it times the answers."""
