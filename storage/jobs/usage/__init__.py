"""Counting tokens: `answers` finds them in a log, `job` adds them up, and `prices` turns them into money."""
