"""Finding out whether a home is connected, and whether its harness could start."""

import os
import subprocess
from pathlib import Path

import msgspec

import turnlog
from turnlog.adapters.deepseek import patch
from turnlog.adapters.deepseek.connecting import open_store
from turnlog.adapters.deepseek.folder import own_folder
from turnlog.home import Home, identity

_PATIENCE = 30  # Seconds for the plugin's Python to start.


class Part(msgspec.Struct, frozen=True):
    """One thing that a home has or needs."""

    location: str  # It has no password.
    problem: str | None = None
    sessions: int | None = None  # How many it has, if it is a store that answers.


class Status(msgspec.Struct, frozen=True):
    """What `status` found."""

    home: str
    is_connected: bool
    is_running: bool  # A harness that is not connected shows only while it has a session open.
    store: Part  # Where the harness keeps its sessions: the store, or else its own folder.
    plugin: Part | None = None
    python: Part | None = None
    set_aside: Part | None = None
    deleted: Part | None = None  # What `disconnect` kept of the sessions that were deleted from the store elsewhere.

    @property
    def ok(self) -> bool:
        """Whether the harness has all that it needs to store its sessions."""
        return not any(part and part.problem for part in (self.store, self.plugin, self.python))


def status(home: str | os.PathLike[str] | None = None) -> Status:
    """Where the home keeps its sessions, and whether all that this takes is in order. It changes nothing."""
    files = Home(home)
    text, deleted = patch.read(files.patch_file), _folder(files, files.deleted_folder)
    if not patch.has_our_rows(text):
        folder = own_folder(files, or_last_known=True).path
        store = _folder(files, folder) or Part(str(folder), sessions=0)
        set_aside = _folder(files, files.set_aside)
        return Status(str(files.path), False, files.is_running(folder), store, None, None, set_aside, deleted)

    store = _store(files)
    start, plugin, python = patch.paths_in(text)
    is_own = identity(store.location) == identity(str(files.folder))
    return Status(
        str(files.path),
        True,
        files.is_running(files.folder),
        store,
        Part(plugin, None if os.path.isfile(plugin) and (files.path / start).is_file() else "it is missing"),
        Part(python, _problem_of(python)),
        None if is_own else _folder(files, files.backup),
        deleted,
    )


def _store(files: Home) -> Part:
    location = str(files.settings_file)
    try:
        location = files.read_connection().location
        with open_store(files) as store:
            return Part(location, sessions=len(store.list()))
    except turnlog.TurnlogError as error:
        return Part(location, error.reason)


def _folder(files: Home, path: Path) -> Part | None:
    """None if there is no session in it."""
    try:
        with turnlog.open(files.folder_settings(path)) as folder:
            count = len(folder.list()) if folder.exists() else 0
    except turnlog.TurnlogError as error:
        return Part(str(path), error.reason)
    return Part(str(path), sessions=count) if count else None


def _problem_of(python: str) -> str | None:
    if not os.path.isfile(python):
        return "it is missing"
    try:
        done = subprocess.run([python, "-P", "-c", "import turnlog"], capture_output=True, timeout=_PATIENCE)
    except (OSError, subprocess.TimeoutExpired):
        return "it does not start"
    return "it cannot import turnlog" if done.returncode else None
