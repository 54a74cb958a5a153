"""Format v1: v0 without its legacy shapes."""
