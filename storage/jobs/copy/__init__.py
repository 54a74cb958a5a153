"""The copy job. `job` chooses the sessions, and `session` copies each: `inventory`, then `decide`, then `apply`.

If the target is a zip, `export` writes it instead.
"""
