"""Where logs are kept. These names, and `turnlog.backends.testing`, are all that a backend's author needs."""

from turnlog.backends.contract import Backend, Claim
from turnlog.backends.reader import LogReader
from turnlog.backends.records import ActivityQuery, Change, Entry, ForkPoint, StoredLog, tail_name
from turnlog.backends.registry import open_backend, without_password
from turnlog.format.header import Header, inspect_header

__all__ = [
    "ActivityQuery",
    "Backend",
    "Change",
    "Claim",
    "Entry",
    "ForkPoint",
    "Header",
    "LogReader",
    "StoredLog",
    "inspect_header",
    "open_backend",
    "tail_name",
    "without_password",
]
