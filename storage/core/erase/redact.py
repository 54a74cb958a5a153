"""Taking texts out of everything that one session has, in one commit."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain

from msgspec.structs import replace

from turnlog.backends import Change, Claim, Entry, StoredLog
from turnlog.core.erase.files import Files, OldFiles
from turnlog.core.erase.places import plain_tail, tail_forms, unused_files
from turnlog.core.erase.replace import Replacement, commit, stage_changed
from turnlog.core.erase.texts import Texts
from turnlog.core.history.backups import Backups
from turnlog.core.labels import MAX_KEY_CHARACTERS, MAX_VALUE_CHARACTERS, TITLE
from turnlog.core.manifest import Manifest, label_hash
from turnlog.core.read import SessionReader
from turnlog.format.attachments import AttachmentRef, searching
from turnlog.format.errors import REFUSALS, BackendError, InvalidEventError, SessionLockedError, WriteConflictError

_UNUSED = "files that are in no message"


class Findings:
    """Where one session has the texts. Making it reads everything, and raises if they cannot be taken out."""

    def __init__(self, sessions: SessionReader, entry: Entry, texts: Texts) -> None:
        self.entry = entry
        self._sessions, self._texts = sessions, texts
        if entry.inspection.header is None or entry.is_doubled:
            sessions.require_readable(entry)
        self._refs: dict[StoredLog, dict[AttachmentRef, None]] = {}
        self._logs = {log: self._count_in_log(log) for log in (entry.live, *entry.backups)}
        self._tails = {name: sessions.backend.read_tail(entry.id, name) for name in entry.tails}
        refs = dict.fromkeys(chain(*self._refs.values()))
        self.files = Files(sessions.backend, refs, texts)
        self.unused = Files(sessions.backend, unused_files(sessions.backend, entry.id, refs), texts)
        places = {
            "the log": self._logs[entry.live],
            **{f"the backup {log.name}": self._logs[log] for log in entry.backups},
            "saved tails": sum(map(self._count_in_tail, self._tails.values())),
            "labels": sum(len(texts.edits(text)) for label in entry.labels.items() for text in label),
            "attached files": self.files.count,
            _UNUSED: self.unused.count,
            "the manifest": sum(len(texts.edits(text)) for text in Manifest.of(entry).texts),
        }
        self.places = {place: count for place, count in places.items() if count}

    def require_sound(self) -> None:
        """Refuse a live log that breaks a rule, since nothing could show that changing it did no further harm."""
        self._sessions.check(self.entry.id)

    def erase(self, claim: Claim, cleanup: OldFiles) -> None:
        """Take the texts out, and record that. The old attachments are left to `cleanup`."""
        entry = self.entry
        manifest = Backups(self._sessions, entry).manifest
        if self.files.replaced:
            cleanup.hold_all(entry)
            self.files.store(entry.id)
        # A log that has only the beginning of a text, in a title, is changed too. Only changing it can tell.
        staged = {log: self._stage(claim, log) for log in self._logs}
        replacements = {log: new for log, new in staged.items() if self._is_changed(new)}
        tails = {name: self._cleaned_tail(tail) for name, tail in self._tails.items()}
        tails = {name: tail for name, tail in tails.items() if tail != self._tails[name]}
        labels = self._label_changes()
        manifest = self._with_record(manifest, replacements.values(), tails, labels)
        commit(
            self._sessions,
            claim,
            entry,
            manifest,
            replacements,
            drop_tails=list(tails),
            tails=[*tails.values(), *(self._cleaned_tail(new.tail) for new in replacements.values())],
            labels=labels,
        )

    def _with_record(
        self, manifest: Manifest, logs: Collection[Replacement], tails: Iterable[str], labels: Collection[str]
    ) -> Manifest:
        """The manifest once these logs, saved tails and labels are redacted."""
        sizes = [*(log.before.size for log in logs), *(len(log.tail) for log in logs if log.tail)]
        sizes += (len(self._tails[name]) for name in tails)
        old_labels = [(key, value) for key, value in self.entry.labels.items() if key in labels]
        label_sizes = [(label_hash(self._texts.cleaned(key)), len(value)) for key, value in old_labels]
        if last := manifest.copy:  # Its reason and notes may quote the log.
            changed = set(map(label_hash, labels))
            hashes = {key: value for key, value in last.copied_labels.items() if key not in changed}
            manifest = replace(manifest, copy=replace(last, reason=None, notes=(), labels={}, label_hashes=hashes))
        return replace(manifest, erased=manifest.erased.after_redaction(sizes, label_sizes))

    def _count_in_log(self, log: StoredLog) -> int:
        backup = None if log is self.entry.live else log.name
        refs = self._refs[log] = {}
        try:
            with self._sessions.backend.read(self.entry.id, backup=backup) as reader:
                count = self._texts.count(chain([reader.header_line], searching(reader.blocks(), refs)))
        except REFUSALS as error:
            if backup is not None:
                error.finding = f"its backup {backup} cannot be read ({error.finding})"
                error.hint = "Free it with `turnlog rm --backups --name`"
            raise
        return count + self._count_in_tail(reader.torn_tail)

    def _count_in_tail(self, tail: bytes) -> int:
        return max((self._texts.count([form]) for form in tail_forms(tail)), default=0)

    def _cleaned_tail(self, tail: bytes) -> bytes:
        """What cannot be decompressed cannot be searched either, so only the rest is kept."""
        return b"".join(new for _, new in self._texts.rows([plain_tail(tail)], self.files.clean)) if tail else b""

    def _stage(self, claim: Claim, log: StoredLog) -> Replacement:
        transform = partial(self._texts.rows, files=self.files.clean)
        try:
            return stage_changed(self._sessions, claim, self.entry, log, transform, check=log is self.entry.live)
        except REFUSALS:
            self.require_sound()
            raise InvalidEventError("without the text its log would break a rule, so it was left whole") from None

    def _is_changed(self, new: Replacement) -> bool:
        return new.fingerprints[new.before] != new.before or self._cleaned_tail(new.tail) != new.tail

    def _label_changes(self) -> dict[str, str | None]:
        changes: dict[str, str | None] = {}
        for key, value in self.entry.labels.items():
            new_key = self._texts.cleaned(key)[:MAX_KEY_CHARACTERS]
            new_value = self._texts.cleaned(value, may_be_cut_short=key == TITLE)[:MAX_VALUE_CHARACTERS]
            if (new_key, new_value) != (key, value):
                changes |= {key: None} | {new_key: new_value}
        return changes


def redact_session(
    sessions: SessionReader,
    session_id: str,
    texts: Texts,
    cleanup: OldFiles,
    *,
    dry_run: bool = False,
) -> Findings:
    """Take the texts out of a session, and return where they were. One that has none of them is not even locked."""
    backend = sessions.backend
    if not dry_run:
        sessions.finish_interrupted_change(session_id)  # The files that it would have removed may have a text.
    found = Findings(sessions, backend.stat(session_id), texts)
    if dry_run:
        if found.places:
            found.require_sound()
    elif found.places:
        with backend.claim(session_id) as claim:
            if (entry := sessions.entry(session_id)) != found.entry:
                found = Findings(sessions, entry, texts)
            found.erase(claim, cleanup)
            cleanup.include_unused(session_id)
            cleanup.include_unsent(session_id, found.unused.clean)
            # A backend may have ignored a part of the commit, and a marker may form a text anew with its neighbours.
            if left := [each for each in Findings(sessions, backend.stat(session_id), texts).places if each != _UNUSED]:
                raise BackendError(f"it was redacted, but the text is still in {', '.join(left)}")
    elif Manifest.of(found.entry).erased.redactions:
        # A run that was killed after its commit may have left the old logs' files, or the old attachments.
        with suppress(SessionLockedError, WriteConflictError), backend.claim(session_id) as claim:
            claim.commit(Change.of(backend.stat(session_id)))  # In an object store, a commit collects them.
            cleanup.include_unused(session_id)
    return found
