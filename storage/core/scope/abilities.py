"""The optional abilities of a scoped backend.

A method that takes an id asks the `Owner`, and one that gives entries filters them. A claim or an entry that is passed
in came from the scoped backend, and so needs no check.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec.structs import replace

from turnlog.backends import ActivityQuery, Backend, Checkpoints, Claim, Entry, Index, Labels, LogReader
from turnlog.backends.contract import Batch, Batches, SessionsFolder
from turnlog.core.labels import check_within_scope
from turnlog.core.scope.claim import unwrapped
from turnlog.core.scope.owner import Owner
from turnlog.format.errors import SessionNotFoundError


class ScopedLabels(Labels):
    def __init__(self, inner: Labels, owner: Owner) -> None:
        self._inner, self._owner = inner, owner

    def change(self, session_id: str, changes: Mapping[str, str | None]) -> None:
        self._owner.require(session_id)
        check_within_scope(changes, self._owner.labels)
        # Without the owner's, so that a session which changes hands just now is not taken back.
        self._inner.change(session_id, {key: changes[key] for key in changes if key not in self._owner.labels})


class ScopedCheckpoints(Checkpoints):
    def __init__(self, inner: Checkpoints, owner: Owner) -> None:
        self._inner, self._owner = inner, owner

    def save(self, claim: Claim, at: str, last_active: int, checkpoint: bytes | None) -> None:
        self._inner.save(unwrapped(claim), at, last_active, checkpoint)

    def load(self, session_id: str) -> bytes | None:
        self._owner.require_usable(session_id)
        return self._inner.load(session_id)

    def read_range(self, session_id: str, after: str | None, until: str) -> LogReader:
        with self._owner.hiding_errors(session_id):
            reader = self._inner.read_range(session_id, after, until)
        return self._owner.checked(session_id, reader)

    def last_row(self, entry: Entry) -> bytes | None:
        return self._inner.last_row(entry)


class ScopedIndex(Index):
    def __init__(self, inner: Index, owner: Owner) -> None:
        self._inner, self._owner = inner, owner
        self.keeps_last_active = inner.keeps_last_active

    def children(self, session_id: str) -> Sequence[Entry]:
        return self._owner.among(self._inner.children(session_id))

    def candidates(self, query: ActivityQuery) -> Sequence[Entry] | None:
        found = self._inner.candidates(replace(query, labels={**query.labels, **self._owner.labels}))
        return None if found is None else self._owner.among(found)

    def main_session(self) -> str | None:
        main = self._inner.main_session()
        return main if main is not None and self._owner.has(self._owner.backend.stat(main).labels) else None


class ScopedBatches(Batches):
    def __init__(self, inner: Batches, owner: Owner, scoped: Callable[[Backend], Backend]) -> None:
        self._inner, self._owner, self._scoped = inner, owner, scoped

    def stat(self, ids: Collection[str]) -> Sequence[Entry]:
        return self._owner.among(self._inner.stat(ids))

    def offspring(self, ids: Collection[str]) -> Sequence[Entry]:
        return self._owner.among(self._inner.offspring(ids))

    def fetch(self, ids: Collection[str]) -> Batch:
        batch = self._inner.fetch(ids)
        owned = self._owner.among(map(batch.backend.stat, batch.ids))
        return Batch({entry.id for entry in owned}, self._scoped(batch.backend))

    def fetch_ends(self, entries: Sequence[Entry]) -> Backend:
        return self._scoped(self._inner.fetch_ends(entries))

    def creating(self, ids: Collection[str]) -> Batch | None:
        batch = self._inner.creating(ids)
        return batch and dataclasses.replace(batch, backend=self._scoped(batch.backend))


class ScopedFolder(SessionsFolder):
    def __init__(self, inner: SessionsFolder, owner: Owner, scoped: Callable[[Backend], Backend]) -> None:
        self._inner, self._owner, self._scoped = inner, owner, scoped

    def create(self) -> None:
        self._inner.create()

    def with_known_locations(self, locations: Mapping[str, str]) -> Backend:
        return self._scoped(self._inner.with_known_locations(locations))

    def stray_logs(self) -> Sequence[str]:
        """There are none, since a log outside any session's folder has no owner."""
        return ()

    def copies(self, session_id: str) -> Sequence[Entry]:
        return self._owner.among(self._inner.copies(session_id))

    def merge_copies(self, kept: Entry, others: Sequence[Entry]) -> None:
        self._inner.merge_copies(kept, others)

    def is_claimed(self, session_id: str) -> bool:
        try:
            self._owner.require(session_id)
        except SessionNotFoundError:
            return False
        return self._inner.is_claimed(session_id)

    def cut_tail(self, claim: Claim, at: str) -> str:
        return self._inner.cut_tail(unwrapped(claim), at)

    def use_encoding(self, claim: Claim, encoding: str) -> None:
        self._inner.use_encoding(unwrapped(claim), encoding)
