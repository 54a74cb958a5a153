"""Format v0: one event a streamed chunk, packed on disk, and several legacy shapes."""
