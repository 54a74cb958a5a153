"""The ways of writing one session into a copy's target. Each is read back and compared before it counts."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import msgspec

from turnlog.backends import Change, Claim, Entry, ForkPoint, StoredLog, tail_name
from turnlog.core.history.fingerprints import Digest, Fingerprint, WholeRows
from turnlog.core.history.manifest import BackupRecord, LastCopy, Manifest
from turnlog.core.read import REFUSALS, ChildIds, SessionReader
from turnlog.core.staging import require_intact, stage_v4, stage_verbatim
from turnlog.format import jsontext
from turnlog.format.errors import CorruptLogError, SessionLockedError, WriteConflictError
from turnlog.format.header import CURRENT_VERSION
from turnlog.jobs.copy.inventory import Inventory, reading
from turnlog.report import Outcome


class Options(msgspec.Struct, frozen=True):
    upgrade: bool
    backups: bool
    dry_run: bool = False

    def carries(self, backup: BackupRecord) -> bool:
        return self.backups or backup.changed


def source_state(entry: Entry, children: Sequence[Entry], options: Options, event_types: Collection[str]) -> str:
    """Changes whenever a copy of the session could come out differently."""
    others = list(entry.backups)
    if options.upgrade and entry.inspection.version != CURRENT_VERSION:
        others += (child.live for child in children)
    flags = [kept.changed for kept in Manifest.of(entry).backups] if entry.backups else []
    fork = entry.fork and [entry.fork.parent_session, entry.fork.seed_length]
    revisions = [entry.live.revision, *sorted(log.revision for log in others)]
    state = [revisions, sorted(entry.tails), flags, fork, options.upgrade, options.backups]
    state += [entry.is_doubled, sorted(event_types)]
    return hashlib.sha256(jsontext.dumps(state)).hexdigest()[:24]


class _Contents(msgspec.Struct):
    """The session as it is staged in the target."""

    live: StoredLog
    fingerprint: Fingerprint
    backups: list[StoredLog]
    notes: Manifest
    fork: ForkPoint | None
    refusal: str | None = None  # Why it was not upgraded.


class Transfer:
    def __init__(
        self, source: SessionReader, target: SessionReader, entry: Entry, child_ids: ChildIds, options: Options
    ) -> None:
        self._source, self._target, self._entry, self._id, self._options = source, target, entry, entry.id, options
        self._header = entry.inspection.require()
        if self._header.id != entry.id or entry.is_doubled:
            raise CorruptLogError(str(entry.misplaced))
        self._child_ids = child_ids
        self.upgrades = options.upgrade and self._header.version < CURRENT_VERSION
        # Taken before any log is read, so that whatever is written meanwhile makes the next run look again.
        self._state = source_state(entry, self._children if self.upgrades else (), options, source.event_types)
        self._tails = {source.backend.read_tail(entry.id, name) for name in entry.tails}

    @cached_property
    def _children(self) -> Sequence[Entry]:
        return self._source.children(self._id, self._child_ids)

    def keep_upgraded(self) -> None:
        self.upgrades = self._header.version < CURRENT_VERSION

    def create(self) -> Outcome:
        if self._options.dry_run:
            Inventory(self._source.backend, self._entry)
            return self._outcome("copied", self._rehearse_upgrade()[1])
        with self._target.backend.claim(self._id, creating=self._header) as claim:
            new = self._stage(claim, None)
            outcome = self._outcome("copied", new.refusal)
            change = self._change(None, new.live.revision, new.notes, new.fork, outcome)
            claim.commit(msgspec.structs.replace(change, live=new.live, add=tuple(new.backups)))
        return outcome

    def replace(self, ours: Inventory, theirs: Inventory, *, keep_displaced: bool) -> Outcome:
        """For a target that has no writes of its own. Its live log stays as a backup if the source has freed that."""
        carried = [log for log, kept in ours.backups.items() if self._options.carries(kept)]
        held = {kept.fingerprint for kept in theirs.backups.values()}
        if self._options.dry_run:
            upgraded, refusal = self._rehearse_upgrade()
            backups = [*carried, ours.entry.live] if upgraded and self._options.backups else carried
            is_same = (upgraded or ours.live) == theirs.live and held.issuperset(ours[log] for log in backups)
            return self._outcome("unchanged" if is_same else "updated", refusal)
        if self._options.backups or not self.upgrades:
            carried.append(ours.entry.live)
        outgrown = [log for log in theirs.backups if any(ours.begins_with(each, theirs[log]) for each in carried)]
        retained = tuple(kept for log, kept in theirs.backups.items() if log not in outgrown)
        displaced = [theirs.notes.displacing(theirs.entry.inspection.version, theirs.live)] if keep_displaced else []
        with self._target.backend.claim(self._id) as claim:
            new = self._stage(claim, ours)
            notes = Manifest((*retained, *displaced, *new.notes.backups), new.notes.live)
            if new.fingerprint == theirs.live and held.issuperset(kept.fingerprint for kept in notes.backups):
                return self._annotate(
                    claim, theirs, theirs.entry.live.revision, new.fork, self._outcome("unchanged", new.refusal)
                )
            self._tails.update(theirs.tails.values())
            outcome = self._outcome("updated", new.refusal)
            change = self._change(theirs.entry.live.revision, new.live.revision, notes, new.fork, outcome)
            logs = {"live": new.live, "add": tuple(new.backups), "drop": tuple(outgrown)}
            claim.commit(msgspec.structs.replace(change, discard_displaced=not keep_displaced, **logs))
        return outcome

    def extend(self, ours: Inventory, theirs: Inventory) -> Outcome:
        """For a target whose live log is the beginning of the source's, or all of it."""
        outcome = Outcome(self._id, "unchanged" if ours.live == theirs.live else "updated")
        if self._options.dry_run:
            return outcome
        self._keep_tails(ours)
        if ours.live == theirs.live:
            return self._annotate_if_free(theirs, self._entry.fork, outcome)
        with self._target.backend.claim(self._id) as claim:
            revision = theirs.entry.live.revision
            if tuple(theirs.backups.values()) != theirs.notes.backups:
                # A backup without a record is judged by whether it is newer than the live log, as it soon will not be.
                claim.commit(Change(expected=revision, fork=theirs.entry.fork, notes=theirs.fresh_notes.encode()))
            revision = self._append(claim, self._rows_between(theirs.live, ours.live), revision)
            return self._annotate(claim, theirs, revision, self._entry.fork, outcome)

    def leave_ahead(self, ours: Inventory, theirs: Inventory) -> Outcome:
        """For a target whose live log has gone further. It still gets the backups that it lacks: after a rollback by
        force, one of them is all that holds the rows that were taken back."""
        self._keep_tails(ours)
        carried = (log for log, kept in ours.backups.items() if self._options.carries(kept))
        if not (lacking := [log for log in carried if not theirs.contains(ours[log])]):
            return self._annotate_if_free(theirs, theirs.entry.fork, Outcome(self._id, "ahead"))
        if not self._options.dry_run:
            with self._target.backend.claim(self._id) as claim:
                staged = {self._stage_log(claim, log, ours): ours.backups[log] for log in lacking}
                _require_same_source(all(each == kept.fingerprint for (_, each), kept in staged.items()))
                # As the oldest, so that a rollback in the target still goes to its own latest backup.
                notes = Manifest((*staged.values(), *theirs.backups.values()), theirs.notes.live)
                revision = theirs.entry.live.revision
                change = self._change(revision, revision, notes, theirs.entry.fork, Outcome(self._id, "ahead"))
                claim.commit(msgspec.structs.replace(change, add=tuple(log for log, _ in staged)))
        return Outcome(self._id, "updated")

    def _annotate_if_free(self, theirs: Inventory, fork: ForkPoint | None, outcome: Outcome) -> Outcome:
        """A target that has every row may well be in use. Without the record, the next run just looks again."""
        if not self._options.dry_run:
            with suppress(SessionLockedError, WriteConflictError), self._target.backend.claim(self._id) as claim:
                self._annotate(claim, theirs, theirs.entry.live.revision, fork, outcome)
        return outcome

    def _stage(self, claim: Claim, compared: Inventory | None) -> _Contents:
        live, fingerprint = self._stage_log(claim, self._entry.live, compared)
        staged = {log: self._stage_log(claim, log, compared) for log in self._entry.backups}
        stored = Manifest.of(self._entry)
        records = stored.match(self._entry, {log: each for log, (_, each) in staged.items()})
        carried = {staged[log][0]: kept for log, kept in records.items() if self._options.carries(kept)}
        verbatim = _Contents(
            live, fingerprint, list(carried), Manifest(tuple(carried.values()), stored.live), self._entry.fork
        )
        if not self.upgrades:
            return verbatim
        try:
            return self._upgraded(claim, verbatim)
        except REFUSALS as error:
            return msgspec.structs.replace(verbatim, refusal=error.reason)

    def _stage_log(self, claim: Claim, log: StoredLog, compared: Inventory | None) -> tuple[StoredLog, Fingerprint]:
        is_live = log is self._entry.live
        with reading(self._source.backend, self._entry, log) as reader:
            rows = WholeRows(reader, [compared[log].size] if compared else [])
            staged = stage_verbatim(claim, rows)
        _require_same_source(reader.header == self._header or not is_live)
        _require_same_source(compared is None or compared[log] in rows.digest.beginnings)
        if is_live:
            self._keep_live_tail(rows.tail, reader.log.revision)
        else:
            self._tails.add(rows.tail)
        return staged, rows.digest.fingerprint

    def _upgraded(self, claim: Claim, verbatim: _Contents) -> _Contents:
        # From the staged original, so that the two agree even if the source has grown since.
        restoration = self._source.restoration(self._header, self._children)
        with claim.read_staged(verbatim.live) as original:
            lines = (event.line for event in restoration.events(original.blocks()))
            staged = stage_v4(claim, restoration.header, lines, self._source.event_types)
        displaced = verbatim.notes.displacing(self._header.version, verbatim.fingerprint)
        notes = verbatim.notes.replaced(displaced, staged.fingerprint, is_upgrade=True)
        if self._options.backups:
            return _Contents(staged.log, staged.fingerprint, [*verbatim.backups, verbatim.live], notes, staged.fork)
        notes = Manifest(verbatim.notes.backups, notes.live)
        return _Contents(staged.log, staged.fingerprint, verbatim.backups, notes, staged.fork)

    def _rehearse_upgrade(self) -> tuple[Fingerprint | None, str | None]:
        """What an upgrade would give, or why it would be refused."""
        if not self.upgrades:
            return None, None
        try:
            with self._source.open(self._id, [child.id for child in self._children]) as log:
                lines = (event.line for event in log.restoration.events(log.reader.blocks()))
                return Digest(log.restoration.header.to_line()).finish(lines), None
        except REFUSALS as error:
            return None, error.reason

    def _rows_between(self, start: Fingerprint, end: Fingerprint) -> Iterator[bytes]:
        with self._source.backend.read(self._id) as reader:
            rows, offset = WholeRows(reader, [start.size, end.size]), len(reader.header_line)
            for block in rows:
                is_last = offset + len(block) >= end.size
                if fresh := block[max(start.size - offset, 0) : end.size - offset]:
                    # In any other log than the one that was compared, those two sizes may fall inside a row.
                    _require_same_source(rows.digest.beginnings >= ({start, end} if is_last else {start}))
                    yield fresh
                if is_last:
                    break
                offset += len(block)
        _require_same_source(end in rows.digest.beginnings)

    def _append(self, claim: Claim, blocks: Iterable[bytes], start: str) -> str:
        written, revision = Digest(b""), start
        for block in written.over(blocks):
            revision = claim.append(block, revision)
        with self._target.backend.read(self._id, after=start) as reader:
            read_back = Digest(b"").finish(reader.blocks())
        require_intact(read_back == written.fingerprint)
        return revision

    def _keep_tails(self, ours: Inventory) -> None:
        self._tails.update(tail for log, tail in ours.tails.items() if log is not ours.entry.live)
        self._keep_live_tail(ours.tails[ours.entry.live], ours.live_revision)

    def _keep_live_tail(self, tail: bytes, revision: str) -> None:
        if tail and self._source.is_being_written(self._id, revision):
            self._state = ""  # Its writer may die just there, so the next run looks again though nothing has changed.
        else:
            self._tails.add(tail)

    def _annotate(
        self, claim: Claim, theirs: Inventory, revision: str, fork: ForkPoint | None, outcome: Outcome
    ) -> Outcome:
        self._tails = {tail for tail in self._tails if tail_name(tail) not in theirs.entry.tails}
        notes = theirs.fresh_notes
        claim.commit(self._change(revision, revision, notes, fork, outcome))
        return outcome

    def _change(
        self, expected: str | None, revision: str, notes: Manifest, fork: ForkPoint | None, outcome: Outcome
    ) -> Change:
        again = "unchanged" if outcome.status in ("copied", "updated") else outcome.status
        notes = msgspec.structs.replace(notes, copy=LastCopy(self._state, revision, again, outcome.reason))
        return Change(
            expected=expected, tails=tuple(sorted(filter(None, self._tails))), fork=fork, notes=notes.encode()
        )

    def _outcome(self, status: str, refusal: str | None) -> Outcome:
        if refusal is None:
            return Outcome(self._id, status)
        return Outcome(self._id, "not-upgraded", f"carried over as it is, since {refusal}")


def _require_same_source(is_same: bool) -> None:
    if not is_same:
        raise WriteConflictError("it was rewritten while it was being copied. Copy it again")
