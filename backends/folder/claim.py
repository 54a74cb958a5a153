"""The right to write one session of a folder."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain

from turnlog.backends import osfiles
from turnlog.backends.contract import Claim
from turnlog.backends.filereader import read_range
from turnlog.backends.folder import layout
from turnlog.backends.folder.contents import Contents
from turnlog.backends.folder.journal import Journal
from turnlog.backends.folder.layout import Generation
from turnlog.backends.folder.locked import LockedFolder
from turnlog.backends.folder.logfile import CHANGED, LogFile, Revision
from turnlog.backends.folder.plan import Plan
from turnlog.backends.folder.tree import Tree, doubled
from turnlog.backends.reader import LogReader, take_header_line, whole_rows
from turnlog.backends.records import Change, StoredLog, tail_name
from turnlog.backends.zstd import frames
from turnlog.format.errors import (
    BackendError,
    ConfigError,
    SessionExistsError,
    TurnlogError,
    WriteConflictError,
    error_context,
)
from turnlog.format.header import CURRENT_VERSION, inspect_header

TAKEN = "the id is taken. Choose another, or resume that session"


class FolderClaim(Claim):
    """`folders` are locked already. There is more than one only for a doubled id, which can just be deleted."""

    def __init__(self, tree: Tree, session_id: str, folders: list[LockedFolder], *, is_new: bool = False) -> None:
        self._tree, self._session_id, self._folders, self._folder = tree, session_id, folders, folders[0]
        self._is_new = is_new
        self._staged: dict[str, Generation] = {}
        self._live: LogFile | None = None  # Stays open from one append to the next,
        self._revision = ""  # the last of which returned this.
        self._refusal: str | None = None

    def append(self, rows: bytes, at: str) -> str:
        with self._writing("append to the log"):
            live = self._live
            # An older log stops being live when a newer one appears beside it, which leaves no mark on the file.
            if not (
                live and at == self._revision and live.generation.version == CURRENT_VERSION and live.is_unchanged()
            ):
                live = self._open_live(at)
            live.append(rows)
            self._revision = str(live.revision)
            return self._revision

    def stage(self, header_line: bytes, blocks: Iterable[bytes]) -> StoredLog:
        with self._writing("stage a log"):
            compressed = self._tree.encoding_to_write()
        pieces = frames.compress_log(header_line, blocks) if compressed else chain([header_line], blocks)
        with self._watching_syncs():
            name = self._folder.put(pieces)
        version = inspect_header(header_line).version
        self._staged[name] = Generation(CURRENT_VERSION if version is None else version, compressed)
        with self._writing("stage a log"), self._open_staged(name) as file:
            return file.describe(name)

    def read_staged(self, log: StoredLog) -> LogReader:
        with self._writing("read the staged log"):
            return self._open_staged(log.name).reader(self._session_id, log.name)

    def commit(self, change: Change) -> None:
        with self._writing("commit to the session"):
            compressed = self._tree.encoding_to_write()
            self._close_live()
            contents = self._contents()
            if any(
                generation.compressed != compressed for generation in (*contents.generations, *self._staged.values())
            ):
                raise ConfigError("it has a log that is not in the folder's encoding. Move that log out of the folder")
            self._check(change, contents)
            if self._is_new:
                # Another writer may have made these a moment ago, and not have synced them yet.
                osfiles.sync_folder(self._tree.root)
                osfiles.sync_folder(os.path.dirname(self._folder.path))
            if journal := Plan(self._folder, contents, change, self._staged, compressed).journal():
                self._folder.commit(journal)
            self._is_new = False
            self._folder.release_ids()

    def cut_tail(self, at: str) -> str:
        with self._writing("cut off the torn tail"):
            live = self._open_live(at)
            name = live.generation.name
            with LogFile(live.path, live.generation).reader(self._session_id, name) as reader:
                for _ in reader.blocks():
                    pass
            if tail := reader.torn_tail:
                saved = (self._folder.put([tail]), layout.tail_file(tail_name(tail)))
                self._folder.commit(Journal((), saved, ()))
                self._cut(live, tail)
            self._close_live()
            with LogFile(live.path, live.generation) as file:
                return str(file.revision)

    def delete(self) -> None:
        with self._writing("delete the session", even_if_doubled=True):
            self._close_live()
            for folder in self._folders:
                folder.destroy()
            self._refusal = "it has been deleted"

    def release(self) -> None:
        self._refusal = "its write lock has been released"
        self._close_live()
        while self._folders:
            self._folders.pop().release(is_abandoned=self._is_new)

    def _cut(self, live: LogFile, tail: bytes) -> None:
        sound_size = live.status.st_size - len(tail)
        if not (live.generation.compressed and any(whole_rows(frames.text_of_tail(tail)))):
            os.ftruncate(live.descriptor, sound_size)
            osfiles.sync(live.descriptor)
            return
        # The tail holds whole rows. They would be lost to a crash between cutting it off and appending them again.
        rows: Iterator[bytes] = whole_rows(frames.text_of_tail(tail))
        with open(live.path, "rb") as file:
            if sound_size:
                pieces = chain(read_range(file, 0, sound_size), map(frames.compress, rows))
            else:
                header_line, first_rows = take_header_line(rows)
                pieces = chain(frames.compress_log(header_line, chain([first_rows], rows)))
            mended = self._folder.put(pieces)
        if not live.is_unchanged():
            raise WriteConflictError(CHANGED)
        self._close_live()
        self._folder.commit(Journal((), (mended, live.generation.name), ()))

    def _check(self, change: Change, contents: Contents) -> None:
        if change.expected is None:
            # A harness creating this id in another project does not know our lock on the id.
            if contents.live or self._tree.holders(self._session_id):
                raise SessionExistsError(TAKEN)
            if change.live is None:
                raise WriteConflictError("a new session needs a log")
        elif contents.live is None or contents.describe(contents.live.name)[0].revision != change.expected:
            raise WriteConflictError(CHANGED)
        backups = contents.backups()
        for log in filter(None, (change.live, *change.add, *change.drop)):
            if log.name in self._staged and log.name in contents.files:
                continue
            if log.name not in backups or contents.describe(log.name)[0].revision != log.revision:
                raise WriteConflictError(f"the log {log.name} has changed or is gone. Look at the session again")

    def _contents(self) -> Contents:
        try:
            return self._folder.contents()
        except FileNotFoundError:
            raise WriteConflictError("its folder has been moved or removed. Open the session again") from None

    def _open_live(self, at: str) -> LogFile:
        self._close_live()
        self._tree.encoding_to_write()
        revision, contents = Revision.parse(at), self._contents()
        if contents.live is None:
            raise WriteConflictError(CHANGED)
        self._live = contents.open(contents.live.name, os.O_RDWR | os.O_APPEND)
        if not self._live.is_at(revision):
            self._close_live()
            raise WriteConflictError(CHANGED)
        self._revision = at
        return self._live

    def _close_live(self) -> None:
        if self._live:
            self._live.close()
        self._live = None

    def _open_staged(self, name: str) -> LogFile:
        if name in self._staged:
            with suppress(FileNotFoundError):
                return LogFile(self._folder.path_of(name), self._staged[name])
        raise WriteConflictError("the staged log is gone. Stage it again")

    @contextmanager
    def _writing(self, action: str, *, even_if_doubled: bool = False) -> Iterator[None]:
        try:
            if self._refusal:
                raise BackendError(f"cannot {action}: {self._refusal}")
            if len(self._folders) > 1 and not even_if_doubled:
                raise ConfigError(doubled(folder.path for folder in self._folders))
            self._folder.settle()
            yield
        except OSError as error:
            with self._watching_syncs():
                raise osfiles.failure(action, error) from error
        except TurnlogError:
            with self._watching_syncs():
                raise

    @contextmanager
    def _watching_syncs(self) -> Iterator[None]:
        try:
            with error_context(self._session_id, self._folder.path):
                yield
        except BackendError as error:
            if isinstance(error.__cause__, osfiles.SyncError):
                self._refusal = "an earlier write failed, and what is on the disk is unknown. Open the session again"
            raise
