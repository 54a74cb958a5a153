"""Where an id is: the search of every project for the folders that are named for it."""

import os
import stat
from contextlib import suppress
from typing import NamedTuple

from turnlog.backends import osfiles
from turnlog.backends.folder import layout
from turnlog.backends.folder.layout import Place
from turnlog.backends.folder.root import SessionsRoot, is_broken_link, unreachable
from turnlog.backends.folder.snapshot import MAX_ATTEMPTS, DiskSnapshot
from turnlog.format.errors import BackendError, SessionNotFoundError


class Search(NamedTuple):
    """The result of looking for an id in every project."""

    places: list[Place]  # The folders named for the id, with or without a session in them, and broken links.
    obstacle: BackendError | None = None  # Why some project could not be searched.
    case_twin: str | None = None  # A session whose id differs only in case, on a file system that ignores case.

    def require_complete(self) -> None:
        """Raise unless every project was searched. Only then can the id be called free or missing."""
        if self.obstacle:
            finding = f"a project folder that may hold it cannot be searched: {self.obstacle.finding}"
            raise BackendError(finding, hint=self.obstacle.hint)


def search_for(root: SessionsRoot, session_id: str) -> Search:
    """Find the folders that are named for an id."""
    names = layout.folder_names(session_id)
    if known := _known_to_job(root, session_id, names):
        return known
    found: dict[tuple[int, int], Place] = {}
    obstacle = None
    for project in root.projects():
        for name in names:
            try:
                identity = _identity(root, (project, name))
            except OSError as error:
                obstacle = obstacle or root.obstacle(project, error)
                continue
            # One folder may be met twice, through a symbolic link or because it is being moved.
            if identity and (identity not in found or _has_no_link(root, (project, name))):
                found[identity] = (project, name)
    twins = {place: twin for place in found.values() if (twin := _case_twin(root, place))}
    return Search(
        [place for place in found.values() if place not in twins], obstacle, min(twins.values(), default=None)
    )


def holders(root: SessionsRoot, search: Search) -> list[Place]:
    """The folders in which a search found a live log. If there are none, those with other files of the session."""
    snapshots = [snapshot for place in search.places if (snapshot := _session_at(root, place))]
    with_log = [snapshot for snapshot in snapshots if snapshot.live]
    return [snapshot.place for snapshot in with_log or snapshots]


def has_log_at(root: SessionsRoot, place: Place) -> bool:
    """Whether a folder has a live log."""
    snapshot = _session_at(root, place)
    return snapshot is not None and snapshot.live is not None


def not_found(root: SessionsRoot, search: Search) -> SessionNotFoundError:
    """The error for a search that found no session. Raises a better one if the search proves nothing."""
    search.require_complete()
    root.require_store()
    return SessionNotFoundError("there is no such session")


def _known_to_job(root: SessionsRoot, session_id: str, names: list[str]) -> Search | None:
    """The result of the search for an id with these folder names, or None if the projects must be searched."""
    if root.job is None:
        return None
    if place := root.job.last_place(session_id):
        with suppress(OSError, BackendError):  # The search meets the same error, and reports it.
            if place[1] in names and has_log_at(root, place):
                return Search([place])
        return None
    return Search([]) if root.job.lacks(names) else None


def _session_at(root: SessionsRoot, place: Place) -> DiskSnapshot | None:
    try:
        for _ in range(MAX_ATTEMPTS):
            snapshot = root.snapshot(place)
            # A listing that is made during a commit may miss the log.
            if snapshot.live or snapshot.is_current():
                return snapshot if snapshot.holds_session else None
    except OSError as error:
        if is_broken_link(path := root.path_of(place)):
            raise unreachable(path, error) from error
        if not isinstance(error, FileNotFoundError):
            raise
    return None


def _identity(root: SessionsRoot, place: Place) -> tuple[int, int] | None:
    """The device and inode of a session folder, or of a broken link in its place. None for anything else."""
    path = f"{root.path}{os.sep}{place[0]}{os.sep}{place[1]}"
    try:
        status = os.lstat(path)
    except UnicodeEncodeError:
        return None
    if is_link := stat.S_ISLNK(status.st_mode):
        with suppress(OSError):
            status, is_link = os.stat(path), False
    if stat.S_ISDIR(status.st_mode) or (is_link and layout.is_project(place[0])):
        return status.st_dev, status.st_ino
    return None


def _case_twin(root: SessionsRoot, place: Place) -> str | None:
    """The id of the session that is really at this place, if its folder is spelled in another case.

    On Windows and macOS, the path for the id `Chat` leads to the folder of the session `chat`.
    """
    project, name = place
    if not osfiles.ignores_case(root.path_of(place)):
        return None
    with suppress(OSError):  # The caller meets the same error, and reports it.
        snapshot = root.snapshot(place)
        header = snapshot.header_of(snapshot.live.name) if snapshot.live else None
        if not snapshot.holds_session or (header and layout.escape_id(header.id) == name):
            return None  # So the usual case needs no listing of the project.
        names = root.folders_in(project)
        if name not in names:
            return next((layout.unescape_id(other) for other in names if other.lower() == name.lower()), None)
    return None


def _has_no_link(root: SessionsRoot, place: Place) -> bool:
    return not (os.path.islink(root.path_of(place)) or os.path.islink(os.path.join(root.path, place[0])))
