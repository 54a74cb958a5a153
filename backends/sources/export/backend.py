"""A single log or an export as a read-only `Backend`. A session's id comes from its header, never from a path."""

import os
import shlex
from collections import defaultdict
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

from msgspec.structs import replace

from turnlog.backends import osfiles
from turnlog.backends.attachments import CHUNK_BYTES, Attachments, not_stored
from turnlog.backends.contract import Index
from turnlog.backends.filereader import FileReader, inspect_file
from turnlog.backends.reader import LogReader
from turnlog.backends.records import UNOPENED, Entry, Problem, StoredLog
from turnlog.backends.sources.base import ReadOnlyBackend
from turnlog.backends.sources.export import layout
from turnlog.backends.sources.export.bundle import Bundle, OpenFile, SingleLog
from turnlog.backends.zstd.readahead import MAGIC, SKIPPABLE
from turnlog.format.attachments import AttachmentRef
from turnlog.format.errors import (
    ConfigError,
    CorruptLogError,
    SessionNotFoundError,
    WriteConflictError,
    error_context,
)
from turnlog.format.header import malformed


class _Contents(NamedTuple):
    """Where the last listing found each thing."""

    logs: dict[str, list[str]]  # The paths of the logs, by session id. There should be one.
    children: dict[str, list[str]]  # The ids of the subagents, by their parent's.
    attachments: dict[str, str]  # Paths by digest.


class ExportBackend(ReadOnlyBackend, Index):
    """The sessions and attachments in a `Bundle`. They have no backups, labels or checkpoints."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.location = bundle.location
        self._contents: _Contents | None = None

    def exists(self) -> bool:
        return self.bundle.exists()

    def list(self) -> Sequence[Entry]:
        with self._errors(None):
            return self._survey()[1]

    def stat(self, session_id: str) -> Entry:
        with self._errors(session_id):
            return self._find(session_id)[0]

    @property
    def index(self) -> Index:  # type: ignore[override]
        return self

    def children(self, session_id: str) -> Sequence[Entry]:
        return [self.stat(child_id) for child_id in self.contents().children.get(session_id, ())]

    def main_session(self) -> str:
        return next(iter(self.contents().logs))

    def read_live(self, session_id: str, after: str | None) -> LogReader:
        with self._errors(session_id), ExitStack() as on_error:
            entry, path = self._find(session_id)
            opened = self.bundle.open(path)
            on_error.callback(opened.file.close)
            log = _stored_log(opened, entry.live.version)
            if after not in (None, log.revision):
                raise WriteConflictError("the file has changed since it was last read", hint="Read it again")
            compressed = _is_compressed(opened)
            reader = FileReader(session_id, log, opened.file, compressed=compressed, start=log.size if after else 0)
            on_error.pop_all()
            return reader

    @property
    def attachments(self) -> Attachments:  # type: ignore[override]
        return _ExportAttachments(self)

    def refusal(self) -> ConfigError:
        if self.bundle.exists():
            try:
                self.contents()
            except ConfigError as error:  # It is no log or export at all, so advice to copy it would mislead.
                return error
            path = f'"{self.location}"' if os.name == "nt" else shlex.quote(self.location)
            hint = f"To change a session, first copy it to a store: `turnlog copy {path} sessions.db`"
        else:
            hint = "To write one, run `turnlog copy STORE FILE.zip ID`"
        if isinstance(self.bundle, SingleLog):
            to_file = "To write a session to a file, run `turnlog cat STORE ID > FILE`"
            hint = f"{hint}. {to_file}" if self.bundle.exists() else to_file
        return ConfigError(f"{self.bundle.kind} is read-only", hint=hint, location=self.location)

    def close(self) -> None:
        self.bundle.close()

    def contents(self) -> _Contents:
        """Where each thing is, from the last listing or a first one."""
        with self._errors(None):
            return self._contents or self._survey()[0]

    def _survey(self) -> tuple[_Contents, Sequence[Entry]]:
        """Read every log's header. The main session comes first."""
        if not self.bundle.exists():
            raise ConfigError("there is no such file", hint="Check the path", location=self.location)
        paths = sorted(self.bundle.paths(), key=lambda path: ("/" in path, path))
        attachments = {digest: path for path in paths if (digest := layout.attachment_digest(path))}
        contents = _Contents(defaultdict(list), defaultdict(list), attachments)
        entries: dict[str, Entry] = {}
        for path in filter(layout.is_log, paths):
            entry = self._describe(path)
            contents.logs[entry.id].append(path)
            header = entries.setdefault(entry.id, entry).inspection.header
            if header and header.subagent_of is not None and entries[entry.id] is entry:
                contents.children[header.subagent_of].append(entry.id)
        if not entries:
            raise ConfigError("it holds no session log", hint="Check the path", location=self.location)
        self._contents = contents
        return contents, [_flag_doubled(entry, contents.logs[entry.id]) for entry in entries.values()]

    def _find(self, session_id: str) -> tuple[Entry, str]:
        """A session and its log's path. The logs are listed again only if it is not where it was."""
        if self._contents and (paths := self._contents.logs.get(session_id)):
            with suppress(FileNotFoundError):
                if (entry := self._describe(paths[0])).id == session_id:
                    return _flag_doubled(entry, paths), paths[0]
        contents, entries = self._survey()
        for entry in entries:
            if entry.id == session_id:
                return entry, contents.logs[session_id][0]
        raise SessionNotFoundError("there is no such session")

    def _describe(self, path: str) -> Entry:
        """The entry for a log. One whose header cannot be read is listed under its path."""
        log = StoredLog("live", None, f"{self.location}/{path}", 0, 0.0, UNOPENED)
        try:
            opened = self.bundle.open(path)
            with closing(opened.file):
                inspection = inspect_file(opened.file, opened.size, compressed=_is_compressed(opened))
            log = _stored_log(opened, inspection.version)
        except CorruptLogError as error:  # One damaged entry of a zip leaves the others readable.
            inspection = malformed(error.finding)
        if inspection.status == "malformed" and isinstance(self.bundle, SingleLog):
            raise ConfigError(
                f"this file is not a session log: {inspection.reason}", hint="Check the path", location=self.location
            )
        return Entry(inspection.header.id if inspection.header else path, inspection, log)

    @contextmanager
    def _errors(self, session_id: str | None) -> Iterator[None]:
        with error_context(session_id, self.location), osfiles.os_errors("read it"):
            yield


class _ExportAttachments(Attachments):
    """The images and files of an export, found by the digest in their paths."""

    def __init__(self, backend: ExportBackend) -> None:
        self._backend = backend

    def read(self, ref: AttachmentRef) -> Generator[bytes, None, None]:
        path = self._backend.contents().attachments.get(ref.digest)
        if path is None:
            raise not_stored(ref)
        with osfiles.os_errors(f"read {ref}"), closing(self._backend.bundle.open(path).file) as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def stored(self, refs: Collection[AttachmentRef]) -> set[str]:
        return {ref.digest for ref in refs} & self._backend.contents().attachments.keys()


def _stored_log(opened: OpenFile, version: int | None) -> StoredLog:
    return StoredLog("live", version, opened.location, opened.size, opened.modified, f"{opened.size:x}.{opened.tag}")


def _is_compressed(opened: OpenFile) -> bool:
    """Goes by the first bytes, since a shared file may have any name."""
    start = opened.file.read(len(MAGIC))
    return start == MAGIC or SKIPPABLE.match(start, 1) is not None


def _flag_doubled(entry: Entry, paths: Sequence[str]) -> Entry:
    if len(paths) == 1:
        return entry
    finding = f"it is stored more than once, in {' and '.join(map(repr, paths))}"
    return replace(entry, problems=(Problem("doubled", finding, "Open one of those files by itself"),))
