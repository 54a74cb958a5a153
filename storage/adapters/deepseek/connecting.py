"""Connecting a harness home to a store, and disconnecting it. Both copy the sessions first and switch last."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

import turnlog
from turnlog.adapters.deepseek import patch
from turnlog.adapters.deepseek.home import Home


class Switch(msgspec.Struct, frozen=True):
    """What `connect` or `disconnect` did."""

    ok: bool  # Whether the harness now keeps its sessions at `location`. If not, the home's settings are as before.
    location: str  # The store for `connect`, and the home's own folder for `disconnect`. It has no password.
    patch_file: Path
    changed: bool  # Whether the patch file was edited.
    report: turnlog.Report  # Of copying the sessions.
    notes: tuple[str, ...] = ()  # Worth a person's attention.


def connect(
    store: str | os.PathLike[str] | Mapping[str, Any],
    home: str | os.PathLike[str] | None = None,
    *,
    force: bool = False,
    progress: turnlog.Progress | None = None,
) -> Switch:
    """Copy the home's sessions into the store, and make the harness keep them there from its next start.

    If a session cannot be copied, the result is not `ok` and the home is left as it was, unless `force` is set.
    """
    files, settings = Home(home), turnlog.settings_of(store)
    before = files.read_patch()
    after = _patched(files, before)
    with turnlog.open(settings) as target, files.open_sessions() as sessions:
        _require_fit(files, target, is_connected=patch.has_our_rows(before))
        _require_stopped(sessions)
        target._create_store()
        report = _copy(sessions, target, progress)
    if not report.ok and not force:
        return Switch(False, target.location, files.patch_file, False, report)

    files.write_settings(settings, target.location)
    if after != before:
        files.write_patch(after)
    notes = []
    if target.settings.url == settings["url"] != target.location and "***" in target.location:
        notes.append(f"the password is kept in {files.settings_file}, which only you can read")
    if any(patch.has_row(before, stock) for stock in patch.STOCK_PROVIDERS):
        notes.append("your patch file configures the harness's own provider. If it names another folder, copy that too")
    return Switch(True, target.location, files.patch_file, after != before, report, tuple(notes))


def disconnect(
    home: str | os.PathLike[str] | None = None, *, force: bool = False, progress: turnlog.Progress | None = None
) -> Switch:
    """Copy what the home lacks back from the store, and take the plugin out. The store is left as it is.

    If a session cannot be copied, the result is not `ok` and the home stays connected. With `force` it is disconnected
    all the same, even if the store cannot be reached.
    """
    files = Home(home)
    before, location = files.read_patch(), str(files.sessions)
    report, notes = turnlog.Report([]), []
    _require_marked(files, before)
    if not patch.has_our_rows(before):
        return Switch(True, location, files.patch_file, False, report)
    try:
        with files.open_store() as store, files.open_sessions() as sessions:
            report = _copy(store, sessions, progress)
    except (turnlog.BackendError, turnlog.ConfigError) as error:
        if not force:
            error.hint = "Mend that, or use --force to disconnect without the store's sessions"
            raise
        notes.append(f"no sessions were copied back: {error}")
    if not report.ok and not force:
        return Switch(False, location, files.patch_file, False, report)
    files.write_patch(patch.without_our_rows(before))
    files.settings_file.unlink(missing_ok=True)
    return Switch(True, location, files.patch_file, True, report, tuple(notes))


def connected_store(home: str | os.PathLike[str] | None = None) -> dict[str, Any] | None:
    """The settings, for `turnlog.open`, of the store that the home is connected to. None if it is not connected."""
    files = Home(home)
    return files.store_settings() if files.settings_file.exists() and patch.has_our_rows(files.read_patch()) else None


def _patched(files: Home, text: str) -> str:
    _require_marked(files, text)
    try:
        return patch.with_our_rows(text, sys.executable)
    except turnlog.ConfigError as error:
        error.location = str(files.patch_file)
        raise


def _require_marked(files: Home, text: str) -> None:
    if patch.has_row(text, "turnlog"):
        raise turnlog.ConfigError(
            "it has a row for turnlog outside the comments that mark turnlog's rows",
            hint="Remove turnlog's rows by hand, and connect again",
            location=str(files.patch_file),
        )


def _require_fit(files: Home, target: turnlog.Store, *, is_connected: bool) -> None:
    if target._backend.access.is_process_local:
        raise turnlog.ConfigError("the harness cannot reach a store in this process's memory", location=target.location)
    # The sessions that were begun while connected are only in the other store.
    if is_connected and files.settings_file.exists() and (other := files.connected_location()) != target.location:
        raise turnlog.ConfigError(f"{files.path} is connected to {other}", hint="Run `turnlog disconnect` first")


def _require_stopped(sessions: turnlog.Store) -> None:
    """A running harness would go on writing to the folder after it has been copied."""
    for info in sessions.list() if sessions.exists() else ():
        if (folder := sessions._backend.folder) and folder.is_claimed(info.id):
            raise turnlog.SessionLockedError(
                "a harness has it open", hint="Stop the harness first", session_id=info.id, location=info.location
            )


def _copy(source: turnlog.Store, target: turnlog.Store, progress: turnlog.Progress | None) -> turnlog.Report:
    """There is nothing to copy from a new home, nor for a home that is connected to its own folder."""
    if not source.exists() or os.path.realpath(source.location) == os.path.realpath(target.location):
        return turnlog.Report([])
    return turnlog.copy(source, target, progress=progress)
