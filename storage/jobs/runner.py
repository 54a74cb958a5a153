"""Choosing a job's sessions, and running its task on each: here, or on any `concurrent.futures.Executor`."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import msgspec

from turnlog.backends import ActivityQuery, Backend, Entry
from turnlog.config import Settings
from turnlog.conversation.mappings import register_mapping, registered_mappings
from turnlog.core.find.select import Selection
from turnlog.core.read import ListedSubagents, SessionReader
from turnlog.core.subagents import Relations
from turnlog.filter import Filter
from turnlog.format.errors import REFUSALS, ConfigError, SessionNotFoundError, TurnlogError, WriteConflictError
from turnlog.jobs import lookup
from turnlog.jobs.batches import in_batches, is_small
from turnlog.report import Outcome, Progress, Report
from turnlog.store import Store

if TYPE_CHECKING:
    from concurrent.futures import Executor

# Takes a `SessionReader` for each of the job's stores, and a session's id. It must pickle.
Task = Callable[..., Outcome]
_Outcome = TypeVar("_Outcome", bound=Outcome)

# An executor gets the sessions in shares, each of which opens the stores anew. This many keep that cheap, and the
# workers evenly loaded.
_SHARES = 64
# A chain of subagents makes many small waves, and opening the stores for each would cost more than the work.
_SMALLEST_LATER_WAVE = 8
_ATTEMPTS = 3


class _Listing(NamedTuple):
    """What a job knows of one store, which saves its task from searching for a session and its subagents."""

    settings: Settings
    locations: Mapping[str, str]
    subagents: ListedSubagents
    small: frozenset[str]  # The sessions that may be read from it, or made in it, in batches.

    def part_for(self, ids: Collection[str]) -> "_Listing":
        """As much of it as a worker needs for these sessions."""
        subagents = {key: children for key, children in self.subagents.items() if key[0] in ids}
        needed = chain(ids, *subagents.values())
        locations = {each: self.locations[each] for each in needed if each in self.locations}
        return _Listing(self.settings, locations, subagents, self.small.intersection(ids))

    def backend(self, store: Store) -> Backend:
        folder = store._backend.folder
        return folder.with_known_locations(self.locations) if folder else store._backend

    def reader(self, backend: Backend) -> SessionReader:
        return SessionReader(backend, self.settings.event_types, self.subagents)


def require_stores(*stores: object) -> None:
    for store in stores:
        if not isinstance(store, Store):
            raise ConfigError(f"a job takes the store that turnlog.open returns, not a {type(store).__name__}")


def require_writable(store: Store) -> None:
    """Refuse a read-only store before any work, so that a dry run does not promise what a real one would refuse."""
    require_stores(store)
    if store.is_read_only:
        store._backend.claim("any").release()  # It raises, with the backend's own reason and hint.


def require_condition(ids: Iterable[str] | None, where: Filter | None) -> None:
    """Refuse a filter that would take a whole store by accident, as when its project comes from a failed lookup."""
    if ids is None and where is not None and Selection(where).query in (ActivityQuery(), ActivityQuery(project="")):
        raise ConfigError("the filter has no condition", hint="To take every session, name them all")


def as_ids(ids: Iterable[str]) -> list[str]:
    """Each id once, in order. A lone string is one id."""
    return list(dict.fromkeys([ids] if isinstance(ids, str) else ids))


class Job:
    """One run over some sessions of a store, which collects their outcomes.

    The sessions and their relatives are looked up once, or else the store is listed. That also settles where each
    session is, and who is whose subagent. A task that `only_reads` the store gets its small sessions in batches.
    `entries` is the whole store only if `has_listed_all`, which `must_list` asks for.
    """

    def __init__(
        self,
        store: Store,
        ids: Iterable[str] | None,
        where: Filter | None,
        progress: Progress | None,
        *,
        with_subagents: bool,
        with_derived: bool = False,
        only_reads: bool = False,
        must_list: bool = False,
        exclude: Iterable[str] = (),
    ) -> None:
        require_stores(store)
        self.selection = None if where is None else Selection(where)
        self._progress = progress
        self._outcomes: dict[str, Outcome] = {}
        self._left_out = 0  # How many sessions have an outcome without being among `ids`.
        self._listings: list[_Listing] = []
        self._backends: list[Backend] = []
        named = None if ids is None else as_ids(ids)
        is_alone = only_reads and not with_subagents and not with_derived
        found = None if must_list else self._look_up(store._backend, named, is_alone, with_derived)
        self.has_listed_all = found is None
        listing = store._backend.list() if found is None else found
        self.entries = {entry.id: entry for entry in listing}
        self.relations = Relations(listing)
        old = filter(lookup.needs_subagents, listing)
        subagents = {(each.id, each.live.revision): self.relations.children(each.id) for each in old}
        small = frozenset(entry.id for entry in listing if only_reads and is_small(entry))
        self.sessions = self._add_store(store, listing, subagents, small)

        named = sorted(self.entries) if named is None else named
        verdicts = {session_id: self._verdict(session_id) for session_id in named}
        chosen = [session_id for session_id, verdict in verdicts.items() if verdict is True]
        if with_derived:
            chosen = self.relations.with_derived(chosen)
        self.ids = self.relations.with_descendants(chosen) if with_subagents else chosen
        taken = set(self.ids)
        problems = {each: verdict for each, verdict in verdicts.items() if type(verdict) is str and each not in taken}
        left_out = {each: Outcome(each, "failed", problem) for each, problem in problems.items()}
        left_out |= {each: Outcome(each, "excluded") for each in as_ids(exclude) if each in taken or each in problems}
        self.ids = [each for each in self.ids if each not in left_out]
        self._left_out = len(left_out)
        for outcome in left_out.values():
            self.record(outcome)

    def _look_up(
        self, backend: Backend, ids: Sequence[str] | None, is_alone: bool, offshoots: bool
    ) -> Sequence[Entry] | None:
        """The entries that the job needs, or None if that takes a listing. It `is_alone` if it takes no relatives."""
        entries = lookup.named_entries(backend, ids) if is_alone and ids is not None else None
        if entries is not None and not any(map(lookup.needs_subagents, entries)):
            return entries
        query = self.selection.query if self.selection else None
        is_by_age = query is not None and query.latest is not None  # A delete judges the age of whole families.
        return lookup.with_relatives(backend, ids, query, parents=is_by_age, offshoots=offshoots)

    def add_target(self, store: Store, present: Mapping[str, Entry]) -> SessionReader:
        """Have the task write to a further store, given the entries that it has of the job's sessions."""
        new = self._listings[0].small.difference(present) if store.exists() else frozenset()
        return self._add_store(store, present.values(), {}, new)

    def _add_store(
        self, store: Store, listing: Iterable[Entry], subagents: ListedSubagents, small: frozenset[str]
    ) -> SessionReader:
        store.require_open()
        locations = {entry.id: entry.live.location for entry in listing if not entry.is_doubled}
        # The store took its mappings' types when it was opened, and a worker must accept the same.
        settings = msgspec.structs.replace(store.settings, event_types=frozenset(store._sessions.event_types))
        self._listings.append(_Listing(settings, locations, subagents, small))
        self._backends.append(self._listings[-1].backend(store))
        return self._listings[-1].reader(self._backends[-1])

    def record(self, outcome: Outcome) -> None:
        self._outcomes[outcome.id] = outcome
        if self._progress:
            self._progress(outcome, len(self.ids) + self._left_out)

    def record_family(self, family: Iterable[str], outcomes: Iterable[Outcome]) -> None:
        """Record the outcomes of work on several sessions at once. If the work raises, those that are left fail."""
        pending = dict.fromkeys(family)
        try:
            for outcome in outcomes:
                del pending[outcome.id]
                self.record(outcome)
        except ConfigError:
            raise
        except (TurnlogError, MemoryError) as error:
            for session_id in pending:
                is_about_another = isinstance(error, TurnlogError) and error.session_id not in (None, session_id)
                self.record(
                    Outcome(session_id, "failed", str(error)) if is_about_another else failure(session_id, error)
                )

    def run(self, task: Task, executor: "Executor | None", waves: Iterable[Sequence[str]] | None = None) -> Report:
        """Run the task on each session. A wave starts when the one before it is done; by default there is only one."""
        if any(backend.access.is_process_local for backend in self._backends):
            executor = None  # A worker would open a store of its own.
        for number, wave in enumerate([self.ids] if waves is None else waves):
            if executor and (number == 0 or len(wave) >= _SMALLEST_LATER_WAVE):
                outcomes = self._on_executor(task, wave, executor)
            else:
                outcomes = _perform(task, self._listings, self._backends, wave)
            for outcome in outcomes:
                self.record(outcome)
        return self.report()

    def report(self) -> Report:
        return Report(self._outcomes.values())

    def _verdict(self, session_id: str) -> bool | str:
        """Whether the job takes the session, or why that cannot be told."""
        entry = self.entries.get(session_id)
        if entry is None:
            return f"{self.sessions.backend.location} has no such session"
        if self.selection is None:
            return True
        try:
            verdict = self.selection.admits(self.sessions.backend, entry)
        except SessionNotFoundError:
            return False
        except TurnlogError as error:
            return error.reason
        if verdict is None:
            cause = entry.inspection.reason or "its log is damaged"
            return f"the filter cannot be applied to it, so it was left out: {cause}"
        return verdict

    def _on_executor(self, task: Task, ids: Sequence[str], executor: "Executor") -> Iterator[Outcome]:
        import pickle
        from concurrent.futures import as_completed

        # Dask would take a call that it has seen before for the same work, and give the old result.
        nonce = os.urandom(8)
        mappings = b""
        with suppress(pickle.PicklingError, AttributeError, TypeError):
            mappings = pickle.dumps(registered_mappings())
        futures = {}
        for share in filter(None, (ids[start::_SHARES] for start in range(_SHARES))):
            listings = [each.part_for(set(share)) for each in self._listings]
            futures[executor.submit(_perform_share, task, listings, share, mappings, nonce)] = share
        try:
            for future in as_completed(futures):
                yield from future.result() or _perform(task, self._listings, self._backends, futures[future])
        finally:
            for future in futures:
                future.cancel()


def _perform_share(
    task: Task, listings: Sequence[_Listing], ids: Sequence[str], mappings: bytes, nonce: bytes
) -> list[Outcome] | None:
    """Run the task in a worker. None if a mapping cannot be had there, so that the job's own process must run it."""
    import pickle

    try:
        for mapping in pickle.loads(mappings):
            register_mapping(mapping)
    except (EOFError, ImportError, AttributeError, ConfigError):
        return None
    with ExitStack() as stack:
        backends = [each.backend(stack.enter_context(Store(each.settings))) for each in listings]
        return list(_perform(task, listings, backends, ids))


def _perform(
    task: Task, listings: Sequence[_Listing], backends: Sequence[Backend], ids: Sequence[str]
) -> Iterator[Outcome]:
    def attempt(chosen: Sequence[Backend], session_id: str) -> Outcome:
        try:
            return task(*map(_Listing.reader, listings, chosen), session_id)
        except ConfigError:
            raise  # It is about a store, and would be the same for every session.
        except (TurnlogError, MemoryError) as error:
            return failure(session_id, error)

    return in_batches(attempt, backends, [each.small for each in listings], ids)


def failure(session_id: str, error: TurnlogError | MemoryError) -> Outcome:
    """The outcome of a session whose task raised."""
    if isinstance(error, MemoryError):
        return Outcome(session_id, "failed", "there was not enough memory for it")
    return Outcome(session_id, "refused" if isinstance(error, REFUSALS) else "failed", error.reason)


def retry_if_replaced(sessions: SessionReader, session_id: str, attempt: Callable[[Entry], _Outcome]) -> _Outcome:
    """Run a task that takes no lock. If it finds a fault while the session's logs change places, run it again."""
    entry = sessions.backend.stat(session_id)
    for _ in range(_ATTEMPTS):
        result: _Outcome | TurnlogError
        try:
            result = attempt(entry)
            if result.ok and not result.notes:
                return result
        except (SessionNotFoundError, WriteConflictError) as error:
            result = error
        before, entry = entry, sessions.backend.stat(session_id)
        if _arrangement(before) == _arrangement(entry):
            if isinstance(result, TurnlogError):
                raise result
            return result
    raise WriteConflictError("it keeps being replaced", hint="Try again")


def _arrangement(entry: Entry) -> object:
    """All of an entry that an append leaves as it is."""
    return entry.inspection, entry.backups, entry.notes, entry.unfinished
