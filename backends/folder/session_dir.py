"""A session folder under its write lock. This is the only code that renames or removes a session's files."""

import errno
import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress

import msgspec

from turnlog.backends import osfiles
from turnlog.backends.folder import layout
from turnlog.backends.folder.commitfile import Rename, RenameJournal
from turnlog.backends.folder.idlock import lock_id
from turnlog.backends.folder.labelfile import labels_lock, tidy_up_labels
from turnlog.backends.folder.layout import Place
from turnlog.backends.folder.root import SessionsRoot
from turnlog.backends.folder.search import has_log_at, search_for
from turnlog.backends.folder.snapshot import DiskSnapshot
from turnlog.format.errors import BackendError, SessionExistsError, SessionNotFoundError, TurnlogError
from turnlog.format.header import Header

logger = logging.getLogger(__name__)

_WRITE = "write to the session's folder"
_CREATE_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class SessionDir:
    """A locked session folder. Making one takes the lock, or raises `FileNotFoundError` if there is no such folder."""

    def __init__(self, root: SessionsRoot, place: Place) -> None:
        self.root = root
        self.place = place
        self.path = root.path_of(place)
        self._lock = osfiles.Lock(self.path_of(layout.LOCK_FILE))
        self._labels_lock: osfiles.Lock | None = None
        self._id_locks: dict[str, osfiles.Lock] = {}
        self._temporaries: set[str] = set()  # The names that we have reserved, and that may still be in use.
        self._is_unsettled = False  # A commit of ours has begun and not ended.

    def path_of(self, name: str) -> str:
        """The path of a file in the folder."""
        return f"{self.path}{os.sep}{name}"

    def snapshot(self) -> DiskSnapshot:
        """List the folder."""
        return self.root.snapshot(self.place)

    def is_at(self, place: Place) -> bool:
        """Whether that place leads to this folder."""
        return osfiles.same(self.path, self.root.path, *place)

    # Temporary files

    def temporary_name(self) -> str:
        """Reserve a name. A file of that name is removed when the lock is released, if not before."""
        name = layout.temporary_name(os.urandom(8))
        self._temporaries.add(name)
        return name

    def write_temporary(self, pieces: Iterable[bytes]) -> str:
        """Write a temporary file durably, and return its name. Errors from `pieces` pass through as they are."""
        name = self.temporary_name()
        path = self.path_of(name)
        with osfiles.os_errors(_WRITE):
            descriptor = osfiles.open_file(path, _CREATE_NEW)
        try:
            for piece in pieces:
                with osfiles.os_errors(_WRITE):
                    osfiles.write_all(descriptor, piece)
            with osfiles.os_errors(_WRITE):
                # The kernel's own time is too coarse to tell this file from the last one that had its inode number.
                now = time.time_ns()
                with suppress(PermissionError):
                    os.utime(path, ns=(now, now))
                osfiles.sync(descriptor)
        except BaseException:
            try:
                os.unlink(path)
            except OSError as error:
                logger.info("cannot remove %r until the lock is released: %s", path, error)
            raise
        finally:
            with suppress(OSError):  # Whatever is kept has been synced.
                os.close(descriptor)
        return name

    def link_temporary(self, name: str) -> str | None:
        """Give a file a second, temporary name. Returns None if the file system has no hard links."""
        second = self.temporary_name()
        return second if osfiles.link(self.path_of(name), self.path_of(second)) else None

    # Commits

    def commit(self, journal: RenameJournal) -> None:
        """Make the journal's renames as one step, and remove the files that they give a temporary name."""
        if len(journal.renames) == 1 and not journal.moving:
            self._rename([journal.switch])
        else:
            self._is_unsettled = True
            self._write_journal(journal)
            self._rename(journal.before)
            self._rename([journal.switch])
            self._settle(self.snapshot())
        self._remove([target for _, target in journal.renames if layout.is_temporary(target)])
        self._temporaries.difference_update(source for source, _ in journal.renames)

    def settle(self) -> None:
        """If a commit of ours has failed half way, undo it or finish it."""
        if self._is_unsettled:
            self._settle(self.snapshot())

    def recover(self) -> DiskSnapshot:
        """Undo or finish the commit of a writer that died, and remove its temporary files."""
        snapshot = self.snapshot()
        if layout.JOURNAL_FILE in snapshot.names:
            self._settle(snapshot)
            snapshot = self.snapshot()
        self._remove(filter(layout.is_temporary, snapshot.names))
        if layout.LABELS_LOCK_FILE in snapshot.names or layout.NEW_LABELS_FILE in snapshot.names:
            tidy_up_labels(self.path)
        return snapshot

    def _write_journal(self, journal: RenameJournal) -> None:
        descriptor = osfiles.open_file(self.path_of(layout.JOURNAL_FILE), _CREATE_NEW)
        try:
            osfiles.write_all(descriptor, msgspec.json.encode(journal))
            osfiles.sync(descriptor)
        finally:
            os.close(descriptor)
        osfiles.sync_folder(self.path)

    def _settle(self, snapshot: DiskSnapshot) -> None:
        if snapshot.is_moving and snapshot.live and (header := snapshot.header_of(snapshot.live.name)):
            try:
                self._move(header)
            except SessionExistsError as error:
                # Its place has been taken since a crash. It stays here, and is listed as doubled or misplaced.
                logger.warning("cannot finish moving %r: %s", self.path, error)
        if snapshot.journal:
            renames = snapshot.journal.outstanding(snapshot.names)
            with self.locking_labels() if any(new == layout.LABELS_FILE for _, new in renames) else nullcontext():
                self._rename(renames)
        if layout.JOURNAL_FILE in snapshot.names:
            os.unlink(self.path_of(layout.JOURNAL_FILE))
            # After a power cut the journal must not come back without its temporary files: it would be misread.
            osfiles.sync_folder(self.path)
        self._is_unsettled = False

    def _rename(self, renames: Sequence[Rename]) -> None:
        # Whether a target may be replaced was decided under the lock, so no hard link is needed to publish a file.
        for source, target in renames:
            osfiles.rename(self.path_of(source), self.path_of(target))
        if renames:
            osfiles.sync_folder(self.path)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            osfiles.remove(self.path_of(name))
            self._temporaries.discard(name)

    # Moving the folder

    def prepare_move(self, header: Header) -> None:
        """Reserve the place where a log with this header belongs, and check that the folder can move there.

        The folder moves after the commit's switch, when it is too late to give up. So all checks are made here.
        """
        if header.id not in self._id_locks:
            self._id_locks[header.id] = lock_id(self.root, header.id)
        search = search_for(self.root, header.id)
        for place in search.places:
            if not self.is_at(place) and has_log_at(self.root, place):
                raise SessionExistsError(
                    f"it belongs under the id {header.id!r}, which the session in {self.root.path_of(place)} has",
                    hint="Compare the two, and move one out of the sessions folder",
                )
        home = layout.home_of(header)
        if home[1] != self.place[1]:
            search.require_complete()

        old_project, new_project = os.path.dirname(self.path), os.path.join(self.root.path, home[0])
        osfiles.make_folder(new_project)
        if os.stat(old_project).st_dev != os.stat(new_project).st_dev:
            raise OSError(errno.EXDEV, "The new project folder is on another file system", new_project)
        for project in (old_project, new_project):
            if not os.access(project, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES), project)
        self._require_links_survive(self.root.path_of(home))
        osfiles.require_movable(self.path)
        self._vacate(home)

    def _require_links_survive(self, new_path: str) -> None:
        """Refuse a move after which a relative link would lead elsewhere: the folder itself, or a file in it."""
        if not any(map(os.path.islink, (self.path, *map(self.path_of, os.listdir(self.path))))):
            return
        new_project = os.path.realpath(os.path.dirname(new_path))
        if os.path.islink(self.path):
            new_starts = {self.path: new_project}
        else:
            new_folder = os.path.join(new_project, os.path.basename(new_path))
            new_starts = {path: new_folder for path in map(self.path_of, os.listdir(self.path)) if os.path.islink(path)}
        for link, new_start in new_starts.items():
            target = os.readlink(link)
            moves_along = link != self.path and not os.path.normpath(target).startswith(os.pardir)
            if not moves_along and os.path.realpath(os.path.join(new_start, target)) != os.path.realpath(link):
                raise BackendError(
                    f"cannot move the session: {link!r} is a relative link, which would lead elsewhere afterwards",
                    hint=f"Replace it by a link to {os.path.realpath(link)!r}",
                )

    def _vacate(self, place: Place) -> None:
        """Clear away a folder without a live log that is in the way of a move."""
        try:
            other = SessionDir(self.root, place)
        except FileNotFoundError:
            return
        try:
            if other.recover().live:
                raise SessionExistsError(f"another session has appeared in {other.path}")
            if not other._remove_if_empty():
                # Somebody's files are in there. They come along, in a folder of their own.
                osfiles.rename(other.path, self.path_of(f"found-{os.urandom(4).hex()}"))
        finally:
            other.release()

    def _move(self, header: Header) -> None:
        home = layout.home_of(header)
        if not self.is_at(home):
            old_project = os.path.dirname(self.path)
            self.prepare_move(header)
            osfiles.sync_folder(self.root.path)
            osfiles.rename(self.path, self.root.path_of(home))
            self.place, self.path = home, self.root.path_of(home)
            self._lock.follow(self.path_of(layout.LOCK_FILE))
            if self._labels_lock:
                self._labels_lock.follow(self.path_of(layout.LABELS_LOCK_FILE))
            osfiles.sync_folder(old_project)
        osfiles.sync_folder(os.path.dirname(self.path))

    # Deleting

    def delete_session(self) -> str | None:
        """Delete the session's files in one commit, and then the folder.

        Anybody else's files stay, and the folder with them. The result is then a note that says so.
        """
        snapshot = self.snapshot()
        header = snapshot.header_of(snapshot.live.name) if snapshot.live else None
        if header and self._is_alias(header):
            if not os.path.islink(self.path):
                raise SessionNotFoundError("there is no such session")
            os.unlink(self.path)
            return None

        with ExitStack() as locks:
            try:
                locks.enter_context(self.locking_labels())  # Or labels could appear after the session has gone.
            except OSError as error:
                if not is_disk_full(error):  # Then nobody else can take that lock either.
                    raise
            if names := self._in_order_of_deletion(self.snapshot()):
                self._delete_files(names)
            self._remove([*self._temporaries, layout.NEW_LABELS_FILE])
        others = [name for name in os.listdir(self.path) if not layout.is_bookkeeping(name)]
        if not others and snapshot.is_sessions_own(header.id if header else layout.unescape_id(self.place[1])):
            self._remove(filter(layout.is_desktop_litter, snapshot.names))
            self._remove_if_empty()
        else:
            self._lock.remove()
        if not others:
            return None
        folder = osfiles.usual_path(self.path)
        return f"the folder {folder!r} stays, since it holds files that are not the session's, such as {min(others)!r}"

    def remove_without_journal(self, names: Iterable[str]) -> None:
        """Remove files one by one, which is not atomic but needs no free space."""
        self._remove(names)
        osfiles.sync_folder(self.path)

    def _in_order_of_deletion(self, snapshot: DiskSnapshot) -> list[str]:
        """The session's files with the live log last, so that no backup becomes live on the way."""
        names = snapshot.session_files()
        for path in map(self.path_of, names):
            if os.path.isdir(path) and not os.path.islink(path) and os.listdir(path):
                raise OSError(errno.ENOTEMPTY, "A folder with other files has the name of a session's file", path)
        live = snapshot.live.name if snapshot.live else None
        return sorted(names, key=lambda name: name == live)

    def _delete_files(self, names: list[str]) -> None:
        *others, switch = [(name, self.temporary_name()) for name in names]
        # The harness would take an older generation for the live log, so those go before the switch.
        before = tuple(rename for rename in others if layout.parse_generation(rename[0]))
        after = tuple(rename for rename in others if not layout.parse_generation(rename[0]))
        try:
            self.commit(RenameJournal(before, switch, after))
        except OSError as error:
            if not is_disk_full(error):
                raise
            logger.info("deleting the files in %r one by one, since the disk is full", self.path)
            self.settle()
            self.remove_without_journal(names[:-1])
            self.remove_without_journal(names[-1:])

    def _is_alias(self, header: Header) -> bool:
        """Whether this is another id's folder, reached through a link or on a file system that ignores case."""
        home = layout.home_of(header)
        return home[1] != self.place[1] and self.is_at(home)

    def _remove_if_empty(self) -> bool:
        """Remove the folder if it holds only the lock file. That ends the lock, so nothing more may be written."""
        if set(os.listdir(self.path)) - {layout.LOCK_FILE, layout.LABELS_LOCK_FILE}:
            return False
        osfiles.remove(self.path_of(layout.LABELS_LOCK_FILE))  # With no session here, it guards nothing.
        self._lock.remove()
        try:
            if os.path.islink(self.path):
                os.unlink(self.path)
            else:
                os.rmdir(self.path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):  # The next writer is here already.
                raise
        return True

    # Locks

    @contextmanager
    def locking_labels(self) -> Iterator[None]:
        """Keep others from changing the labels during the block. Such blocks may be nested."""
        outer = self._labels_lock
        with nullcontext(outer) if outer else labels_lock(self.path) as self._labels_lock:
            try:
                yield
            finally:
                self._labels_lock = outer

    def hold_id(self, session_id: str, lock: osfiles.Lock) -> None:
        """Take over the lock on an id, until `release_ids`."""
        self._id_locks[session_id] = lock

    def release_ids(self) -> None:
        """Release the locks on ids, once a creation or a move is over."""
        while self._id_locks:
            _, lock = self._id_locks.popitem()
            osfiles.remove_and_release(lock)

    def release(self, *, remove_if_empty: bool = False) -> None:
        """Tidy up and release all locks. What cannot be tidied up is left to the next writer."""
        try:
            self.settle()  # This comes first, since an unsettled journal needs the temporary files.
            self._remove([*self._temporaries])
            if remove_if_empty:
                self._remove_if_empty()
        except (OSError, TurnlogError) as error:
            logger.warning("cannot tidy up %r: %s", self.path, error)
        finally:
            self._lock.release()
            self.release_ids()


def is_disk_full(error: BaseException) -> bool:
    """Whether an error, or its cause, says that the disk or the user's quota is full."""
    cause = error if isinstance(error, OSError) else error.__cause__
    return isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT)
