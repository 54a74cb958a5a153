"""Where logs are kept. These names, and `turnlog.backends.testing`, are all that a backend's author needs."""

from turnlog.backends.attachments import Attachments, Hold, WritableAttachments, not_stored
from turnlog.backends.blobs import Blob, BlobStore
from turnlog.backends.contract import Access, Backend, Batch, Batches, Checkpoints, Claim, Index, Labels, Monitor
from turnlog.backends.reader import BLOCK_BYTES, LogReader, regroup, slices, whole_rows
from turnlog.backends.records import (
    ActivityQuery,
    Change,
    Entry,
    ForkPoint,
    StoredLog,
    merge_labels,
    resolve,
    tail_name,
)
from turnlog.backends.registry import open_backend, without_password
from turnlog.format.attachments import AttachmentRef
from turnlog.format.errors import (
    AttachmentNotFoundError,
    BackendError,
    ConfigError,
    CorruptLogError,
    SessionExistsError,
    SessionLockedError,
    SessionNotFoundError,
    TurnlogError,
    UnsupportedFormatError,
    WriteConflictError,
    error_context,
)
from turnlog.format.header import Header, Inspection, inspect_header, malformed

__all__ = [
    "BLOCK_BYTES",
    "Access",
    "ActivityQuery",
    "AttachmentNotFoundError",
    "AttachmentRef",
    "Attachments",
    "Backend",
    "BackendError",
    "Batch",
    "Batches",
    "Blob",
    "BlobStore",
    "Change",
    "Checkpoints",
    "Claim",
    "ConfigError",
    "CorruptLogError",
    "Entry",
    "ForkPoint",
    "Header",
    "Hold",
    "Index",
    "Inspection",
    "Labels",
    "LogReader",
    "Monitor",
    "SessionExistsError",
    "SessionLockedError",
    "SessionNotFoundError",
    "StoredLog",
    "TurnlogError",
    "UnsupportedFormatError",
    "WritableAttachments",
    "WriteConflictError",
    "error_context",
    "inspect_header",
    "malformed",
    "merge_labels",
    "not_stored",
    "open_backend",
    "regroup",
    "resolve",
    "slices",
    "tail_name",
    "whole_rows",
    "without_password",
]
