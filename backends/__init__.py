"""Where logs are kept. These names, and `turnlog.backends.testing`, are all that a backend's author needs."""

from turnlog.backends.attachments import Attachments, Hold, WritableAttachments
from turnlog.backends.contract import Backend, Claim
from turnlog.backends.reader import LogReader
from turnlog.backends.records import ActivityQuery, Change, Entry, ForkPoint, StoredLog, tail_name
from turnlog.backends.registry import open_backend, without_password
from turnlog.format.attachments import AttachmentRef
from turnlog.format.header import Header, inspect_header

__all__ = [
    "ActivityQuery",
    "AttachmentRef",
    "Attachments",
    "Backend",
    "Change",
    "Claim",
    "Entry",
    "ForkPoint",
    "Header",
    "Hold",
    "LogReader",
    "StoredLog",
    "WritableAttachments",
    "inspect_header",
    "open_backend",
    "tail_name",
    "without_password",
]
