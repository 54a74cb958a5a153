"""Choosing a job's sessions, and running its task on each: here, or on any `concurrent.futures.Executor`."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import msgspec

from turnlog.backends import Entry
from turnlog.config import Settings
from turnlog.core.read import REFUSALS, ChildIds, SessionReader
from turnlog.core.subagents import Family
from turnlog.format.errors import ConfigError, SessionNotFoundError, TurnlogError, WriteConflictError
from turnlog.format.header import CURRENT_VERSION
from turnlog.report import Outcome, Report
from turnlog.store import Store

if TYPE_CHECKING:
    from concurrent.futures import Executor

# Called with each outcome as it comes, and the number of sessions in the job.
Progress = Callable[[Outcome, int], object]
# Takes the `SessionReader` of each of the job's stores, a session's id, and its `ChildIds`. Must pickle.
Task = Callable[..., Outcome]
_Outcome = TypeVar("_Outcome", bound=Outcome)

# Each batch opens the stores anew. This many keep that cheap, and the workers evenly loaded.
_BATCHES = 64
_LOOKS = 3


class Filter(msgspec.Struct, frozen=True, kw_only=True):
    """Narrows a job to some sessions. Ages count from the last write, and one that is unknown matches none."""

    project: str | None = None  # The `cwd` of the header.
    newer_than: timedelta | None = None
    older_than: timedelta | None = None

    def admits(self, entry: Entry) -> bool:
        modified, header = entry.live.modified, entry.inspection.header
        age = timedelta(seconds=time.time() - modified) if modified else None
        cwd = header.cwd if header else None
        return (
            (self.project is None or (cwd is not None and cwd.rstrip("/\\") == self.project.rstrip("/\\")))
            and (self.newer_than is None or (age is not None and age <= self.newer_than))
            and (self.older_than is None or (age is not None and age >= self.older_than))
        )


class _Listed(NamedTuple):
    id: str
    child_ids: Sequence[str]
    old_revision: str | None  # Only for an old log, whose events depend on its subagents.

    def children_now(self, logs: SessionReader) -> ChildIds:
        """A log that has grown since the listing may have started subagents too."""
        has_grown = self.old_revision is not None and logs.backend.stat(self.id).live.revision != self.old_revision
        return None if has_grown else self.child_ids


def require_stores(*stores: object) -> None:
    for store in stores:
        if not isinstance(store, Store):
            raise ConfigError(f"a job takes the store that turnlog.open returns, not a {type(store).__name__}")


class Job:
    """The store is listed once, which also settles where each session is, and who is whose subagent."""

    def __init__(
        self,
        store: Store,
        ids: Iterable[str] | None,
        where: Filter | None,
        progress: Progress | None,
        *,
        with_subagents: bool,
    ) -> None:
        require_stores(store)
        self._progress = progress
        self._settings: list[Settings] = []
        self._locations: list[dict[str, str]] = []
        self.logs: list[SessionReader] = []
        listing = store.backend.list()
        self.add_store(store, listing)
        self.entries = {entry.id: entry for entry in listing}
        self.family = Family(listing)
        named = sorted(self.entries) if ids is None else list(dict.fromkeys([ids] if isinstance(ids, str) else ids))
        found = [each for each in named if each in self.entries and (not where or where.admits(self.entries[each]))]
        self.ids = self.family.with_descendants(found) if with_subagents else found
        missing = [each for each in named if each not in self.entries]
        self._total = len(self.ids) + len(missing)
        self._outcomes: list[Outcome] = []
        for session_id in missing:
            self.record(Outcome(session_id, "failed", f"{store.location} has no such session"))

    def add_store(self, store: Store, listing: Iterable[Entry]) -> None:
        locations = {entry.id: entry.live.location for entry in listing if not entry.is_doubled}
        self._settings.append(store.settings)
        self._locations.append(locations)
        self.logs.append(_logs_of(store, locations))

    def record(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)
        if self._progress:
            self._progress(outcome, self._total)

    def run(self, task: Task, executor: "Executor | None", waves: Iterable[Sequence[str]] | None = None) -> Report:
        """A wave starts when the one before it is done. By default all the job's sessions are one wave."""
        if any(logs.backend.is_process_local for logs in self.logs):
            executor = None  # A worker would open a store of its own.
        for wave in [self.ids] if waves is None else waves:
            work = [self._listed(self.entries[session_id]) for session_id in wave]
            for outcome in self._elsewhere(task, work, executor) if executor else _perform(task, self.logs, work):
                self.record(outcome)
        return self.report()

    def report(self) -> Report:
        return Report(self._outcomes)

    def _listed(self, entry: Entry) -> _Listed:
        is_old = entry.inspection.version != CURRENT_VERSION
        return _Listed(entry.id, self.family.children(entry.id), entry.live.revision if is_old else None)

    def _elsewhere(self, task: Task, work: Sequence[_Listed], executor: "Executor") -> Iterator[Outcome]:
        from concurrent.futures import as_completed

        # Dask would take a call that it has seen before for the same work, and give the old result.
        nonce = os.urandom(8)
        batches = filter(None, (work[start::_BATCHES] for start in range(_BATCHES)))
        futures = [
            executor.submit(_perform_batch, task, self._settings, self._locations_in(batch), batch, nonce)
            for batch in batches
        ]
        try:
            for future in as_completed(futures):
                yield from future.result()
        finally:
            for future in futures:
                future.cancel()

    def _locations_in(self, work: Sequence[_Listed]) -> list[dict[str, str]]:
        ids = [each for session in work for each in (session.id, *session.child_ids)]
        return [{each: listed[each] for each in ids if each in listed} for listed in self._locations]


def _logs_of(store: Store, locations: Mapping[str, str]) -> SessionReader:
    return SessionReader(store.backend.with_known_locations(locations), store.logs.event_types)


def _perform_batch(
    task: Task,
    settings: Sequence[Settings],
    locations: Sequence[Mapping[str, str]],
    work: Sequence[_Listed],
    nonce: bytes,
) -> list[Outcome]:
    with ExitStack() as stack:
        stores = [stack.enter_context(Store(each)) for each in settings]
        return list(_perform(task, list(map(_logs_of, stores, locations)), work))


def _perform(task: Task, logs: Sequence[SessionReader], work: Sequence[_Listed]) -> Iterator[Outcome]:
    for session in work:
        try:
            yield task(*logs, session.id, session.children_now(logs[0]))
        except ConfigError:
            raise  # It is about a store, and would be the same for every session.
        except TurnlogError as error:
            yield Outcome(session.id, "refused" if isinstance(error, REFUSALS) else "failed", error.reason)


def unless_replaced(logs: SessionReader, session_id: str, attempt: Callable[[Entry], _Outcome]) -> _Outcome:
    """For a task that takes no lock. What it finds amiss while the session's logs change places is no finding."""
    entry = logs.backend.stat(session_id)
    for _ in range(_LOOKS):
        result: _Outcome | TurnlogError
        try:
            result = attempt(entry)
            if result.ok and not result.notes:
                return result
        except (SessionNotFoundError, WriteConflictError) as error:
            result = error
        before, entry = entry, logs.backend.stat(session_id)
        if (before.inspection, before.backups, before.notes) == (entry.inspection, entry.backups, entry.notes):
            if isinstance(result, TurnlogError):
                raise result
            return result
    raise WriteConflictError("it keeps being replaced. Try again")
