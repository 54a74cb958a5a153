"""The header of a new session, checked as a reader would check it before anything is stored."""

from collections.abc import Callable, Mapping
from typing import Any

from turnlog.backends.attachments import PENDING_SUFFIX
from turnlog.format.current import encode
from turnlog.format.errors import InvalidEventError
from turnlog.format.header import CURRENT_VERSION, Header, inspect_header, unlisted_in


def new_header(location: str, session_id: str | None, **members: Any) -> Header:
    """A header with these members, under a new random id unless one is given. An error names `location`."""
    if session_id is None:
        from uuid import uuid4

        session_id = f"session-{uuid4()}"
    header = _checked(location, lambda: Header(id=session_id, **members).to_line())
    if unlisted := unlisted_in(header):
        raise InvalidEventError(f"no session was created: {unlisted}", location=location)
    return header


def header_from_dict(location: str, members: Mapping[str, Any]) -> Header:
    """The header that a harness gives in the shape of `Header.to_dict()`.

    It may leave out `delegationDepth`, and may have keys and values that this build does not know.
    """
    return _checked(location, lambda: encode({"type": "session", "delegationDepth": 0, **members}))


def _checked(location: str, make_line: Callable[[], bytes]) -> Header:
    try:
        found = inspect_header(make_line())
    except TypeError as error:
        raise InvalidEventError(f"no session was created: {error}", location=location) from None
    if found.header is None:
        raise InvalidEventError(f"no session was created: {found.finding}", location=location)
    if found.version != CURRENT_VERSION:
        raise InvalidEventError(f"no session was created: its version is not {CURRENT_VERSION}", location=location)
    if found.header.id.endswith(PENDING_SUFFIX):  # It would share its attachments with another session's uploads.
        raise InvalidEventError(f"no session was created: an id cannot end in {PENDING_SUFFIX!r}", location=location)
    return found.header
