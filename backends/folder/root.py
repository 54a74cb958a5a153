"""The sessions folder as a whole: its projects, where an id is, its encoding, and whether it is a store at all."""

import copy
import logging
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple, Self

from turnlog.backends import osfiles
from turnlog.backends.folder import layout
from turnlog.backends.folder.home import home_of
from turnlog.backends.folder.layout import Generation, Place
from turnlog.backends.folder.snapshot import MAX_ATTEMPTS, DiskSnapshot
from turnlog.format.errors import BackendError, ConfigError, SessionLockedError, SessionNotFoundError

logger = logging.getLogger(__name__)

# A search misses a session that moves, meanwhile, from a project not yet searched to one that has been. So it is
# repeated this often before a session counts as missing.
SEARCHES = 3
# The work that a job may spend on each lookup of an id that it has not listed, in folders looked at.
_JOB_SEARCH_BUDGET = 32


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


class SessionsRoot:
    """A sessions folder. `compressed` is the encoding that was asked for, or None for whichever the folder holds."""

    def __init__(self, path: str, compressed: bool | None, home: str | None = None) -> None:
        self.location = path  # For messages.
        self.path = osfiles.unrestricted_path(path)
        self.home = osfiles.unrestricted_path(os.path.abspath(home)) if home else home_of(self.path)
        self.compressed = compressed
        self._job: _JobCache | None = None
        self._encoding: bool | None = None  # That of the folder's logs, once it has any.
        # Once these are true, they are not checked again.
        self._has_logs = False
        self._has_projects = False

    def for_job(self, listed_logs: Mapping[str, str]) -> Self:
        """The same folder, for a job whose listing found the live log of each of these ids at that path."""
        view = copy.copy(self)
        view._job = _JobCache(view, listed_logs)
        return view

    def path_of(self, place: Place) -> str:
        """The path of a session folder."""
        return os.path.join(self.path, *place)

    def snapshot(self, place: Place) -> DiskSnapshot:
        """List a session folder."""
        return DiskSnapshot(self.path, place, self.compressed)

    # Finding sessions

    def projects(self) -> list[str]:
        """The names of the folders in the root. A broken link counts if it is named like a project."""
        try:
            with os.scandir(self.path) as found:
                names = [item.name for item in found if _may_be_folder(item, layout.is_project(item.name))]
            return [name for name in names if name != layout.ATTACHMENTS_INSIDE]
        except (FileNotFoundError, NotADirectoryError):
            self.exists()
            raise ConfigError(
                "there is no such sessions folder", hint="Check the path", location=self.location
            ) from None

    def folders_in(self, project: str) -> list[str]:
        """The names of a project's session folders, broken links included. `BackendError` if it cannot be listed."""
        path, is_project = os.path.join(self.path, project), layout.is_project(project)
        try:
            with os.scandir(path) as found:
                return [item.name for item in found if _may_be_folder(item, is_project)]
        except OSError as error:
            if obstacle := self._obstacle(project, error):
                raise obstacle from error
            return []

    def stray_logs_in(self, project: str) -> list[str]:
        """The names of the logs in a project that are in no session's folder."""
        # The listing reports a project that cannot be read.
        with suppress(OSError), os.scandir(os.path.join(self.path, project)) as found:
            return [item.name for item in found if item.name.endswith((".jsonl", ".jsonl.zstd")) and item.is_file()]
        return []

    def search(self, session_id: str) -> Search:
        """Find the folders that are named for an id."""
        names = layout.folder_names(session_id)
        if self._job and (known := self._job.search(session_id, names)):
            return known
        found: dict[tuple[int, int], Place] = {}
        obstacle = None
        for project in self.projects():
            for name in names:
                try:
                    identity = self._identity((project, name))
                except OSError as error:
                    obstacle = obstacle or self._obstacle(project, error)
                    continue
                # One folder may be met twice, through a symbolic link or because it is being moved.
                if identity and (identity not in found or self._has_no_link((project, name))):
                    found[identity] = (project, name)
        twins = {place: twin for place in found.values() if (twin := self._case_twin(place))}
        return Search(
            [place for place in found.values() if place not in twins], obstacle, min(twins.values(), default=None)
        )

    def holders(self, search: Search) -> list[Place]:
        """The folders in which a search found a live log. If there are none, those with other files of the session."""
        snapshots = [snapshot for place in search.places if (snapshot := self._session_at(place))]
        with_log = [snapshot for snapshot in snapshots if snapshot.live]
        return [snapshot.place for snapshot in with_log or snapshots]

    def has_log(self, place: Place) -> bool:
        """Whether a folder has a live log."""
        snapshot = self._session_at(place)
        return snapshot is not None and snapshot.live is not None

    def record_location(self, session_id: str, place: Place) -> None:
        """Tell a job's cache where a commit has left a session."""
        if self._job:
            self._job.record(session_id, place)

    def not_found(self, search: Search) -> SessionNotFoundError:
        """The error for a search that found no session. Raises a better one if the search proves nothing."""
        search.require_complete()
        self.require_store()
        return SessionNotFoundError("there is no such session")

    def _session_at(self, place: Place) -> DiskSnapshot | None:
        try:
            for _ in range(MAX_ATTEMPTS):
                snapshot = self.snapshot(place)
                # A listing that is made during a commit may miss the log.
                if snapshot.live or snapshot.is_current():
                    return snapshot if snapshot.holds_session else None
        except OSError as error:
            if is_broken_link(path := self.path_of(place)):
                raise unreachable(path, error) from error
            if not isinstance(error, FileNotFoundError):
                raise
        return None

    def _identity(self, place: Place) -> tuple[int, int] | None:
        """The device and inode of a session folder, or of a broken link in its place. None for anything else."""
        path = f"{self.path}{os.sep}{place[0]}{os.sep}{place[1]}"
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

    def _case_twin(self, place: Place) -> str | None:
        """The id of the session that is really at this place, if its folder is spelled in another case.

        On Windows and macOS, the path for the id `Chat` leads to the folder of the session `chat`.
        """
        project, name = place
        if not osfiles.ignores_case(self.path_of(place)):
            return None
        with suppress(OSError):  # The caller meets the same error, and reports it.
            snapshot = self.snapshot(place)
            header = snapshot.header_of(snapshot.live.name) if snapshot.live else None
            if not snapshot.holds_session or (header and layout.escape_id(header.id) == name):
                return None  # So the usual case needs no listing of the project.
            names = self.folders_in(project)
            if name not in names:
                return next((layout.unescape_id(other) for other in names if other.lower() == name.lower()), None)
        return None

    def _obstacle(self, project: str, error: OSError) -> BackendError | None:
        """The error to report if this failure inside a project may hide sessions."""
        if error.errno in osfiles.OUT_OF_RESOURCES:
            raise error
        if not layout.is_project(project):  # Something like lost+found.
            return None
        path = f"{self.path}{os.sep}{project}"
        if error.errno in osfiles.NO_SUCH_PATH and not is_broken_link(path):
            return None
        return unreachable(path, error)

    def _has_no_link(self, place: Place) -> bool:
        return not (os.path.islink(self.path_of(place)) or os.path.islink(os.path.join(self.path, place[0])))

    # The lock on an id

    def lock_id(self, session_id: str) -> osfiles.Lock:
        """Take the lock that is needed to give an id a folder. The harness's lock covers only one project."""
        return osfiles.Lock(self._id_lock_path(session_id))

    def remove_stale_id_lock(self, session_id: str) -> None:
        """Remove the lock file that a killed creation or move has left."""
        if os.path.lexists(path := self._id_lock_path(session_id)):
            try:
                osfiles.remove_and_release(self.lock_id(session_id))
            except (SessionLockedError, OSError) as error:
                logger.debug("leaving %r: %s", path, error)

    def _id_lock_path(self, session_id: str) -> str:
        return f"{self.path}{os.sep}.turnlog-{osfiles.digest(session_id)[:32]}.lock"

    # The encoding

    def encoding_of_new_sessions(self) -> bool:
        """Whether to compress a new session. One log of the other encoding makes the harness refuse the folder."""
        if self._encoding is not None:
            return self._encoding
        examples = {generation.compressed: path for path, generation in self._all_generations()}
        if not examples:
            self._refuse_lookalike()
            return self.compressed is not False  # This is not remembered: whoever writes the first log decides.
        if len(examples) > 1:
            raise ConfigError(
                f"it holds both plain logs ({examples[False]!r}) and zstd logs ({examples[True]!r}), which the "
                "harness refuses",
                hint="`turnlog repair --apply` stores them all in one encoding",
                location=self.location,
            )
        (compressed,) = examples
        self.require_encoding(compressed)
        self._encoding = compressed
        return compressed

    def require_encoding(self, compressed: bool) -> None:
        """Refuse to write beside logs of this encoding if the folder was opened with the other."""
        if self.compressed not in (None, compressed):
            kind, scheme = ("zstd", "zstd") if compressed else ("plain", "jsonl")
            raise ConfigError(
                f"it holds {kind} logs, and the harness refuses a folder with both encodings",
                hint=f"Open it as {scheme}://, or write to another folder",
                location=self.location,
            )

    def _all_generations(self) -> Iterator[tuple[str, Generation]]:
        """Every log that can be seen, with the path of its folder."""
        if not self.exists():
            return
        for project in self.projects():
            with suppress(BackendError):
                for name in self.folders_in(project):
                    path = self.path_of((project, name))
                    for generation in _generations_in(path):
                        yield path, generation

    # Whether it is a store

    def exists(self) -> bool:
        """Whether there is a folder at the path. `ConfigError` if there is a file."""
        try:
            is_folder = stat.S_ISDIR(os.stat(self.path).st_mode)
        except FileNotFoundError:
            return False
        except NotADirectoryError:
            is_folder = False
        if not is_folder:
            raise ConfigError("this is a file or lies in one, and a sessions folder is needed", location=self.location)
        return True

    def is_store(self) -> bool:
        """Whether the folder is empty or holds projects. A write makes any other folder a store too."""
        if self._has_projects:
            return True
        names = _significant_names(self.path)
        self._has_projects = any(map(layout.is_project, names))
        if self._has_projects or not names:
            return True
        self._refuse_lookalike()
        return self._has_logs

    def require_store(self) -> None:
        """Refuse a mistyped path, so that it does not pass for an empty store. Call it when no session was found."""
        self._refuse_lookalike()
        if self.exists() and not self.is_store():
            raise ConfigError("it holds other files, but no sessions", hint="Check the path", location=self.location)

    def require_empty_store(self) -> None:
        """Refuse to call another program's transcripts an empty store. pi names its folders like our projects."""
        self.require_store()
        for project in filter(layout.is_project, self.projects()):
            strays = (name for name in self.stray_logs_in(project) if not name.startswith("."))
            if name := next((name for name in strays if name.endswith(".jsonl")), None):
                raise ConfigError(
                    f"it holds no sessions, only other files such as {os.path.join(project, name)!r}",
                    hint="turnlog does not read other programs' transcripts. For a single log, give its path",
                    location=self.location,
                )

    def _refuse_lookalike(self) -> None:
        """Refuse a path that is a level or two off. The hint names another path only if that is a sessions folder."""
        self._has_logs = self._has_logs or any(self._all_generations())
        if self._has_logs or not self.exists():
            return
        if _generations_in(self.path):
            kind, project = "one session", os.path.dirname(self.path)
        elif any(_generations_in(os.path.join(self.path, name)) for name in self.projects()):
            kind, project = "one project", self.path
        elif os.path.isdir(os.path.join(self.path, "sessions")):  # `open_local` goes there if it is a store.
            finding = "this looks like a harness's home, but its `sessions` is not a sessions folder"
            raise ConfigError(finding, hint="Check the path", location=self.location)
        else:
            return
        if layout.is_project(os.path.basename(project)):
            finding = f"this looks like the folder of {kind}, not a sessions folder"
            hint = f"Try {osfiles.usual_path(os.path.dirname(project))}"
        else:
            finding = "this is not a sessions folder, though there is a log in it"
            hint = (
                "Give the path of the log file itself. For an export, which may have subagents and attachments too, "
                "give its zip, or a folder that has only its main log, `subagents`, `media` and `files`"
            )
        raise ConfigError(finding, hint=hint, location=self.location)


class _JobCache:
    """Spares a job the search of every project for each of its sessions, which would take quadratic time.

    A session that the job has listed or written is looked for in that place first. An id that the job has not met is
    looked up in a set of all folder names. That set is read anew as often as `_JOB_SEARCH_BUDGET` allows. A store with
    few projects needs no such set, and is simply searched.
    """

    def __init__(self, root: SessionsRoot, listed_logs: Mapping[str, str]) -> None:
        self._root = root
        self._listed_logs = listed_logs
        self._written: dict[str, Place] = {}
        self._names: set[str] | None = None  # In lower case, since the file system may ignore case.
        self._lookups_left = 0

    def search(self, session_id: str, names: list[str]) -> Search | None:
        """The result of the search for an id with these folder names, or None if the projects must be searched."""
        if place := self._last_place(session_id):
            with suppress(OSError, BackendError):  # The search meets the same error, and reports it.
                if place[1] in names and self._root.has_log(place):
                    return Search([place])
            return None
        if self._lookups_left <= 0:
            self._read_names()
        self._lookups_left -= 1
        is_unknown = self._names is not None and self._names.isdisjoint(map(str.lower, names))
        return Search([]) if is_unknown else None

    def record(self, session_id: str, place: Place) -> None:
        self._written[session_id] = place

    def _last_place(self, session_id: str) -> Place | None:
        if session_id in self._written or session_id not in self._listed_logs:
            return self._written.get(session_id)
        folder = os.path.dirname(self._listed_logs[session_id])
        return os.path.basename(os.path.dirname(folder)), os.path.basename(folder)

    def _read_names(self) -> None:
        projects = self._root.projects()
        self._names = None
        if len(projects) > _JOB_SEARCH_BUDGET:
            with suppress(BackendError):  # Likewise.
                self._names = {name.lower() for project in projects for name in self._root.folders_in(project)}
        self._lookups_left = max(SEARCHES, (len(projects) + len(self._names or ())) // _JOB_SEARCH_BUDGET)


def is_broken_link(path: str) -> bool:
    """Whether it is a symbolic link whose target cannot be reached."""
    return os.path.islink(path) and not os.path.exists(path)


def unreachable(path: str, error: OSError) -> BackendError:
    """The error for a project or session folder that cannot be read."""
    if error.errno in osfiles.OUT_OF_RESOURCES:
        raise error
    if is_broken_link(path):
        finding = f"{path!r} is a link to {os.readlink(path)!r}, which cannot be reached: {error.strerror}"
        return BackendError(finding, hint="Connect the disk that it leads to, or remove the link")
    return osfiles.failure("read it", error)


def _may_be_folder(item: os.DirEntry[str], count_broken_link: bool) -> bool:
    if not item.is_symlink():
        return item.is_dir()
    return os.path.isdir(item) or (count_broken_link and not os.path.exists(item))


def _significant_names(path: str) -> set[str]:
    """The names in a folder, without those that an empty store may have."""
    with os.scandir(path) as found:
        names = {item.name for item in found if not (item.name.startswith(".") and item.is_file())}
    return names - {"lost+found", layout.ATTACHMENTS_INSIDE}


def _generations_in(path: str) -> list[Generation]:
    try:
        return list(filter(None, map(layout.parse_generation, os.listdir(path))))
    except OSError as error:
        if isinstance(error, PermissionError) or error.errno in osfiles.NO_SUCH_PATH:
            return []
        raise
