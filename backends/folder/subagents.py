"""A cache of which sessions are whose subagents, so that asking for one session's children does not open every log.

A header never changes its parent. So a folder is read once, and again only if it may hold another session by now. The
modification times of folders tell when that is:

- A project's time changes when a session folder is added to it or removed. Its list of names is then read again.
- The root's time changes when turnlog gives an id a new parent (see `announce_new_subagent`). The time of every
  session folder is then compared.
- A folder that had no readable header is read on every call.
"""

import logging
import os
import threading
from collections import defaultdict
from typing import NamedTuple

from turnlog.backends import osfiles
from turnlog.backends.folder.entries import look_at
from turnlog.backends.folder.layout import Place
from turnlog.backends.folder.root import SessionsRoot
from turnlog.backends.folder.snapshot import SEARCHES
from turnlog.backends.folder.stamps import UNKNOWN, FolderStamp, stamp_of

logger = logging.getLogger(__name__)


class _Folder(NamedTuple):
    stamp: FolderStamp
    parent: str | None


class SubagentIndex:
    """The places of each session's subagents in one sessions folder. Threads may share it."""

    def __init__(self, root: SessionsRoot) -> None:
        self._root = root
        self._mutex = threading.Lock()
        self._root_stamp = UNKNOWN
        self._project_stamps: dict[str, FolderStamp] = {}
        self._folders: defaultdict[str, dict[str, _Folder]] = defaultdict(dict)  # By project, and then by name.
        self._children: defaultdict[str, set[Place]] = defaultdict(set)
        self._without_header: set[Place] = set()

    def children(self, session_id: str) -> list[Place]:
        """The folders whose live log names this session as the parent of a subagent."""
        # Waiting could be for ever in a forked child, where the thread that holds the mutex does not exist.
        if not self._mutex.acquire(blocking=False):
            return SubagentIndex(self._root).children(session_id)
        try:
            self._refresh()
            return sorted(self._children.get(session_id, ()))
        finally:
            self._mutex.release()

    def _refresh(self) -> None:
        root_stamp = stamp_of(self._root.path)
        check_every_folder = not self._root_stamp.proves_unchanged(root_stamp)
        for place in [*self._without_header]:
            self._read(place)
        stamps = self._stamp_projects()
        for _ in range(SEARCHES):
            for project in self._project_stamps.keys() - stamps.keys():
                self._update_project(project, check_every_folder)
                del self._project_stamps[project]
            for project, stamp in stamps.items():
                if check_every_folder or not self._project_stamps.get(project, UNKNOWN).proves_unchanged(stamp):
                    self._update_project(project, check_every_folder)
                    self._project_stamps[project] = stamp
            # A session that has moved to another project meanwhile may have been missed in both.
            earlier, stamps = stamps, self._stamp_projects()
            if all(earlier.get(project, UNKNOWN).identity == stamp.identity for project, stamp in stamps.items()):
                break
        self._root_stamp = root_stamp
        if not any(self._folders.values()):
            self._root.require_store()

    def _stamp_projects(self) -> dict[str, FolderStamp]:
        return {project: stamp_of(os.path.join(self._root.path, project)) for project in self._root.projects()}

    def _update_project(self, project: str, check_every_folder: bool) -> None:
        known, path = self._folders[project], os.path.join(self._root.path, project)
        try:
            names = set(os.listdir(path))
        except OSError as error:
            if error.errno in osfiles.OUT_OF_RESOURCES:
                raise
            logger.debug("looking for no subagents in %r: %s", project, error)
            names = set()
        for name in known.keys() - names:
            self._forget((project, name))
        for name in names if check_every_folder else names.difference(known):
            if name not in known or not known[name].stamp.proves_unchanged(stamp_of(f"{path}{os.sep}{name}")):
                self._read((project, name))

    def _read(self, place: Place) -> None:
        stamp = stamp_of(self._root.path_of(place))
        try:
            entry = look_at(self._root, place)
        except FileNotFoundError:  # It is gone, or is a file.
            self._forget(place)
            return
        header = entry.inspection.header if entry else None
        parent = header.subagent_of if header else None
        self._forget(place)
        self._folders[place[0]][place[1]] = _Folder(stamp, parent)
        if header is None:
            self._without_header.add(place)
        elif parent is not None:
            self._children[parent].add(place)

    def _forget(self, place: Place) -> None:
        self._without_header.discard(place)
        folder = self._folders[place[0]].pop(place[1], None)
        if folder and folder.parent is not None:
            self._children[folder.parent].discard(place)


def announce_new_subagent(root: SessionsRoot) -> None:
    """Make every process's index check all folders, since one that it knows may now hold a subagent."""
    try:
        os.utime(root.path)
    except OSError as error:
        logger.warning("cannot update the time of %r: %s", root.path, error)
