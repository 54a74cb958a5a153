"""Opening a session for a `Writer`: making a new one, or going on with one that is there."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress

from turnlog.backends import Header
from turnlog.conversation.batch import now
from turnlog.core.follow.cache import StateCache
from turnlog.core.write.publish import parents_labels, publish_empty
from turnlog.core.write.writer import LogWriter, make_appendable
from turnlog.format.current import encode, resume_rows
from turnlog.format.errors import ConfigError, SessionExistsError, SessionNotFoundError, error_context


def create(cache: StateCache, header: Header, labels: Mapping[str, str]) -> LogWriter:
    """Make an empty session, with these labels and those of its parent."""
    sessions = cache.sessions
    with error_context(header.id, sessions.backend.location), ExitStack() as on_error:
        claim = on_error.enter_context(sessions.backend.claim(header.id, creating=header))
        state = publish_empty(sessions, claim, header, {**parents_labels(sessions, header), **labels})
        on_error.pop_all()
    return LogWriter(cache, claim, state)


def resume_or_create(cache: StateCache, header: Header, labels: Mapping[str, str]) -> LogWriter:
    """Go on with the session that has the header's id, or make it if there is none."""
    with suppress(SessionNotFoundError, ConfigError):  # The second means that the store itself is still to be made.
        return resume(cache, header.id)
    try:
        return create(cache, header, labels)
    except SessionExistsError:  # Another writer has just made it, or it is another owner's.
        with suppress(SessionNotFoundError):
            return resume(cache, header.id)
        raise


def resume(cache: StateCache, session_id: str) -> LogWriter:
    """See `Store.resume`."""
    sessions = cache.sessions
    if cache.get(session_id) is None:
        sessions.entry(session_id)  # A foreign log is refused before even a lock is left beside it.
    with error_context(session_id, sessions.backend.location), ExitStack() as on_error:
        claim = on_error.enter_context(sessions.backend.claim(session_id))
        log = LogWriter(cache, claim, make_appendable(cache, claim, sessions.entry(session_id)))
        _mark_resumed(log)
        on_error.pop_all()
    return log


def _mark_resumed(log: LogWriter) -> None:
    """Close what a crash left open. A marker by itself waits for the first thing said, so that a look is no write."""
    validator = log.state.validator
    lines = [encode(row) for row in resume_rows(validator, now())]
    can_wait = len(lines) == 1 and validator.compaction.open is None  # Only a marker abandons a compaction.
    if can_wait:
        log.state.snapshot()  # What the writer goes back to if it drops the marker.
    log.append_lines(lines, hold=can_wait)
