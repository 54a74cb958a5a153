"""The sessions folder as a whole: its projects, its encoding, and whether it is a store at all."""

import copy
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Self

from turnlog.backends import osfiles
from turnlog.backends.folder import layout
from turnlog.backends.folder.home import home_of
from turnlog.backends.folder.job_cache import JobCache
from turnlog.backends.folder.layout import Generation, Place
from turnlog.backends.folder.snapshot import DiskSnapshot
from turnlog.format.errors import BackendError, ConfigError


class SessionsRoot:
    """A sessions folder. `compressed` is the encoding that was asked for, or None for whichever the folder holds."""

    def __init__(self, path: str, compressed: bool | None, home: str | None = None) -> None:
        self.location = path  # For messages.
        self.path = osfiles.unrestricted_path(path)
        self.home = osfiles.unrestricted_path(os.path.abspath(home)) if home else home_of(self.path)
        self.compressed = compressed
        self.job: JobCache | None = None
        self._encoding: bool | None = None  # That of the folder's logs, once it has any.
        # Once these are true, they are not checked again.
        self._has_logs = False
        self._has_projects = False

    def for_job(self, listed_logs: Mapping[str, str]) -> Self:
        """The same folder, for a job whose listing found the live log of each of these ids at that path."""
        view = copy.copy(self)
        view.job = JobCache(listed_logs, view.projects, view.folders_in)
        return view

    def record_location(self, session_id: str, place: Place) -> None:
        """Tell a job's cache where a commit has left a session."""
        if self.job:
            self.job.record(session_id, place)

    def path_of(self, place: Place) -> str:
        """The path of a session folder."""
        return os.path.join(self.path, *place)

    def snapshot(self, place: Place) -> DiskSnapshot:
        """List a session folder."""
        return DiskSnapshot(self.path, place, self.compressed)

    # The projects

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
            if obstacle := self.obstacle(project, error):
                raise obstacle from error
            return []

    def stray_logs_in(self, project: str) -> list[str]:
        """The names of the logs in a project that are in no session's folder."""
        # The listing reports a project that cannot be read.
        with suppress(OSError), os.scandir(os.path.join(self.path, project)) as found:
            return [item.name for item in found if item.name.endswith((".jsonl", ".jsonl.zstd")) and item.is_file()]
        return []

    def obstacle(self, project: str, error: OSError) -> BackendError | None:
        """The error to report if this failure inside a project may hide sessions."""
        if error.errno in osfiles.OUT_OF_RESOURCES:
            raise error
        if not layout.is_project(project):  # Something like lost+found.
            return None
        path = f"{self.path}{os.sep}{project}"
        if error.errno in osfiles.NO_SUCH_PATH and not is_broken_link(path):
            return None
        return unreachable(path, error)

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
            strays = self.stray_logs_in(project)
            if name := next((name for name in strays if name.endswith(".jsonl") and not name.startswith(".")), None):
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
