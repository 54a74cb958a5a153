"""Format v3: the system prompt is a message."""
