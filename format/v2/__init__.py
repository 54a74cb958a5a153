"""Format v2: chunks are folded into their message, and an event marks the inherited part."""
