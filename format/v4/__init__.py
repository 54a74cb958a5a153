"""Format v4, the current one: tool results have a role of their own, and a parent lists its subagents."""
