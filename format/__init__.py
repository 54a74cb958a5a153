"""The session log format, in every version: how to read it, check it, convert it and repair it. It does no I/O.

- `header` reads a log's first line, and `restore` turns the rest into checked events.
- `v0`, `v1` and so on hold each version's codec and its step to the next. `chain` joins them.
- `current` is what the rest of turnlog uses of the latest version.
- `repairs` mends logs that the above refuse.
"""
