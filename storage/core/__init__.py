"""What a store does to one session: read, append, rewrite, delete and repair."""
