"""The images and files that logs refer to. `turnlog.backends.attachments` explains how holds keep them safe.

`content` reads and adds one, `carry` takes them from one store to another, and `cleanup` deletes the unused ones.
"""

from turnlog.core.attachments.carry import carry, fetch, hold_references, references_of
from turnlog.core.attachments.cleanup import Cleanup
from turnlog.core.attachments.content import Source, attach, find_fault, read_checked, require_reference, summarize

__all__ = [
    "Cleanup",
    "Source",
    "attach",
    "carry",
    "fetch",
    "find_fault",
    "hold_references",
    "read_checked",
    "references_of",
    "require_reference",
    "summarize",
]
