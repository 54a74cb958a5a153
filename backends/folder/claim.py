"""The operations on one session of a folder, for the writer that holds its lock."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain

from turnlog.backends import osfiles
from turnlog.backends.contract import Claim
from turnlog.backends.filereader import read_range
from turnlog.backends.folder import checkpointfile, layout
from turnlog.backends.folder.commitfile import RenameJournal
from turnlog.backends.folder.entries import BOTH_ENCODINGS, NO_LIVE_LOG, stored_twice
from turnlog.backends.folder.home import remove_projection_cache
from turnlog.backends.folder.layout import Generation
from turnlog.backends.folder.logfile import CHANGED, LogFile, Revision
from turnlog.backends.folder.planner import RenamePlanner
from turnlog.backends.folder.root import SessionsRoot
from turnlog.backends.folder.search import holders, search_for
from turnlog.backends.folder.session_dir import SessionDir, is_disk_full
from turnlog.backends.folder.snapshot import DiskSnapshot
from turnlog.backends.folder.subagents import announce_new_subagent
from turnlog.backends.reader import LogReader, take_header_line, whole_rows
from turnlog.backends.records import UNOPENED, Change, StoredLog, tail_name
from turnlog.backends.zstd import codec, frames
from turnlog.format.errors import (
    BackendError,
    ConfigError,
    CorruptLogError,
    SessionExistsError,
    TurnlogError,
    WriteConflictError,
    error_context,
)
from turnlog.format.header import CURRENT_VERSION, inspect_header

logger = logging.getLogger(__name__)


def id_taken() -> SessionExistsError:
    """The error for creating a session that exists."""
    return SessionExistsError("the id is taken", hint="Choose another, or resume that session")


class FolderClaim(Claim):
    """The right to write one session, whose `folders` are locked already and were found as in `snapshot`.

    There is more than one folder only for an id that is stored twice. Such a session can only be deleted.
    """

    def __init__(self, root: SessionsRoot, session_id: str, folders: list[SessionDir], snapshot: DiskSnapshot) -> None:
        self._root = root
        self._session_id = session_id
        self._folders = folders
        self._folder = folders[0]
        self._process = os.getpid()
        self._is_new = not snapshot.holds_session
        generations = snapshot.generations or map(layout.generation_of, snapshot.backups())
        self._encodings = {generation.compressed for generation in generations}
        self._changes_encoding = False
        self._staged: dict[str, Generation] = {}
        self._live: LogFile | None = None  # It stays open from one append to the next.
        self._revision = ""  # What the last append returned.
        self._stamp: checkpointfile.Stamp | None = None  # That of the checkpoint, if it is known to hold.
        self._has_unchecked_checkpoint = layout.CHECKPOINT_FILE in snapshot.files
        self._refusal: str | None = None  # Why nothing more may be written.

    def __del__(self) -> None:
        # A writer that is dropped without being closed must not keep its log open or its lock taken.
        if self._folders and not sys.is_finalizing():
            self.release()

    def append(self, rows: bytes, at: str) -> str:
        with self._writing("append to the log"):
            live = self._live_at(at)
            live.append(rows)
            self._revision = str(live.revision)
            return self._revision

    def stage(self, header_line: bytes, blocks: Iterable[bytes]) -> StoredLog:
        with self._writing("stage a log"):
            compressed = self._encoding()
        pieces = frames.compress_log(header_line, blocks) if compressed else chain([header_line], blocks)
        with self._watching_syncs():  # Not `_writing`, which would rewrap an `OSError` from `blocks`.
            name = self._folder.write_temporary(pieces)
        version = inspect_header(header_line).version
        self._staged[name] = Generation(CURRENT_VERSION if version is None else version, compressed)
        with self._writing("stage a log"), self._open_staged(name) as file:
            return file.describe(name)

    def read_staged(self, log: StoredLog) -> LogReader:
        with self._writing("read the staged log"):
            return self._open_staged(log.name).reader(self._session_id, log.name)

    def commit(self, change: Change) -> None:
        with self._writing("commit to the session"), self._folder.locking_labels() if change.labels else nullcontext():
            self._close_live()
            snapshot = self._snapshot()
            self._require_one_encoding(snapshot)
            self._require_expected(change, snapshot)
            self._require_named_logs(change, snapshot)
            if change.live:
                self._forget_checkpoint(snapshot)
                remove_projection_cache(self._root.home, self._session_id)
            if self._is_new:
                # Another writer may have made these folders a moment ago, and not have synced them yet.
                osfiles.sync_folder(self._root.path)
                osfiles.sync_folder(os.path.dirname(self._folder.path))
            project = os.path.dirname(self._folder.path)
            try:
                self._apply(change, snapshot)
            except (OSError, BackendError) as error:
                if not (is_disk_full(error) and _only_frees_space(change)):
                    raise
                self._drop_on_full_disk(change)
            if change.discard_displaced and project != os.path.dirname(self._folder.path):
                with suppress(OSError):  # If it is empty now. Its name may be what a redaction has just taken out.
                    os.rmdir(project)
            self._is_new = False
            self._folder.release_ids()
            self._root.record_location(layout.unescape_id(self._folder.place[1]), self._folder.place)

    def use_encoding(self, encoding: str) -> None:
        self._encodings = {encoding == "zstd"}
        self._changes_encoding = True

    def cut_tail(self, at: str) -> str:
        with self._writing("cut off the torn tail"):
            live = self._open_live(at)
            with LogFile(live.path, live.generation).reader(self._session_id, live.generation.name) as reader:
                for _ in reader.blocks():
                    pass
            if tail := reader.torn_tail:
                self._publish(self._folder.write_temporary([tail]), layout.tail_file(tail_name(tail)))
                self._cut(live, tail)
            self._close_live()
            with LogFile(live.path, live.generation) as file:
                return str(file.revision)

    def save_checkpoint(self, at: str, last_active: int, checkpoint: bytes | None) -> None:
        if checkpoint is None and self._stamp is None and not self._has_unchecked_checkpoint:
            return
        with self._writing("save the checkpoint"):
            try:
                self._live_at(at)
            except WriteConflictError:
                return
            path, revision = self._folder.path_of(layout.CHECKPOINT_FILE), Revision.parse(at)
            if checkpoint is not None:
                self._stamp = None  # In case the write fails half way.
                self._stamp = checkpointfile.write_checkpoint(path, revision, checkpoint)
            elif self._stamp and self._stamp.revision != revision:
                self._stamp = checkpointfile.restamp(path, self._stamp, revision)

    def delete(self) -> str | None:
        with self._writing("delete the session", even_if_doubled=True):
            self._close_live()
            remove_projection_cache(self._root.home, self._session_id)
            notes = [note for folder in self._folders if (note := folder.delete_session())]
            self._refusal = "it has been deleted"
        return "; ".join(notes) or None

    def release(self) -> None:
        self._refusal = "its write lock has been released"
        self._close_live()
        while self._folders:
            folder = self._folders.pop()
            if os.getpid() == self._process:  # In a forked child, the locks and temporary files are the parent's.
                folder.release(remove_if_empty=self._is_new)

    # Committing

    def _apply(self, change: Change, snapshot: DiskSnapshot) -> None:
        planner = RenamePlanner(self._folder, snapshot, change, self._staged, self._encoding())
        makes_new_subagent = planner.makes_new_subagent
        if journal := planner.plan():
            try:
                self._folder.commit(journal)
            finally:  # A commit that fails may have taken effect all the same.
                if makes_new_subagent:
                    announce_new_subagent(self._root)

    def _drop_on_full_disk(self, change: Change) -> None:
        """Free the backups first, which makes room for the journal and the records."""
        logger.info("removing backups from %r one by one, since the disk is full", self._folder.path)
        self._folder.settle()
        self._folder.remove_without_journal(log.name for log in change.drop)
        try:
            self._apply(change, self._snapshot())
        except (OSError, BackendError) as error:
            if not is_disk_full(error):
                raise
            # The old records stay. They describe backups that are gone, which the next commit corrects.
            logger.warning("cannot update the records in %r: %s", self._folder.path, error)
            self._folder.settle()

    def _encoding(self) -> bool:
        """Whether to compress. A session keeps its encoding, and one without a log gets that of the folder."""
        if not self._encodings:
            return self._root.encoding_of_new_sessions()
        if len(self._encodings) > 1:
            raise ConfigError(BOTH_ENCODINGS)
        (compressed,) = self._encodings
        self._root.require_encoding(compressed)
        return compressed

    def _require_one_encoding(self, snapshot: DiskSnapshot) -> None:
        compressed = self._encoding()
        stored = () if self._changes_encoding else snapshot.generations  # The commit gives those numbered names.
        if any(generation.compressed != compressed for generation in (*stored, *self._staged.values())):
            raise ConfigError(
                "it has a log that is not in the folder's encoding", hint="Move that log out of the folder"
            )

    def _require_expected(self, change: Change, snapshot: DiskSnapshot) -> None:
        """Raise unless the live log is the one that the change expects."""
        if change.expected is None:
            # A harness that creates this id in another project does not know our lock on the id.
            if snapshot.holds_session or holders(self._root, search_for(self._root, self._session_id)):
                raise id_taken()
            if change.live is None:
                raise WriteConflictError("a new session needs a log")
        elif snapshot.live:
            if snapshot.describe(snapshot.live.name)[0].revision != change.expected:
                raise WriteConflictError(CHANGED)
        elif change.expected != UNOPENED or not snapshot.holds_session:
            raise WriteConflictError(CHANGED)
        elif change.live is None:
            raise CorruptLogError(NO_LIVE_LOG)

    def _require_named_logs(self, change: Change, snapshot: DiskSnapshot) -> None:
        """Raise unless each staged log and backup that the change names is there, unchanged."""
        backups = snapshot.backups()
        for log in filter(None, (change.live, *change.add, *change.drop)):
            if log.name in self._staged and log.name in snapshot.files:
                continue
            if log.name not in backups or snapshot.describe(log.name)[0].revision != log.revision:
                raise WriteConflictError(f"the log {log.name} has changed or is gone", hint="Look at the session again")

    def _publish(self, temporary: str, name: str) -> None:
        self._folder.commit(RenameJournal((), (temporary, name), ()))

    # Cutting off a torn tail

    def _cut(self, live: LogFile, tail: bytes) -> None:
        sound_size = live.status.st_size - len(tail)
        if live.generation.compressed and any(whole_rows(frames.text_of_tail(tail))):
            self._rewrite_with_rows_of_tail(live, sound_size, tail)
        else:
            os.ftruncate(live.descriptor, sound_size)
            osfiles.sync(live.descriptor)

    def _rewrite_with_rows_of_tail(self, live: LogFile, sound_size: int, tail: bytes) -> None:
        """Replace the log in one step. A crash between cutting off whole rows and appending them would lose them."""
        rows: Iterator[bytes] = whole_rows(frames.text_of_tail(tail))
        with open(live.path, "rb", opener=osfiles.open_file) as file:
            pieces: Iterable[bytes]
            if sound_size:
                pieces = chain(read_range(file, 0, sound_size), map(codec.compress, rows))
            else:
                header_line, first_rows = take_header_line(rows)
                pieces = frames.compress_log(header_line, chain([first_rows], rows))
            mended = self._folder.write_temporary(pieces)
        if not live.is_unchanged():
            raise WriteConflictError(CHANGED)
        self._close_live()
        self._forget_checkpoint(self._snapshot())
        self._publish(mended, live.generation.name)

    # The checkpoint

    def _check_checkpoint(self, live: LogFile) -> None:
        """Remove a checkpoint that does not fit the log, before an append makes it look as if it did."""
        path = self._folder.path_of(layout.CHECKPOINT_FILE)
        stamp = checkpointfile.read_stamp(path)
        if stamp and stamp.fits(live):
            self._stamp = stamp
        elif not os.path.isdir(path):
            osfiles.remove(path)
        self._has_unchecked_checkpoint = False

    def _forget_checkpoint(self, snapshot: DiskSnapshot) -> None:
        """Stop vouching for the stored checkpoint, since the log is about to be replaced."""
        self._stamp = None
        self._has_unchecked_checkpoint = layout.CHECKPOINT_FILE in snapshot.files

    # Open files

    def _snapshot(self) -> DiskSnapshot:
        try:
            return self._folder.snapshot()
        except FileNotFoundError:
            raise WriteConflictError("its folder has been moved or removed", hint="Open the session again") from None

    def _live_at(self, at: str) -> LogFile:
        """The live log, open for appending. Raises `WriteConflictError` unless it is at that revision."""
        live = self._live
        # An older log stops being live when a newer one appears beside it, which leaves no mark on the file.
        if live and at == self._revision and live.generation.version == CURRENT_VERSION and live.is_unchanged():
            return live
        return self._open_live(at)

    def _open_live(self, at: str) -> LogFile:
        self._close_live()
        self._encoding()
        revision, snapshot = Revision.parse(at), self._snapshot()
        if snapshot.live is None:
            raise WriteConflictError(CHANGED)
        self._live = snapshot.open(snapshot.live.name, os.O_RDWR | os.O_APPEND)
        if not self._live.is_at(revision):
            self._close_live()
            raise WriteConflictError(CHANGED)
        if self._has_unchecked_checkpoint:
            self._check_checkpoint(self._live)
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
        raise WriteConflictError("the staged log is gone", hint="Stage it again")

    # Errors

    @contextmanager
    def _writing(self, action: str, *, even_if_doubled: bool = False) -> Iterator[None]:
        """Check that the claim may write, and turn the block's errors into ours."""
        try:
            if self._refusal:
                raise BackendError(f"cannot {action}: {self._refusal}")
            if len(self._folders) > 1 and not even_if_doubled:
                raise ConfigError(stored_twice(folder.path for folder in self._folders))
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
        """Name the session in the block's errors, and refuse all further writes if a sync has failed."""
        try:
            with error_context(self._session_id, osfiles.usual_path(self._folder.path)):
                yield
        except BackendError as error:
            if isinstance(error.__cause__, osfiles.SyncError):
                self._refusal = "an earlier write failed, and what is on the disk is unknown. Open the session again"
            raise


def _only_frees_space(change: Change) -> bool:
    return bool(change.drop) and not (change.live or change.add or change.tails or change.drop_tails or change.labels)
