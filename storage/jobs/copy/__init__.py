"""The copy job. `job` chooses the sessions, and `session` copies each: `inventory`, then `decide`, then `apply`."""
