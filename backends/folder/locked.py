"""A session folder under its write lock: the only code that renames or removes anything."""

import errno
import os
import time
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from turnlog.backends import osfiles
from turnlog.backends.folder import layout
from turnlog.backends.folder.contents import Contents
from turnlog.backends.folder.journal import Journal, Rename
from turnlog.backends.folder.tree import Place, Tree
from turnlog.format.errors import SessionExistsError, TurnlogError
from turnlog.format.header import Header


class LockedFolder:
    def __init__(self, tree: Tree, place: Place) -> None:
        self._tree, self.place = tree, place
        self.root = tree.root
        self.path = tree.path(place)
        self._lock = osfiles.Lock(self.path_of(layout.LOCK_FILE))
        self._id_locks: dict[str, osfiles.Lock] = {}
        self._temporaries: set[str] = set()  # Ours, and perhaps still there.
        self._is_unsettled = False  # A commit of ours has begun and not ended.

    def path_of(self, name: str) -> str:
        return f"{self.path}{os.sep}{name}"

    def contents(self) -> Contents:
        return Contents(self.path, self._tree.compressed)

    def put(self, pieces: Iterable[bytes]) -> str:
        """Write a temporary file durably, and return its name. Errors from `pieces` pass through as they are."""
        name = self.reserve()
        path = self.path_of(name)
        with osfiles.os_errors("write to the session's folder"):
            descriptor = osfiles.open_file(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            for piece in pieces:
                with osfiles.os_errors("write to the session's folder"):
                    osfiles.write_all(descriptor, piece)
            with osfiles.os_errors("write to the session's folder"):
                # The kernel's own stamp is too coarse to tell this file from the last one with its inode number.
                with suppress(PermissionError):
                    os.utime(path, ns=(now := time.time_ns(), now))
                osfiles.sync(descriptor)
        except BaseException:
            with suppress(OSError):
                os.unlink(path)
            raise
        finally:
            with suppress(OSError):
                os.close(descriptor)
        return name

    def reserve(self) -> str:
        """A name under which a file lasts no longer than the lock."""
        self._temporaries.add(name := layout.temporary_name(os.urandom(8)))
        return name

    def link(self, name: str) -> str | None:
        """Give a file a second, temporary name, if the file system can."""
        second = self.reserve()
        return second if osfiles.link(self.path_of(name), self.path_of(second)) else None

    def commit(self, journal: Journal) -> None:
        if len(journal.renames) == 1 and not journal.moving:
            self._rename([journal.switch])
        else:
            self._is_unsettled = True
            self._write_journal(journal)
            self._rename(journal.before)
            self._rename([journal.switch])
            self._finish(self.contents())
        self._discard([target for _, target in journal.renames if layout.is_temporary(target)])
        self._temporaries.difference_update(source for source, _ in journal.renames)

    def settle(self) -> None:
        """After a commit of ours has failed, leave the folder wholly in its old state or its new one."""
        if self._is_unsettled:
            self._finish(self.contents())

    def recover(self) -> Contents:
        """Settle what a dead writer left, and sweep up after it."""
        contents = self.contents()
        if layout.JOURNAL_FILE in contents.inodes:
            self._finish(contents)
            contents = self.contents()
        self._discard(filter(layout.is_temporary, contents.inodes))
        return contents

    def prepare_move(self, header: Header) -> None:
        """Make sure that this folder can go where a log with this header belongs, and that it stays so."""
        if header.id not in self._id_locks:
            self._id_locks[header.id] = self._tree.lock_id(header.id)
        for place in self._tree.holders(header.id):
            if not osfiles.same(self.path, self.root, *place):
                raise SessionExistsError(
                    f"it belongs under the id {header.id!r}, which the session in {self._tree.path(place)} has. "
                    "Compare the two, and move one out of the sessions folder"
                )
        home = layout.home_of(header)
        projects = os.path.dirname(self.path), os.path.join(self.root, home[0])
        osfiles.make_folder(projects[1])
        # The folder moves after the switch, when it is too late to give up.
        if len({os.stat(project).st_dev for project in projects}) > 1:
            raise OSError(errno.EXDEV, "The new project folder is on another file system", projects[1])
        for project in projects:
            if not os.access(project, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES), project)
        try:
            squatter = LockedFolder(self._tree, home)
        except FileNotFoundError:
            return
        try:
            squatter.recover()
            if not squatter.remove_if_empty():
                # No session is in there, but somebody's files are. They come along, in a folder of their own.
                osfiles.rename(squatter.path, self.path_of(f"found-{os.urandom(4).hex()}"))
        finally:
            squatter.release()

    def destroy(self) -> None:
        """The session goes in one commit, and then all that is left in its folder."""
        contents = self.contents()
        if contents.live:
            live = contents.live.name
            if self._is_alias(contents.describe(live)[1].header):
                if not os.path.islink(self.path):
                    raise self._tree.not_found()
                os.unlink(self.path)
                return
            older = [generation.name for generation in contents.generations if generation != contents.live]
            ours = filter(layout.is_kept_beside_logs, contents.files)
            before, after = (tuple((name, self.reserve()) for name in names) for names in (older, ours))
            self.commit(Journal(before, (live, self.reserve()), after))
        self._discard(name for name in os.listdir(self.path) if name != layout.LOCK_FILE)
        self.remove_if_empty()

    def remove_if_empty(self) -> bool:
        """Nothing may be written afterwards if it succeeds: the lock goes too."""
        if set(os.listdir(self.path)) - {layout.LOCK_FILE}:
            return False
        self._lock.remove()
        try:
            (os.unlink if os.path.islink(self.path) else os.rmdir)(self.path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT):  # The next writer is here.
                raise
        return True

    def hold_id(self, session_id: str, lock: osfiles.Lock) -> None:
        self._id_locks[session_id] = lock

    def release_ids(self) -> None:
        while self._id_locks:
            osfiles.remove_and_release(self._id_locks.popitem()[1])

    def release(self, *, is_abandoned: bool = False) -> None:
        try:
            with suppress(OSError, TurnlogError):
                self.settle()  # If this fails, the journal needs our temporary files.
                self._discard(list(self._temporaries))
                if is_abandoned:
                    self.remove_if_empty()
        finally:
            self._lock.release()
            self.release_ids()

    def _is_alias(self, header: Header | None) -> bool:
        """Whether this is another session's folder, reached through a link or on a file system that ignores case."""
        home = layout.home_of(header) if header else self.place
        return home[1] != self.place[1] and osfiles.same(self.path, self.root, *home)

    def _write_journal(self, journal: Journal) -> None:
        descriptor = osfiles.open_file(self.path_of(layout.JOURNAL_FILE), os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        try:
            osfiles.write_all(descriptor, msgspec.json.encode(journal))
            osfiles.sync(descriptor)
        finally:
            os.close(descriptor)
        osfiles.sync_folder(self.path)

    def _finish(self, contents: Contents) -> None:
        if contents.is_moving and contents.live and (header := contents.describe(contents.live.name)[1].header):
            # If its place has been taken since a crash, it stays here and is listed as doubled or misplaced.
            with suppress(SessionExistsError):
                self._move(header)
        if contents.journal:
            self._rename(contents.journal.outstanding(contents.inodes))
        if layout.JOURNAL_FILE in contents.inodes:
            os.unlink(self.path_of(layout.JOURNAL_FILE))
            # A journal that came back after its temporary files had gone would tell another story.
            osfiles.sync_folder(self.path)
        self._is_unsettled = False

    def _move(self, header: Header) -> None:
        home, old_project = layout.home_of(header), os.path.dirname(self.path)
        if not osfiles.same(self.path, self.root, *home):
            self.prepare_move(header)
            osfiles.sync_folder(self.root)
            osfiles.rename(self.path, self._tree.path(home))
            self.place, self.path = home, self._tree.path(home)
            self._lock.follow(self.path_of(layout.LOCK_FILE))
            osfiles.sync_folder(old_project)
        osfiles.sync_folder(os.path.dirname(self.path))

    def _rename(self, renames: Iterable[Rename]) -> None:
        """Whether a target may be replaced was decided under the lock, so no hard link is needed to publish."""
        renames = list(renames)
        for source, target in renames:
            osfiles.rename(self.path_of(source), self.path_of(target))
        if renames:
            osfiles.sync_folder(self.path)

    def _discard(self, names: Iterable[str]) -> None:
        for name in names:
            osfiles.remove(self.path_of(name))
            self._temporaries.discard(name)
