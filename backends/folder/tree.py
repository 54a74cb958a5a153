"""The sessions folder as a whole: its projects, where an id is, its encoding, and whether it is one at all."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from turnlog.backends import osfiles
from turnlog.backends.folder import layout
from turnlog.backends.folder.contents import MOST_LOOKS, Contents
from turnlog.format.errors import ConfigError, SessionLockedError, SessionNotFoundError

Place = tuple[str, str]  # The names of a project folder and of a session folder in it.

# A search of the projects misses a session that moves, meanwhile, from one not yet searched to one that has been.
SEARCHES = 3


class Tree:
    """`compressed` is the encoding that was asked for, or None for whichever the folder holds."""

    def __init__(self, root: str, compressed: bool | None) -> None:
        self.root, self.compressed = root, compressed
        self.listed_logs: Mapping[str, str] = {}  # By id, the path of the live log as a job's listing found it.
        self._writes_compressed: bool | None = None
        self._has_logs = self._has_projects = False  # Once true, they are not looked into again.

    def path(self, place: Place) -> str:
        return os.path.join(self.root, *place)

    def exists(self) -> bool:
        try:
            mode = os.stat(self.root).st_mode
        except FileNotFoundError:
            return False
        except NotADirectoryError:
            mode = 0
        if not stat.S_ISDIR(mode):
            raise ConfigError("this is a file or lies in one, and a sessions folder is needed", location=self.root)
        return True

    def projects(self) -> list[str]:
        try:
            return subfolders(self.root)
        except (FileNotFoundError, NotADirectoryError):
            self.exists()
            raise ConfigError("there is no such sessions folder. Check the path", location=self.root) from None

    def folders_for(self, session_id: str) -> list[Place]:
        """Every folder named for this id, with or without a session in it. A listed one that still has it will do."""
        names = layout.folder_names(session_id)
        if log := self.listed_logs.get(session_id):
            project, name = log.split(os.sep)[-3:-1]
            with suppress(OSError):
                if name in names and self.holds_session((project, name)):
                    return [(project, name)]
        found: dict[tuple[int, int], Place] = {}
        for project in self.projects():
            for name in names:
                try:
                    status = os.stat(f"{self.root}{os.sep}{project}{os.sep}{name}")
                except (PermissionError, UnicodeEncodeError):
                    continue
                except OSError as error:
                    if error.errno in osfiles.NO_SUCH_PATH:
                        continue
                    raise
                # One folder may be met twice, through a symbolic link or because it is being moved.
                identity = (status.st_dev, status.st_ino)
                if stat.S_ISDIR(status.st_mode) and (identity not in found or self._is_direct((project, name))):
                    found[identity] = (project, name)
        return list(found.values())

    def _is_direct(self, place: Place) -> bool:
        return not (os.path.islink(self.path(place)) or os.path.islink(os.path.join(self.root, place[0])))

    def holders(self, session_id: str) -> list[Place]:
        """The folders that hold a session of this id."""
        return [place for place in self.folders_for(session_id) if self.holds_session(place)]

    def holds_session(self, place: Place) -> bool:
        with suppress(FileNotFoundError):
            for _ in range(MOST_LOOKS):
                contents = Contents(self.path(place), self.compressed)
                if contents.live or contents.is_current():
                    return contents.live is not None
        return False

    def encoding_to_write(self) -> bool:
        """Whether to compress. One log of the other encoding would make the harness refuse the whole folder."""
        if self._writes_compressed is None:
            held = {generation.compressed: path for path, generation in self._generations()}
            if not held:
                self.refuse_lookalike()
            if len(held) > 1:
                raise ConfigError(
                    f"it holds both plain logs ({held[False]!r}) and zstd logs ({held[True]!r}), which the harness "
                    "refuses. Copy one kind to a folder of its own and remove it here",
                    location=self.root,
                )
            compressed = next(iter(held), self.compressed is not False)
            if self.compressed not in (None, compressed):
                raise ConfigError(
                    f"it holds {'zstd' if compressed else 'plain'} logs, and the harness refuses a folder with both "
                    f"encodings. Open it as {'zstd' if compressed else 'jsonl'}://, or write to another folder",
                    location=self.root,
                )
            if not held:
                return compressed  # For now. Whoever writes the first log decides.
            self._writes_compressed = compressed
        return self._writes_compressed

    def refuse_lookalike(self) -> None:
        """A path one level off must not pass for an empty store."""
        self._has_logs = self._has_logs or any(self._generations())
        if self._has_logs or not self.exists():
            return
        inner = os.path.join(self.root, "sessions")
        if _generations_in(self.root):
            kind, meant = "the folder of one session", os.path.dirname(os.path.dirname(self.root))
        elif any(_generations_in(os.path.join(self.root, name)) for name in self.projects()):
            kind, meant = "the folder of one project", os.path.dirname(self.root)
        elif os.path.isdir(inner):
            kind, meant = "a harness's home", inner
        else:
            return
        raise ConfigError(f"this looks like {kind}, not a sessions folder. Try {meant}", location=self.root)

    def is_store(self) -> bool:
        """False for a folder with other things and no project. A write makes it one."""
        if self._has_projects:
            return True
        with os.scandir(self.root) as found:
            names = {item.name for item in found if not (item.name.startswith(".") and item.is_file())}
        self._has_projects = any(map(layout.is_project, names))
        if self._has_projects or names <= {"lost+found"}:
            return True
        self.refuse_lookalike()
        return self._has_logs

    def require_store(self) -> None:
        """Where no session was found."""
        self.refuse_lookalike()
        if self.exists() and not self.is_store():
            raise ConfigError("it holds other files, but no sessions. Check the path", location=self.root)

    def lock_id(self, session_id: str) -> osfiles.Lock:
        """The harness's lock lies within one project. This one is for giving an id its folder, in whichever."""
        return osfiles.Lock(self._id_lock_path(session_id))

    def sweep_id_lock(self, session_id: str) -> None:
        if os.path.lexists(self._id_lock_path(session_id)):
            with suppress(SessionLockedError, OSError):
                osfiles.remove_and_release(self.lock_id(session_id))

    def not_found(self) -> SessionNotFoundError:
        self.require_store()
        return SessionNotFoundError("there is no such session")

    def _id_lock_path(self, session_id: str) -> str:
        return f"{self.root}{os.sep}.turnlog-{osfiles.digest(session_id)[:32]}.lock"

    def _generations(self) -> Iterator[tuple[str, layout.Generation]]:
        for project in self.projects() if self.exists() else ():
            with suppress(FileNotFoundError, PermissionError), os.scandir(os.path.join(self.root, project)) as folders:
                for folder in folders:
                    for generation in _generations_in(folder.path):
                        yield folder.path, generation


def doubled(paths: Iterable[str]) -> str:
    return (
        f"it is stored more than once, in {' and '.join(map(repr, paths))}. "
        "Compare them, and move all but one out of the sessions folder"
    )


def subfolders(path: str) -> list[str]:
    with os.scandir(path) as found:
        return [item.name for item in found if (os.path.isdir(item) if item.is_symlink() else item.is_dir())]


def _generations_in(path: str) -> list[layout.Generation]:
    try:
        return list(filter(None, map(layout.parse_generation, os.listdir(path))))
    except OSError as error:
        if isinstance(error, PermissionError) or error.errno in osfiles.NO_SUCH_PATH:
            return []
        raise
