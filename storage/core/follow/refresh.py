"""Bringing a session's checkpoint up to date, after a job has written rows that it did not decode."""

import logging

from turnlog.backends import Claim
from turnlog.core.age import last_active
from turnlog.core.follow.states import load_checkpoint, read_through
from turnlog.core.read import SessionReader
from turnlog.format.errors import REFUSALS, TurnlogError
from turnlog.format.header import CURRENT_VERSION

logger = logging.getLogger(__name__)


def refresh_checkpoint(sessions: SessionReader, claim: Claim, session_id: str) -> None:
    """Save the checkpoint of a current log, and the time of any log's last event. Failing does no harm."""
    try:
        entry = sessions.entry(session_id)
        if entry.inspection.version == CURRENT_VERSION:
            try:
                state = load_checkpoint(sessions, entry) or read_through(sessions, entry)
                if state.is_appendable:
                    state.save(claim)
                    return
            except REFUSALS:
                logger.debug("session %r is refused, so it gets no checkpoint", session_id)
        if (active := last_active(sessions.backend, entry)) is not None:
            claim.save_checkpoint(entry.live.revision, active, None)
    except TurnlogError as error:
        logger.warning("the checkpoint of session %r was not saved: %s", session_id, error.reason)
