"""Making a staged log a session's live one. Every session is made here, and every live log is replaced here."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress

from turnlog.backends import Change, Claim, Entry, Header, StoredLog
from turnlog.core.age import last_active
from turnlog.core.follow.cache import load_checkpoint, read_through
from turnlog.core.follow.state import LogState
from turnlog.core.labels import TITLE, require_labels
from turnlog.core.manifest import Manifest
from turnlog.core.read import SessionReader
from turnlog.core.write.staging import Staged, stage_current
from turnlog.format.errors import REFUSALS, ConfigError, SessionNotFoundError, TurnlogError
from turnlog.format.header import CURRENT_VERSION, inspect_header

logger = logging.getLogger(__name__)


def publish(
    sessions: SessionReader,
    claim: Claim,
    staged: Staged,
    *,
    labels: Mapping[str, str | None],
    replacing: Entry | None = None,
    manifest: Manifest | None = None,
    discard_displaced: bool = False,
    add: Sequence[StoredLog] = (),
    drop: Sequence[StoredLog] = (),
    tails: Sequence[bytes] = (),
    drop_tails: Sequence[str] = (),
) -> None:
    """Make a session, or replace the live log of the one given, in one commit with its labels. Then save a checkpoint.

    The caller holds the log's attachments. A session that is replaced keeps the labels that `labels` does not name.
    The last five arguments are those of `Change`.
    """
    if labels:
        require_labels(sessions.backend)
    change = Change(
        expected=replacing.live.revision if replacing else None,
        live=staged.log,
        fork=staged.fork,
        notes=manifest.encode() if manifest else b"",
        labels=labels,
        discard_displaced=discard_displaced,
        add=tuple(add),
        drop=tuple(drop),
        tails=tuple(tails),
        drop_tails=tuple(drop_tails),
    )
    claim.commit(change)
    if staged.state:
        staged.state.save(claim)
    else:
        refresh_checkpoint(sessions, claim, staged.session_id)


def publish_empty(sessions: SessionReader, claim: Claim, header: Header, labels: Mapping[str, str]) -> LogState:
    """Make a session that has no event yet, and return its state."""
    if direct := sessions.backend.access.direct:
        if labels:
            require_labels(sessions.backend)
        line = header.to_line()
        state = LogState(sessions, inspect_header(line).require())
        state.activity_saved_at = direct.create(claim, line, labels, state.last_active)
        state.note_append(state.activity_saved_at, 0)
        return state
    staged = stage_current(sessions, claim, header, ())
    publish(sessions, claim, staged, labels=labels)
    return staged.state


def inherited_labels(original: Entry) -> dict[str, str]:
    """The labels of a session that is derived from this one. It gets a title of its own."""
    return {key: value for key, value in original.labels.items() if key != TITLE}


def parents_labels(sessions: SessionReader, header: Header) -> dict[str, str]:
    """The labels that a new session inherits from the parent that its header names, which need not exist."""
    if header.parent_session:
        with suppress(SessionNotFoundError, ConfigError):  # The second means that the store is still to be made.
            return inherited_labels(sessions.backend.stat(header.parent_session))
    return {}


def refresh_checkpoint(sessions: SessionReader, claim: Claim, session_id: str) -> None:
    """Save the checkpoint and the time of the last event, for rows that were not decoded. Failing does no harm."""
    if (checkpoints := sessions.backend.checkpoints) is None:
        return
    try:
        entry = sessions.entry(session_id)
        if entry.inspection.version == CURRENT_VERSION:
            with suppress(*REFUSALS):  # A log that is refused gets no checkpoint.
                state = load_checkpoint(sessions, entry) or read_through(sessions, entry)
                if state.is_appendable:
                    state.save(claim)
                    return
        if (active := last_active(sessions.backend, entry)) is not None:
            checkpoints.save(claim, entry.live.revision, active, None)
    except TurnlogError as error:
        logger.warning("the checkpoint of session %r was not saved: %s", session_id, error.reason)
