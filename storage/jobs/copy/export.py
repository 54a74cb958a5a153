"""Copying into a zip in the harness's export layout. Unlike a store, a zip is written whole or not at all."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import chain

from turnlog.backends import Entry
from turnlog.backends.sources.export import layout
from turnlog.backends.sources.export.archive import ExportZip, ZipWriter
from turnlog.backends.sources.export.backend import ExportBackend
from turnlog.core.attachments import read_checked, summarize
from turnlog.format.attachments import AttachmentRef, find_references
from turnlog.format.errors import AttachmentNotFoundError, ConfigError, TurnlogError
from turnlog.format.images import inspect_image
from turnlog.jobs.runner import Job, failure
from turnlog.report import Outcome, Report
from turnlog.store import Store


def zip_of(target: Store) -> ExportZip | None:
    """The zip that a store stands for, if it does. It need not exist yet."""
    backend = target._backend
    return backend.bundle if isinstance(backend, ExportBackend) and isinstance(backend.bundle, ExportZip) else None


def export(job: Job, target: ExportZip, *, dry_run: bool) -> Report:
    """Write the job's sessions, which must be one session and its descendants, with their attachments."""
    if any(outcome.status == "failed" for outcome in job.report()):  # An id is wrong, or a filter cannot be applied.
        outcomes = _none_written(job, {})
    else:
        paths = _log_paths(job, target)
        with ZipWriter(target.location, dry_run=dry_run) as writer:
            outcomes = _Export(job, writer).write(paths, target, dry_run)
    for outcome in outcomes:
        job.record(outcome)
    return job.report()


def _log_paths(job: Job, target: ExportZip) -> dict[str, str]:
    """Where in the zip each session goes, the main one first."""
    chosen = set(job.ids)
    tops = [session_id for session_id in job.ids if _parent(job.entries[session_id]) not in chosen - {session_id}]
    if len(tops) != 1:
        raise ConfigError(
            f"a zip holds one session with its subagents, and {len(tops)} were chosen",
            hint="Name one: `turnlog copy STORE FILE.zip ID`. To keep several in one file, copy them to FILE.db",
            location=target.location,
        )
    return {tops[0]: layout.MAIN_LOG} | layout.descendant_paths(sorted(chosen - {tops[0]}))


def _parent(entry: Entry) -> str | None:
    return entry.inspection.header.parent_session if entry.inspection.header else None


def _none_written(job: Job, causes: Mapping[str, Outcome]) -> list[Outcome]:
    reason = "the zip was not written, since it would lack another session"
    return [causes.get(session_id) or Outcome(session_id, "failed", reason) for session_id in job.ids]


class _Export:
    """Fills one zip, and remembers what there is to say about each session."""

    def __init__(self, job: Job, writer: ZipWriter) -> None:
        self._job, self._writer = job, writer
        self._references: dict[str, dict[AttachmentRef, None]] = {session_id: {} for session_id in job.ids}
        self._notes: dict[str, list[str]] = {session_id: [] for session_id in job.ids}
        self._attachment_paths: dict[AttachmentRef, str | None] = {}  # None if the source lacks it.
        self._written: set[str] = set()

    def write(self, paths: Mapping[str, str], target: ExportZip, dry_run: bool) -> list[Outcome]:
        """Write the logs and then the attachments, and publish the zip unless that would lose what an old one has."""
        try:
            for session_id, path in paths.items():
                self._writer.add(path, self._log(session_id))
            for session_id in paths:
                for ref in self._references[session_id]:
                    if ref not in self._attachment_paths:
                        self._attachment_paths[ref] = self._add_attachment(ref)
        except (TurnlogError, MemoryError) as error:
            return _none_written(self._job, {session_id: failure(session_id, error)})

        old = self._writer.compare(target) if target.exists() else {}
        if lost := [path for path, is_same in old.items() if is_same is None]:
            reason = f"{target.location} has a {lost[0]} that the new zip would lose. Choose another name, or remove it"
            return [Outcome(session_id, "diverged", reason) for session_id in paths]
        outcomes = [self._outcome(session_id, path, old) for session_id, path in paths.items()]
        if not dry_run and not all(old.get(path) for path in (*paths.values(), *self._written)):
            target.close()  # Windows cannot replace a file that is open.
            self._writer.publish()
        return outcomes

    def _log(self, session_id: str) -> Iterator[bytes]:
        """The session's lines in the current format, checked as they are read."""
        job = self._job
        with job.sessions.open(session_id) as log:
            yield log.restoration.header.to_line()
            for event in log.events():
                self._references[session_id].update(dict.fromkeys(find_references(event.line)))
                yield event.line
        if torn_tail := job.sessions.torn_tail(session_id, log):
            self._notes[session_id].append(f"a torn tail of {torn_tail.size} bytes was left out")
        if job.entries[session_id].labels:
            self._notes[session_id].append("its labels were left out, since an export has no place for them")

    def _add_attachment(self, ref: AttachmentRef) -> str | None:
        with closing(read_checked(self._job.sessions.backend, ref)) as chunks:
            try:
                first = next(chunks, b"")
            except AttachmentNotFoundError:
                return None
            if ref.file_name is None:
                image = inspect_image(first)
                path = layout.image_path(ref.digest, image.media_type if image else None)
            else:
                path = layout.file_path(ref.digest, ref.file_name)
            if path not in self._written:  # Two names may be the same once they are made harmless.
                self._writer.add(path, chain([first], chunks))
                self._written.add(path)
        return path

    def _outcome(self, session_id: str, path: str, old: Mapping[str, bool | None]) -> Outcome:
        notes = tuple(self._notes[session_id])
        attachments = {ref: self._attachment_paths[ref] for ref in self._references[session_id]}
        if missing := summarize([f"{ref} is missing from the source" for ref, at in attachments.items() if not at]):
            return Outcome(session_id, "incomplete", missing, notes)
        if path not in old:
            return Outcome(session_id, "copied", notes=notes)
        is_same = all(old.get(each) for each in (path, *attachments.values()) if each)
        return Outcome(session_id, "unchanged" if is_same else "updated", notes=notes)
