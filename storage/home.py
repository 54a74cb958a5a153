"""A harness's home: where its files are, and which store it is connected to. `docs/deepseek-harness.md` lists them."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from turnlog.backends import osfiles
from turnlog.backends.folder.layout import LOCK_FILE, SESSIONS_IN_HOME
from turnlog.format.errors import ConfigError, SessionLockedError

# The comment before our rows in the patch file.
PATCH_MARK = "# Added by `turnlog connect`. `turnlog disconnect` removes these rows."

_Saved = TypeVar("_Saved", bound=msgspec.Struct)


class Connection(msgspec.Struct, frozen=True):
    """The content of `turnlog.json`."""

    version: Literal[1]
    location: str  # Without any password.
    store: dict[str, Any]  # The table that opens the store.


class Record(msgspec.Struct, frozen=True):
    """The content of `turnlog/record.json`, which outlasts a disconnect."""

    version: Literal[1] = 1
    folder: str = SESSIONS_IN_HOME  # The harness's own sessions folder, from the home if it is inside it.
    # For each store by its `identity`: the folder's sessions that it has had, each with its time of creation.
    # If the store lacks one of them, that one was deleted there.
    delivered: dict[str, dict[str, int]] = {}


class Home:
    """A harness's home: the given folder, or else `$DSH_HOME`, or else `~/.dsh`."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path or os.environ.get("DSH_HOME") or "~/.dsh")))
        self.patch_file = self.path / "cordis.patch.yml"  # The harness applies it to every profile.
        self.settings_file = self.path / "turnlog.json"
        self.usual_folder = self.path / SESSIONS_IN_HOME
        self.deleted_folder = self.path / "sessions.deleted"  # Its sessions were deleted from the store elsewhere.
        self.our_folder = self.path / "turnlog"
        self.record_file = self.our_folder / "record.json"
        self.start_file = self.our_folder / "start.mjs"
        self.visibility_file = self.our_folder / "visibility.json"
        self._running = self.our_folder / "running"

    @staticmethod
    def connected_at(path: str) -> "Home | None":
        """The connected home that this path leads to: to the home itself, its sessions folder or its backup."""
        real = os.path.realpath(path)
        for candidate in dict.fromkeys([path, os.path.dirname(path), os.path.dirname(real), None]):
            home = Home(candidate)
            if not home.is_connected:
                continue
            paths = [home.path, home.usual_folder]
            with suppress(ConfigError):  # A damaged record must not get in the way of other stores.
                paths += [home.folder, home.set_aside]
            if real in map(os.path.realpath, paths):
                return home
        return None

    @property
    def is_connected(self) -> bool:
        """Whether the harness keeps its sessions through our plugin."""
        try:
            return self.settings_file.exists() and PATCH_MARK.encode() in self.patch_file.read_bytes()
        except OSError:
            return False

    @property
    def folder(self) -> Path:
        """The harness's own sessions folder, as of the last connect or disconnect."""
        return self.path / self.read_record().folder

    @property
    def set_aside(self) -> Path:
        """Where that folder is while the home is connected."""
        return Path(f"{self.folder}.set-aside")

    @property
    def backup(self) -> Path:
        """Where the folder's sessions are now. Version 0.2.0 did not move the folder, and a mount point cannot be."""
        return self.set_aside if self.set_aside.exists() else self.folder

    @property
    def uses_own_folder(self) -> bool:
        """Whether the store that the home is connected to is its own folder."""
        return identity(self.read_connection().location) == identity(str(self.folder))

    def folder_settings(self, folder: Path, scheme: str = "file") -> dict[str, Any]:
        """The table that opens a folder as it is, with this home's attachments, even if its path means the store."""
        return {"url": f"{scheme}://{folder}", "options": {"home": str(self.path)}}

    def read_connection(self) -> Connection:
        """Which store the home is connected to."""
        return _read(self.settings_file, Connection)

    def write_connection(self, location: str, store: Mapping[str, Any]) -> None:
        """Save the table that opens the store."""
        _write(self.settings_file, Connection(1, location, dict(store)))

    def read_record(self) -> Record:
        """The record, or an empty one if the home has never had one."""
        return _read(self.record_file, Record) if os.path.exists(self.record_file) else Record()

    def delivered_to(self, location: str) -> dict[str, int]:
        """Those of the folder's sessions that a store has had, each with its time of creation."""
        return self.read_record().delivered.get(identity(location), {})

    def record(self, folder: Path, delivered: Mapping[str, dict[str, int]]) -> None:
        """Remember where the harness's own folder is, and by location, which of its sessions these stores have had."""
        path = folder.relative_to(self.path) if folder.is_relative_to(self.path) else folder
        news = {identity(location): sessions for location, sessions in delivered.items()}
        _write(self.record_file, Record(1, str(path), self.read_record().delivered | news))

    @contextmanager
    def marked_running(self) -> Iterator[None]:
        """For the plugin's process. Several harnesses may share a home, so each has a lock file of its own."""
        with osfiles.os_errors("mark the harness as running"):
            osfiles.make_root(str(self._running))
            for left_over in self._running.iterdir():
                with suppress(SessionLockedError):
                    osfiles.remove_and_release(osfiles.Lock(str(left_over)))
            lock = osfiles.Lock(str(self._running / f"{os.getpid()}-{os.urandom(4).hex()}"))
        try:
            yield
        finally:
            osfiles.remove_and_release(lock)

    def is_running(self, folder: Path) -> bool:
        """Whether a harness is running our plugin here, or has a session of that folder open."""
        locks = [*self._running.glob("*"), *(folder.glob(f"*/*/{LOCK_FILE}") if folder.is_dir() else ())]
        return any(osfiles.is_locked(str(lock)) for lock in locks)


def cache_holder(session_id: str) -> str:
    """The name under which a session of the store holds attachments in a home, apart from its set-aside copy."""
    return f"\0cached {session_id}"


def identity(location: str) -> str:
    """The same for the usual ways of writing one store's location."""
    path = location.removeprefix("sqlite:///")
    if os.path.isabs(path):
        return os.path.realpath(path)
    scheme, _, rest = location.replace(":***@", "@").rstrip("/").partition("://")
    return f"{'postgresql' if scheme.startswith('postgres') else scheme}://{rest}"


def replace_file(path: Path, text: str, *, keep_mode: bool = False) -> None:
    """Write a file whole or not at all. A new one is for its owner alone."""
    osfiles.make_root(str(path.parent))
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(temporary, "xb", opener=osfiles.open_file) as file:
            file.write(text.encode())
            file.flush()
            osfiles.sync(file.fileno())
        if keep_mode and path.exists():
            temporary.chmod(path.stat().st_mode)
        osfiles.rename(str(temporary), str(path))
        osfiles.sync_folder(str(path.parent))
    finally:
        temporary.unlink(missing_ok=True)


def _read(path: Path, kind: type[_Saved]) -> _Saved:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except msgspec.ValidationError:
        raise ConfigError(f"{path} is not as this version of turnlog writes it") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from None


def _write(path: Path, saved: msgspec.Struct) -> None:
    replace_file(path, json.dumps(msgspec.structs.asdict(saved), indent=2) + "\n")
