"""Connecting a harness home to a store, and disconnecting it. Both copy the sessions first and switch last."""

import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

import turnlog
from turnlog.adapters.deepseek import patch
from turnlog.adapters.deepseek.folder import OwnFolder, own_folder
from turnlog.adapters.deepseek.visibility import Visibility
from turnlog.home import Home, identity, replace_file
from turnlog.jobs import switching

_START = Path(__file__).with_name("start.mjs")


class Switch(msgspec.Struct, frozen=True):
    """What `connect` or `disconnect` did."""

    ok: bool  # Whether the harness now keeps its sessions at `location`. If not, the home's settings are as before.
    location: str  # The store for `connect`, and the home's own folder for `disconnect`. It has no password.
    patch_file: Path
    changed: bool  # Whether the patch file was edited.
    report: turnlog.Report  # Of copying the sessions.
    notes: tuple[str, ...] = ()  # Worth a person's attention.
    set_aside: Path | None = None  # After `connect`, the backup of what the home's own folder held.


def connect(
    store: str | os.PathLike[str] | Mapping[str, Any],
    home: str | os.PathLike[str] | None = None,
    *,
    keep_both: bool = False,
    shared: bool = False,
    force: bool = False,
    progress: turnlog.Progress | None = None,
) -> Switch:
    """Copy the home's sessions into the store, set their folder aside, and make the harness use the store.

    If a session cannot be copied, the result is not `ok` and the home is left as it was, unless `force` is set.
    `keep_both` stores this side of a diverged session as a fork. A store of another PostgreSQL role needs `shared`.
    In a home that is connected already, it copies nothing, and points the harness at this installation of turnlog.
    """
    files, settings = Home(home), turnlog.settings_of(store)
    before = patch.read(files.patch_file)
    after, own = _patched(files, before), own_folder(files, or_last_known=force)
    with turnlog.open(settings) as target:
        _require_fit(files, own.path, target)
        notes = list(_notes_on_sharing(target, is_allowed=shared or files.is_connected))
        if after != before or not files.is_connected:  # The harness reloads its patch file, which ends its turns.
            _require_stopped(files, own.path)

        if files.is_connected:
            _require_existing(target)
            report = turnlog.Report([])
            switching.bring_over(files, own.path, target)
            _switch(files, settings, target, before, after)
            switching.set_aside(files)
        else:
            if files.set_aside.exists():  # Our rows were removed by hand.
                switching.give_back(files, own.path, own.scheme)
            upload = switching.Upload(files, own.path, target)
            report = upload.run(keep_both=keep_both, progress=progress)
            if not report.ok and not force:
                return Switch(False, target.location, files.patch_file, False, report)
            _require_stopped(files, own.path)
            _switch(files, settings, target, before, after)
            upload.finish()
            if upload.missing:
                notes.append(f"the store still has sessions that the folder has lost: {shlex.join(upload.missing)}")
        backup = None if files.uses_own_folder or not any(files.backup.glob("*/*")) else files.backup
        notes += _notes_on_backup(files, target) if backup else ()

    if target.settings.url == settings["url"] != target.location and "***" in target.location:
        notes.append(f"the password is kept in {files.settings_file}, which only you can read")
    return Switch(True, target.location, files.patch_file, after != before, report, (*notes, *own.notes), backup)


def disconnect(
    home: str | os.PathLike[str] | None = None,
    *,
    keep_both: bool = False,
    force: bool = False,
    progress: turnlog.Progress | None = None,
) -> Switch:
    """Give the home its own folder back, with the store's sessions, and take the plugin out. The store stays as it is.

    If a session cannot be copied, the result is not `ok` and the home stays connected. With `force` it is disconnected
    all the same. If the store cannot be reached, the folder then has what was set aside.
    """
    files = Home(home)
    before, own = patch.read(files.patch_file), own_folder(files, or_last_known=force)
    report, notes = turnlog.Report([]), list[str]()
    _require_marked(files, before)
    if not patch.has_our_rows(before) and not files.settings_file.exists():
        return Switch(True, str(own.path), files.patch_file, False, report)
    _require_stopped(files, own.path)
    try:
        switching.bring_over(files, own.path)
        with open_store(files) as store:
            report, notes = _download(files, store, own, keep_both, progress)
    except (turnlog.BackendError, turnlog.ConfigError) as error:
        if not force:
            error.hint = "Mend that, or use --force to disconnect without the store's sessions"
            raise
        notes.append(f"no sessions were copied back, so the folder has only what was set aside: {error}")
    if not report.ok and not force:
        return Switch(False, str(own.path), files.patch_file, False, report)

    _require_stopped(files, own.path)
    switching.give_back(files, own.path, own.scheme)
    if changed := patch.has_our_rows(before):
        patch.write(files.patch_file, patch.without_our_rows(before))
    for file in (files.settings_file, files.start_file, files.visibility_file):
        file.unlink(missing_ok=True)
    return Switch(True, str(own.path), files.patch_file, changed, report, (*notes, *own.notes))


def connected_store(home: str | os.PathLike[str] | None = None) -> dict[str, Any] | None:
    """The settings, for `turnlog.open`, of the store that the home is connected to. None if it is not connected."""
    files = Home(home)
    return files.read_connection().store if files.is_connected else None


def open_store(home: Home) -> turnlog.Store:
    """The store that the home is connected to. It must exist: an empty one in its place would hide the sessions."""
    store = turnlog.open(home.read_connection().store)
    try:
        _require_existing(store)
    except BaseException:
        store.close()
        raise
    return store


def _switch(files: Home, settings: Mapping[str, Any], target: turnlog.Store, before: str, after: str) -> None:
    replace_file(files.start_file, _START.read_text(encoding="utf-8"))
    files.write_connection(target.location, settings)
    if after != before:
        patch.write(files.patch_file, after)


def _download(
    files: Home, store: turnlog.Store, own: OwnFolder, keep_both: bool, progress: turnlog.Progress | None
) -> tuple[turnlog.Report, list[str]]:
    listing = store.list()
    hidden = {info.id for info in listing} - {info.id for info in Visibility(store, files).shown(listing)}
    scheme = own.scheme or own.default_scheme
    report, deleted = switching.download(files, store, scheme, exclude=hidden, keep_both=keep_both, progress=progress)
    note = f"sessions that were deleted from the store elsewhere are kept in {files.deleted_folder}"
    return report, [f"{note}: {shlex.join(deleted)}"] if deleted else []


def _notes_on_sharing(target: turnlog.Store, *, is_allowed: bool) -> Iterator[str]:
    if owner := switching.other_owner(target):
        warning = f"the store belongs to the role {owner!r}, and everyone who uses it can read and delete every session"
        if not is_allowed:
            hint = "To share it, use --shared. For a store of your own, give your role a schema of its own"
            raise turnlog.ConfigError(warning, hint=hint, location=target.location)
        yield warning


def _notes_on_backup(files: Home, target: turnlog.Store) -> Iterator[str]:
    with turnlog.open(files.folder_settings(files.backup)) as backup:
        lacking = {info.id for info in backup.list()} - {info.id for info in target.list()}
    if lacking and files.backup == files.set_aside:
        command = shlex.join(["turnlog", "copy", str(files.backup), str(files.path)])
        yield f"the store lacks {len(lacking)} of the sessions that are set aside. To upload one: {command} ID"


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


def _require_fit(files: Home, folder: Path, target: turnlog.Store) -> None:
    switching.require_reachable(target)
    if folder.resolve() in Path(identity(target.location)).parents:
        raise turnlog.ConfigError(
            "it is inside the sessions folder, which is to be set aside", location=target.location
        )
    # The sessions that were begun while connected are only in the other store.
    if files.is_connected and identity(other := files.read_connection().location) != identity(target.location):
        raise turnlog.ConfigError(f"{files.path} is connected to {other}", hint="Run `turnlog disconnect` first")


def _require_existing(store: turnlog.Store) -> None:
    if not store.exists():
        raise turnlog.ConfigError("the store has gone", location=store.location)


def _require_stopped(files: Home, folder: Path) -> None:
    if files.is_running(folder):
        raise turnlog.SessionLockedError(
            "a harness is running in this home", hint="Stop the harness first", location=str(files.path)
        )
