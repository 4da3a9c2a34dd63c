"""What models are made of. A block is a frozen description that declares its weights and state, and builds a module."""
