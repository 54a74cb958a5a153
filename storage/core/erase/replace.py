"""Replacing a session's logs by changed ones with the same rows in the same order, and keeping no original."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from turnlog.backends import Change, Claim, Entry, StoredLog, tail_name
from turnlog.backends.reader import blocks_of
from turnlog.core.fingerprints import Digest, Fingerprint, WholeRows
from turnlog.core.manifest import BackupRecord, LiveRecord, Manifest
from turnlog.core.read import SessionReader
from turnlog.core.write.publish import refresh_checkpoint
from turnlog.core.write.rewrite import require_same_log
from turnlog.core.write.staging import require_intact
from turnlog.format.errors import BackendError
from turnlog.format.header import CURRENT_VERSION

# Takes the header line and then blocks of rows. Gives them all again in order, each as it was and as it shall be.
Transform = Callable[[Iterable[bytes]], Iterator[tuple[bytes, bytes]]]


class Replacement(NamedTuple):
    """A changed log that is staged."""

    log: StoredLog
    # From old to new: the log's own fingerprint, and that of the beginning which the manifest has recorded.
    fingerprints: dict[Fingerprint, Fingerprint]
    before: Fingerprint
    tail: bytes  # The original's torn tail, which the new log lacks.


def stage_changed(
    sessions: SessionReader, claim: Claim, entry: Entry, log: StoredLog, transform: Transform, *, check: bool
) -> Replacement:
    """Stage a changed copy of the live log or a backup, and read it back. With `check`, it must keep every rule."""
    is_live, recorded = log is entry.live, Manifest.of(entry).live
    sizes = [recorded.fingerprint.size] if recorded and is_live else []
    new_sizes: list[int] = []

    def changed(pairs: Iterable[tuple[bytes, bytes]]) -> Iterator[bytes]:
        old_size = new_size = 0
        for old, new in pairs:
            old_size, new_size = old_size + len(old), new_size + len(new)
            if sizes and not new_sizes and old_size >= sizes[0]:
                new_sizes.append(new_size - (old_size - sizes[0]))
            yield new

    with sessions.backend.read(entry.id, backup=None if is_live else log.name) as reader:
        if is_live:
            require_same_log(entry, reader.log)
        original = WholeRows(reader, sizes)
        lines = changed(transform(chain([reader.header_line], original)))
        header_line = b""
        while not header_line.strip(b"\xef\xbb\xbf \t\r\n"):  # Blank lines may come before it.
            header_line += next(lines)
        written = Digest(header_line)
        staged = claim.stage(header_line, written.over(blocks_of(lines)))
    with claim.read_staged(staged) as reader:
        rows = WholeRows(reader, new_sizes)
        if check:
            children = sessions.children(entry) if reader.header.version < CURRENT_VERSION else ()
            sessions.restoration(reader.header, children).check(rows)
        else:
            rows.fingerprint()
    require_intact(rows.digest.fingerprint == written.fingerprint and not rows.tail)
    fingerprints = dict(zip(original.digest.prefixes, rows.digest.prefixes, strict=False))
    before = original.digest.fingerprint
    return Replacement(staged, fingerprints | {before: written.fingerprint}, before, original.tail)


def commit(
    sessions: SessionReader,
    claim: Claim,
    entry: Entry,
    manifest: Manifest,
    replacements: Mapping[StoredLog, Replacement],
    *,
    drop: Sequence[StoredLog] = (),
    drop_tails: Sequence[str] = (),
    tails: Sequence[bytes] = (),
    labels: Mapping[str, str | None] = {},
) -> None:
    """Put the replacements in place of their logs in one step. `manifest` still describes the logs as they were."""
    live = replacements.get(entry.live)
    backups = {log: new.log for log, new in replacements.items() if log is not entry.live}
    manifest = _after(manifest, {old: new for each in replacements.values() for old, new in each.fingerprints.items()})
    if last := manifest.copy:  # The session is as much a mirror as it was, but the next copy must look at it.
        is_as_copied = live is not None and last.target_revision == entry.live.revision
        revision = live.log.revision if live and is_as_copied else last.target_revision
        manifest = replace(manifest, copy=replace(last, source_state="", target_revision=revision))
    change = Change.of(
        entry,
        notes=manifest.encode(),
        live=live.log if live else None,
        discard_displaced=live is not None,
        add=tuple(backups.values()),
        drop=(*backups, *drop),
        drop_tails=tuple(drop_tails),
        tails=tuple(filter(None, tails)),
        labels=labels,
    )
    claim.commit(change)
    refresh_checkpoint(sessions, claim, entry.id)
    if drop_tails and (set(drop_tails) - set(map(tail_name, tails))) & set(sessions.backend.stat(entry.id).tails):
        raise BackendError("its logs were changed, but this backend has not destroyed its saved tails")


def _after(manifest: Manifest, fingerprints: Mapping[Fingerprint, Fingerprint]) -> Manifest:
    """The manifest of the changed logs. No hash of an old log stays, since a guess at a text could be tried on it."""
    if not fingerprints:
        return manifest
    present = {record.fingerprint: record.fingerprint for record in manifest.backups} | dict(fingerprints)
    lineages = {old.lineage: new.lineage for old, new in present.items()}

    def changed(record: BackupRecord) -> BackupRecord:
        new = present[record.fingerprint]
        return replace(
            record, fingerprint=new, lineage=record.lineage and lineages.setdefault(record.lineage, new.lineage)
        )

    backups, live = tuple(map(changed, manifest.backups)), manifest.live
    if live:
        new = present.get(live.fingerprint, live.fingerprint)
        original = live.upgraded_from and present.get(live.upgraded_from)
        live = LiveRecord(new, lineages.get(live.lineage, new.lineage), original)
    return replace(manifest, backups=backups, live=live)
