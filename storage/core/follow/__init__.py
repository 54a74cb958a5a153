"""Following a log to its end without reading all of it: states, checkpoints, cursors and messages."""
