"""The current format version's codec, rules and event types, under names that carry no version number.

Code outside `format/` imports them from here and never from a version's folder, so a new version changes no caller.
"""

from turnlog.format.v4.closers import closers, fork_rows, resume_rows
from turnlog.format.v4.codec import V4Codec as CurrentCodec
from turnlog.format.v4.codec import abridged_lines, encode, parse_abridged
from turnlog.format.v4.drafts import Draft, draft_line, is_plain_json
from turnlog.format.v4.event_types import GROUPS, KNOWN_TYPES, PAUSE, PIECE, SURFACE_TYPES, UNPAUSE
from turnlog.format.v4.inbox import Inbox
from turnlog.format.v4.messages import may_be_message, message_for_model, surface_of, visible_messages
from turnlog.format.v4.surface import Range, Surface
from turnlog.format.v4.unlisted import unlisted_values
from turnlog.format.v4.validator import RULES_VERSION, Validator, is_known

__all__ = [
    "GROUPS",
    "KNOWN_TYPES",
    "PAUSE",
    "PIECE",
    "RULES_VERSION",
    "SURFACE_TYPES",
    "UNPAUSE",
    "CurrentCodec",
    "Draft",
    "Inbox",
    "Range",
    "Surface",
    "Validator",
    "abridged_lines",
    "closers",
    "draft_line",
    "encode",
    "fork_rows",
    "is_known",
    "is_plain_json",
    "may_be_message",
    "message_for_model",
    "parse_abridged",
    "resume_rows",
    "surface_of",
    "unlisted_values",
    "visible_messages",
]
