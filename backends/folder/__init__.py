"""The backend for a sessions folder as the harness keeps it, plain or compressed. See docs/folder-layout.md.

`backend` is the entry point, and `root` is the folder as a whole. Reading goes through `lookup` (find a session),
`search` (where an id is), `snapshot` (what its folder holds) and `entries` (what to report). Writing goes through
`acquire` (take the lock), `claim` (the operations), `planner` (plan the renames) and `session_dir` (make them).
`layout` has all the names, and each `*file` module has one kind of file.
"""
