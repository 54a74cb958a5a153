"""Carrying out the plan for one session of a copy. Whatever is written is read back and compared before it counts."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import msgspec

from turnlog.backends import Change, Claim, Entry, StoredLog, tail_name
from turnlog.core.erase.files import OldFiles
from turnlog.core.fingerprints import Digest, Fingerprint, WholeRows
from turnlog.core.history.backups import describe
from turnlog.core.labels import require_labels
from turnlog.core.manifest import BackupRecord, Erasures, LastCopy, Manifest, hashed_labels
from turnlog.core.read import SessionReader
from turnlog.core.write.publish import publish, refresh_checkpoint
from turnlog.core.write.staging import Staged, require_intact, stage_current, stage_verbatim
from turnlog.format.attachments import AttachmentRef
from turnlog.format.errors import REFUSALS, BackendError, SessionLockedError, WriteConflictError
from turnlog.jobs.copy.attachments import AttachmentTransfer
from turnlog.jobs.copy.decide import Options, Plan
from turnlog.jobs.copy.inventory import Comparison, Inventory, SearchedRows, reading
from turnlog.report import Outcome

logger = logging.getLogger(__name__)


class _Replacement(msgspec.Struct, frozen=True):
    """The source's session as it is staged in the target."""

    live: Staged
    backups: tuple[StoredLog, ...]
    manifest: Manifest
    refusal: str | None = None  # Why it was not upgraded.


class Transfer:
    """Writes one session into the target.

    `state` is the source's state from before any log was read, so that whatever is written there meanwhile makes the
    next run look again. `children` are the session's subagents, which an upgrade needs.
    """

    def __init__(
        self,
        source: SessionReader,
        target: SessionReader,
        comparison: Comparison,
        children: Sequence[Entry],
        options: Options,
        state: str,
    ) -> None:
        self._source_store, self._target_store = source, target
        self._children, self._options, self._state = children, options, state
        self._source, self._target = comparison.source, comparison.target
        self._entry = self._source.entry
        self._id = self._entry.id
        self._header = self._entry.inspection.require()
        self._tails = {source.backend.read_tail(self._id, name) for name in self._entry.tails}
        self._tails.update(self._source.tails[log] for log in self._entry.backups)
        self._wanted = comparison.wanted
        erased = self._source.manifest.erased
        self._erased = self._target.manifest.erased.joined(erased) if self._target else erased
        self._attachments = AttachmentTransfer(source.backend, target.backend, self._id, options)

    def apply(self, plan: Plan) -> Outcome:
        """Do what the plan says."""
        # They need no claim if no log is replaced, so a target that is in use gets them too.
        if plan.labels and self._target and plan.live != "replace":
            require_labels(self._target_store.backend).change(self._id, plan.labels)
        outcome = self._write_logs(plan)
        self._attachments.confirm()
        return self._counting_extras(outcome, plan)

    def _write_logs(self, plan: Plan) -> Outcome:
        target = self._target
        if target is None or plan.live == "replace":
            with self._claim(plan) as claim:
                return self._replace(claim, plan)

        self._keep_live_tail(self._source.tails[self._entry.live], self._source.live_revision)
        has_work = plan.live == "extend" or bool(plan.add)
        if not has_work:  # They need no claim if no row is written, so a target that is in use gets them too.
            self._bring_attachments(self._source.references[self._entry.live])
        try:
            with self._claim(plan) as claim:
                if has_work:
                    self._bring_attachments(self._source.references[self._entry.live])
                self._add_to(claim, target, plan)
        except (SessionLockedError, WriteConflictError):
            if has_work:
                raise
            # A target that has every row may well be in use. Without the record, the next run just looks again.
            logger.debug("session %r is in use in the target, so the copy was not recorded", self._id)
        return self._outcome("updated" if has_work else plan.status)

    @contextmanager
    def _claim(self, plan: Plan) -> Iterator[Claim]:
        """Claim the target's session. If it has had an erasure, the attachments that it no longer needs go after."""
        backend = self._target_store.backend
        old_files = OldFiles(backend)
        with backend.claim(self._id, creating=None if self._target else self._header) as claim:
            if plan.erases and self._target:
                old_files.hold_all(self._target.entry)
                self._state = ""  # In case this run is killed after its commit, the next looks again.
            yield claim
            if self._target and self._erased != Erasures():
                old_files.include_unused(self._id)
        if obstacle := old_files.finish():
            raise BackendError(f"it is copied, but the target keeps the attachments that were erased: {obstacle}")

    def rehearse(self, plan: Plan) -> Outcome:
        """Work out what `apply` would report, and write nothing."""
        return self._counting_extras(self._rehearse_logs(plan), plan)

    def _rehearse_logs(self, plan: Plan) -> Outcome:
        source, target = self._source, self._target
        if target is None:
            source = Inventory(self._source_store, self._entry)  # Damaged bytes would stop the copy.
        self._bring_attachments(source.references[self._entry.live])
        if plan.live != "replace":
            return self._outcome("updated" if plan.add else plan.status)
        live, backups, refusal = source.live, [source[log] for log in plan.add], None
        if plan.upgrade:
            try:
                with self._source_store.open_log(self._entry, None) as log:
                    live = Digest(log.restoration.header.to_line()).finish(event.line for event in log.events())
                backups += [source.live] if self._options.backups else []
            except REFUSALS as error:
                refusal = error.reason
        status = "unchanged" if self._target_has(live, backups) and not plan.erases else plan.status
        return self._outcome(status, refusal)

    def _bring_attachments(self, of_live_log: Collection[AttachmentRef]) -> None:
        of_backups = [ref for log in self._wanted for ref in self._source.references[log]]
        known = {ref for refs in self._target.references.values() for ref in refs} if self._target else set()
        self._attachments.bring([*of_live_log, *of_backups], known)

    def _counting_extras(self, outcome: Outcome, plan: Plan) -> Outcome:
        """A session that has only got labels or attachments is updated too."""
        has_extras = plan.labels or self._attachments.sent
        return self._outcome("updated") if has_extras and outcome.status in ("unchanged", "ahead") else outcome

    def _add_to(self, claim: Claim, target: Inventory, plan: Plan) -> None:
        """Append the rows and add the backups that the target lacks."""
        revision, manifest = target.entry.live.revision, target.current_manifest
        if plan.live == "extend":
            # A backup without a record is judged by the live log, which is about to change. And if this run is
            # killed, the next must be able to tell that the new rows are the source's.
            if manifest.backups != target.manifest.backups or not target.is_mirror:
                labels, source = hashed_labels(self._entry.labels), self._source.store_hash
                begun = LastCopy("", revision, "unchanged", label_hashes=labels, source=source)
                claim.commit(Change.of(target.entry, notes=msgspec.structs.replace(manifest, copy=begun).encode()))
            revision = self._append(claim, self._rows_between(target.live, self._source.live), revision)
        staged, records = self._stage_backups(claim, plan)
        # They count as the oldest, so that a rollback in the target still goes to its own latest backup.
        manifest = Manifest((*records, *manifest.backups), manifest.live)
        fork = target.entry.fork if plan.status == "ahead" else self._entry.fork
        notes = self._with_record(manifest, revision, self._outcome(plan.status)).encode()
        claim.commit(Change(expected=revision, add=staged, fork=fork, notes=notes, tails=self._new_tails()))
        if plan.live == "extend":
            refresh_checkpoint(self._target_store, claim, self._id)

    def _replace(self, claim: Claim, plan: Plan) -> Outcome:
        """Put the source's logs in place of the target's live log, if it has one."""
        new, target = self._stage(claim, plan), self._target
        manifest, outcome = new.manifest, self._outcome(plan.status, new.refusal)
        if target is not None and not plan.erases:
            records = [record for log, record in target.backups.items() if log not in plan.drop]
            if plan.keep_displaced:
                records.append(target.manifest.record_of_displaced(target.entry.inspection.version, target.live))
            manifest = Manifest((*records, *manifest.backups), manifest.live)
            if self._target_has(new.live.fingerprint, [record.fingerprint for record in manifest.backups]):
                # Only converting the source could show that the target has its upgrade already.
                outcome = self._outcome("unchanged", new.refusal)
                notes = self._with_record(target.current_manifest, target.entry.live.revision, outcome).encode()
                tails = self._new_tails()
                claim.commit(Change.of(target.entry, fork=new.live.fork, notes=notes, labels=plan.labels, tails=tails))
                return outcome
            self._tails.update(target.tails.values())
        publish(
            self._target_store,
            claim,
            new.live,
            labels=plan.labels,
            replacing=target.entry if target else None,
            manifest=self._with_record(manifest, new.live.log.revision, outcome),
            discard_displaced=target is not None and not plan.keep_displaced,
            add=new.backups,
            drop=plan.drop,
            tails=self._new_tails(),
            drop_tails=[*{*target.entry.tails} - {*map(tail_name, self._tails)}] if target and plan.erases else (),
        )
        return outcome

    def _with_record(self, manifest: Manifest, revision: str, outcome: Outcome) -> Manifest:
        """The manifest with a record of this copy, which leaves the target's live log at that revision."""
        status_next_time = "unchanged" if outcome.status in ("copied", "updated") else outcome.status
        counts = len(self._attachments.needed), len({ref.digest for ref in self._attachments.missing})
        origin = hashed_labels(self._entry.labels), self._source.store_hash
        last = LastCopy(self._state, revision, status_next_time, outcome.reason, {}, *counts, outcome.notes, *origin)
        return msgspec.structs.replace(manifest, copy=last, erased=self._erased)

    def _new_tails(self) -> tuple[bytes, ...]:
        """The torn tails that the target lacks."""
        saved = self._target.entry.tails if self._target else ()
        return tuple(sorted(tail for tail in self._tails if tail and tail_name(tail) not in saved))

    def _target_has(self, live: Fingerprint, backups: Sequence[Fingerprint]) -> bool:
        target = self._target
        return target is not None and target.live == live and {target[log] for log in target.backups} >= set(backups)

    def _stage(self, claim: Claim, plan: Plan) -> _Replacement:
        compared = self._source.live if self._target else None
        with reading(self._source_store.backend, self._entry, self._entry.live) as reader:
            rows = SearchedRows(reader, [compared.size] if compared else [])
            live = stage_verbatim(claim, rows)
        _require_same_source(reader.header == self._header and (compared is None or compared in rows.digest.prefixes))
        self._keep_live_tail(rows.tail, reader.log.revision)
        backups, records = self._stage_backups(claim, plan)
        self._bring_attachments(rows.references)
        manifest = Manifest(records, self._source.manifest.live)
        verbatim = _Replacement(Staged(self._id, live, rows.digest.fingerprint, self._entry.fork), backups, manifest)
        try:
            return self._upgraded(claim, verbatim) if plan.upgrade else verbatim
        except REFUSALS as error:
            return msgspec.structs.replace(verbatim, refusal=error.reason)

    def _stage_backups(self, claim: Claim, plan: Plan) -> tuple[tuple[StoredLog, ...], tuple[BackupRecord, ...]]:
        staged = []
        for log in plan.add:
            with reading(self._source_store.backend, self._entry, log) as reader:
                rows = WholeRows(reader)
                staged.append(stage_verbatim(claim, rows))
            _require_same_source(rows.digest.fingerprint == self._source[log])
        return tuple(staged), tuple(self._source.backups[log] for log in plan.add)

    def _upgraded(self, claim: Claim, verbatim: _Replacement) -> _Replacement:
        # From the staged original, so that the two agree even if the source has grown since.
        restoration = self._source_store.restoration(self._header, self._children)
        with claim.read_staged(verbatim.live.log) as original:
            lines = (event.line for event in restoration.events(original.blocks()))
            # The target stores the log, but the source says which event types it may have.
            sessions = SessionReader(self._target_store.backend, self._source_store.event_types)
            staged = stage_current(sessions, claim, restoration.header, lines)
        displaced = verbatim.manifest.record_of_displaced(self._header.version, verbatim.live.fingerprint)
        manifest = verbatim.manifest.after_replacing(displaced, staged.fingerprint, is_upgrade=True)
        backups = (*verbatim.backups, verbatim.live.log)
        if not self._options.backups:
            backups, manifest = verbatim.backups, Manifest(verbatim.manifest.backups, manifest.live)
        return _Replacement(staged, backups, manifest)

    def _rows_between(self, start: Fingerprint, end: Fingerprint) -> Iterator[bytes]:
        with self._source_store.backend.read(self._id) as reader:
            rows, offset = WholeRows(reader, [start.size, end.size]), len(reader.header_line)
            for block in rows:
                is_last = offset + len(block) >= end.size
                if fresh := block[max(start.size - offset, 0) : end.size - offset]:
                    # In any other log than the one that was compared, those two sizes may fall inside a row.
                    _require_same_source(rows.digest.prefixes >= ({start, end} if is_last else {start}))
                    yield fresh
                if is_last:
                    break
                offset += len(block)
        _require_same_source(end in rows.digest.prefixes)

    def _append(self, claim: Claim, blocks: Iterator[bytes], start: str) -> str:
        written, revision = Digest(b""), start
        for block in written.over(blocks):
            revision = claim.append(block, revision)
        with self._target_store.backend.read(self._id, after=start) as reader:
            read_back = Digest(b"").finish(reader.blocks())
        require_intact(read_back == written.fingerprint)
        return revision

    def _keep_live_tail(self, tail: bytes, revision: str) -> None:
        if tail and self._source_store.is_being_written(self._id, revision):
            self._state = ""  # Its writer may die just there, so the next run looks again though nothing has changed.
        else:
            self._tails.add(tail)

    def _outcome(self, status: str, refusal: str | None = None) -> Outcome:
        """The outcome with that status, unless the log could not be upgraded or an attachment is missing."""
        shortfall = self._attachments.shortfall
        # The target gets such a log as a backup, where nothing shows its events until it has been repaired.
        notes = tuple(
            f"{describe(log, changed=True).concern}; `turnlog repair` on the source makes it a session of its own"
            for log, record in self._source.backups.items()
            if record.changed
        )
        if refusal:
            reason = f"carried over as it is, since {refusal}" + (f". Also, {shortfall}" if shortfall else "")
            return Outcome(self._id, "not-upgraded", reason, notes)
        if shortfall:
            return Outcome(self._id, "incomplete", f"its log is copied, but {shortfall}", notes)
        return Outcome(self._id, status, None, notes)


def _require_same_source(is_same: bool) -> None:
    if not is_same:
        raise WriteConflictError("it was rewritten while it was being copied", hint="Copy it again")
