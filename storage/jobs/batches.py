"""Running a job's task on small sessions in batches, where a store can serve many in one round trip."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from turnlog.backends import Backend, Batch, Entry
from turnlog.format.errors import ConfigError, TurnlogError
from turnlog.report import Outcome

logger = logging.getLogger(__name__)

# These two bound the memory that a batch takes.
_MOST_SESSIONS = 64
_SMALL_BYTES = 256 << 10
_FEWEST_SESSIONS = 3  # Fewer are served as quickly one by one.
# A batch ends after this long, so that a slow job neither works from an old state nor holds back what it has done.
_LONGEST_SECONDS = 2.0

# Runs the task on one session, with a backend for each of the job's stores.
Attempt = Callable[[Sequence[Backend], str], Outcome]


def is_small(entry: Entry) -> bool:
    return sum(log.size for log in (entry.live, *entry.backups)) <= _SMALL_BYTES


def in_batches(
    attempt: Attempt, backends: Sequence[Backend], small: Sequence[Collection[str]], ids: Sequence[str]
) -> Iterator[Outcome]:
    """Each session's outcome. `small` has, for each store, the ids that a batch may take.

    Those sessions are fetched from the first store, and made in the second, if there is one.
    """
    done, size = 0, _MOST_SESSIONS
    while done < len(ids):
        before = done
        for outcome in _one_batch(attempt, backends, small, ids[done : done + size]):
            done += 1
            yield outcome
        size = min(2 * (done - before) + _FEWEST_SESSIONS, _MOST_SESSIONS)


def _one_batch(
    attempt: Attempt, backends: Sequence[Backend], small: Sequence[Collection[str]], ids: Sequence[str]
) -> Iterator[Outcome]:
    """The outcomes of the first sessions, in any order: of one at least, and of as many as there is time for."""
    batches = [
        _begin(backend, [each for each in ids if each in allowed], creating=place > 0)
        for place, (backend, allowed) in enumerate(zip(backends, small, strict=True))
    ]
    new = batches[-1]
    uncommitted: dict[str, Outcome] = {}
    deadline = time.monotonic() + _LONGEST_SECONDS
    for session_id in ids:
        chosen = [
            batch.backend if batch and session_id in batch.ids else backend
            for batch, backend in zip(batches, backends, strict=True)
        ]
        outcome = attempt(chosen, session_id)
        if not outcome.ok and chosen != list(backends):
            yield attempt(backends, session_id)  # The batch may be out of date, or unable to take the session.
        elif new and new.commit and session_id in new.ids:
            uncommitted[session_id] = outcome
        else:
            yield outcome
        if time.monotonic() > deadline:
            break
    if new and new.commit and uncommitted:
        try:
            new.commit(uncommitted)
        except TurnlogError as error:
            logger.info("%d sessions are written one by one: %s", len(uncommitted), error.reason)
            yield from (attempt(backends, session_id) for session_id in uncommitted)
        else:
            yield from uncommitted.values()


def _begin(backend: Backend, ids: Sequence[str], *, creating: bool) -> Batch | None:
    if len(ids) < _FEWEST_SESSIONS or backend.batches is None:
        return None
    try:
        return backend.batches.creating(ids) if creating else backend.batches.fetch(ids)
    except ConfigError:
        raise
    except TurnlogError as error:  # One by one, only the sessions that are at fault fail.
        logger.info("%d sessions are read one by one: %s", len(ids), error.reason)
        return None
