"""Taking stock of a session in both stores. This is all the reading that deciding on a copy needs."""

from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import msgspec

from turnlog.backends import Backend, Entry, LogReader, StoredLog
from turnlog.core.fingerprints import Digest, Fingerprint, WholeRows
from turnlog.core.history.backups import irreplaceable
from turnlog.core.history.containment import is_prefix, is_within
from turnlog.core.manifest import BackupRecord, Manifest, label_hash
from turnlog.core.read import SessionReader
from turnlog.format.attachments import AttachmentRef, searching
from turnlog.format.errors import REFUSALS, WriteConflictError, error_context
from turnlog.home import identity


@contextmanager
def reading(backend: Backend, entry: Entry, log: StoredLog) -> Iterator[LogReader]:
    """Open one of a session's logs. A refusal says so if it is of a backup, since the session itself may be sound."""
    backup = None if log is entry.live else log.name
    try:
        with backend.read(entry.id, backup=backup) as reader, error_context(entry.id, reader.log.location):
            yield reader
    except REFUSALS as error:
        if backup is not None:
            error.finding = f"its backup {backup} cannot be read ({error.finding})"
            error.hint = f"Move {log.location} out of the store"
        raise


class SearchedRows(WholeRows):
    """A log's rows, which are searched for references to attachments as they pass."""

    def __init__(self, reader: LogReader, prefix_sizes: Collection[int]) -> None:
        super().__init__(reader, prefix_sizes)
        self.references: dict[AttachmentRef, None] = {}

    def __iter__(self) -> Iterator[bytes]:
        return searching(super().__iter__(), self.references)


class Inventory:
    """The logs of one session in one store, each read through once and digested.

    `prefix_sizes` are the sizes of the other side's logs, so that `begins_with` can be asked about those. A session
    that is new to the target is compared with nothing, and then `with_live=False` saves reading its live log.
    """

    def __init__(
        self, sessions: SessionReader, entry: Entry, prefix_sizes: Collection[int] = (), *, with_live: bool = True
    ) -> None:
        self.entry = entry
        self.manifest = Manifest.of(entry)
        self.tails: dict[StoredLog, bytes] = {}
        self.references: dict[StoredLog, Collection[AttachmentRef]] = {}
        self.live_revision = entry.live.revision
        self.can_be_appended_to = False
        self._sessions = sessions
        self._digests: dict[StoredLog, Digest] = {}
        recorded = self.manifest.live
        sizes = {*prefix_sizes, recorded.fingerprint.size} if recorded else prefix_sizes
        for log in (*entry.backups, entry.live) if with_live else entry.backups:
            with reading(sessions.backend, entry, log) as reader:
                rows = SearchedRows(reader, sizes)
                deque(rows, maxlen=0)
            self._digests[log], self.tails[log] = rows.digest, rows.tail
            self.references[log] = rows.references
            if log is entry.live:
                self.live_revision = reader.log.revision
                self.can_be_appended_to = not rows.tail and not reader.lacks_final_lf
        # The record says nothing of a live log that has since been cut short, or exchanged behind our back.
        is_true = recorded is not None and with_live and self.begins_with(entry.live, recorded.fingerprint)
        self._live_record = recorded if is_true else None
        self.backups: dict[StoredLog, BackupRecord] = self.manifest.match(
            entry, {log: self[log] for log in entry.backups}, lambda log: is_within(sessions, entry, log.name)
        )

    def __getitem__(self, log: StoredLog) -> Fingerprint:
        return self._digests[log].fingerprint

    @property
    def live(self) -> Fingerprint:
        return self[self.entry.live]

    @property
    def sizes(self) -> set[int]:
        return {each.size for each in (*map(self.__getitem__, self._digests), self.original) if each}

    @property
    def original(self) -> Fingerprint | None:
        """The log that the live one began as the upgrade of."""
        return self._live_record.upgraded_from if self._live_record else None

    @property
    def untouched_original(self) -> Fingerprint | None:
        """The same, if the live log is still nothing but that upgrade."""
        return self.original if self._live_record and self._live_record.fingerprint == self.live else None

    @property
    def is_mirror(self) -> bool:
        """Whether the live log was following a source at the last copy, and has at most been appended to since."""
        return self.manifest.copy is not None and self.manifest.copy.status != "ahead"

    @property
    def is_as_copied(self) -> bool:
        """Whether the live log is as the last copy into this store left it, with no rows of its own."""
        last = self.manifest.copy
        return last is not None and self.is_mirror and last.target_revision == self.live_revision

    @property
    def store_hash(self) -> str:
        """What a record of a copy calls this side's store."""
        return label_hash(ascii(identity(self._sessions.backend.location)))

    @property
    def current_manifest(self) -> Manifest:
        """The manifest with a record for each backup as it is now, and none of the last copy."""
        return self.manifest.with_logs(self.backups.values(), self.manifest.live)

    def irreplaceable_backups(self) -> set[StoredLog]:
        """The backups with events that the live log lacks. It may read them again."""
        lineage = self._live_record.lineage if self._live_record else None
        return irreplaceable(self._sessions, self.entry, self.backups, lineage)

    def has_replaced(self, earlier: Fingerprint) -> bool:
        """Whether the live log began as the upgrade, move or repair of that one, which may have been freed since."""
        record = self._live_record
        return record is not None and (earlier == self.original or earlier.lineage == record.lineage)

    def shares_lineage_with(self, other: "Inventory") -> bool:
        """Whether that live log came by replacing alone from where this one began."""
        record = other.manifest.live
        if record is None or record.fingerprint != other.live:
            return False
        return self._live_record is not None and self._live_record.lineage == record.lineage

    def begins_with(self, log: StoredLog, prefix: Fingerprint) -> bool:
        return prefix == self[log] or prefix in self._digests[log].prefixes

    def contains(self, prefix: Fingerprint | None) -> bool:
        """Whether the live log or a backup begins with those rows."""
        return prefix is not None and any(self.begins_with(log, prefix) for log in self._digests)


class Staleness(msgspec.Struct, frozen=True):
    """One side of a copy still has what was erased from the other."""

    is_covered: bool  # The other side has all of its events.
    labels: frozenset[str]  # The keys of its labels that were redacted there.
    is_rewritten: bool  # The erasure was by `rewrite_events`, and not only by `redact`.


class Comparison(msgspec.Struct, frozen=True):
    """A session in the source, and in the target if that has it."""

    source: Inventory
    wanted: tuple[StoredLog, ...]  # The source's backups that the target should have.
    target: Inventory | None = None
    # The target is a mirror and the source has all its events, though no longer in a log with the same bytes.
    source_has_targets_events: bool = False
    stale_target: Staleness | None = None


def compare(
    source_store: SessionReader,
    target_store: SessionReader,
    entry: Entry,
    there: Inventory | None,
    *,
    all_backups: bool,
) -> Comparison:
    """Read what `decide` needs to know. The costlier comparisons are made only where the cheaper ones tell nothing."""
    needs_live = there is not None or (bool(entry.backups) and not all_backups)
    source = Inventory(source_store, entry, there.sizes if there else (), with_live=needs_live)
    needed = source.backups.keys() if all_backups else source.irreplaceable_backups()
    wanted = tuple(log for log in source.backups if log in needed)
    if there is None or source.contains(there.live) or source.contains(there.untouched_original):
        return Comparison(source, wanted, there)
    if source_store.backend.stat(entry.id).notes != entry.notes:
        raise WriteConflictError("it was rewritten while it was being compared", hint="Copy it again")
    target = Inventory(target_store, there.entry, source.sizes)
    return Comparison(
        source, wanted, target, target.is_mirror and _has_events_of(source_store, entry, target_store, target.entry)
    )


def _has_events_of(source_store: SessionReader, entry: Entry, target_store: SessionReader, there: Entry) -> bool:
    try:
        with (
            target_store.open_log(there, None, validate=False, with_subagents=False) as shorter,
            source_store.open_log(entry, None, validate=False, with_subagents=False) as longer,
        ):
            is_same_session = shorter.reader.header.created_at == longer.reader.header.created_at
            return is_same_session and is_prefix(shorter, longer)
    except REFUSALS:
        return False
