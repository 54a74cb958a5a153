"""Chooses the backend for a local path, by what is there: a sessions folder, a harness's home, a log or an export."""

import os
from collections.abc import Mapping
from typing import Any

from turnlog.backends.contract import Backend
from turnlog.backends.folder.backend import open_folder
from turnlog.backends.folder.layout import is_project
from turnlog.backends.sources.export import layout as export_layout
from turnlog.backends.sources.export.backend import ExportBackend
from turnlog.backends.sources.export.bundle import Bundle, SingleLog, UnpackedExport
from turnlog.format.errors import ConfigError

# A new path with one of these is meant as a file, so it must not become a folder.
_LOG_SUFFIXES = (".jsonl", ".ndjson", ".json", ".zst", ".zstd")
_ZIP_MAGIC, _SQLITE_MAGIC = b"PK", b"SQLite format 3\0"


def open_local(url: str, options: Mapping[str, Any]) -> Backend:
    """Open a `file://`, `jsonl://` or `zstd://` URL. The last two always mean a sessions folder."""
    scheme, _, path = url.partition("://")
    names = _names_unless_projects(path)
    if names is not None and _is_home(path, names):
        return open_folder(f"{scheme}://{os.path.join(path, 'sessions')}", options)
    if scheme == "file" and names is not None and (bundle := _bundle_at(path, names)):
        if options:
            raise ConfigError(f"{bundle.kind} takes no options, so not {', '.join(map(repr, options))}", location=path)
        return ExportBackend(bundle)
    return open_folder(url, options)


def _names_unless_projects(path: str) -> list[str] | None:
    """The names in a folder, or None if it has a project folder and so is a sessions folder. A file has no names."""
    names = []
    try:
        with os.scandir(path) as items:
            for item in items:
                if is_project(item.name):
                    return None
                names.append(item.name)
    except OSError:  # If it is a folder, its backend meets the same error, and reports it.
        return None if os.path.isdir(path) else []
    return names


def _is_home(path: str, names: list[str]) -> bool:
    """Whether it has a sessions folder in it, or is where the harness will make one."""
    if "sessions" in names and os.path.isdir(inner := os.path.join(path, "sessions")):
        inner_names = _names_unless_projects(inner)
        return inner_names is None or all(map(export_layout.is_litter, inner_names))
    home = os.environ.get("DSH_HOME")
    is_named_home = home and os.path.abspath(os.path.expanduser(home)) == path
    return bool(is_named_home) or os.path.basename(path) == ".dsh"


def _bundle_at(path: str, names: list[str]) -> Bundle | None:
    if os.path.isdir(path):
        # The folder of a session has just one log too. It is refused, with a hint to its sessions folder.
        if is_project(os.path.basename(os.path.dirname(path))):
            return None
        if export_layout.is_export(names):
            return UnpackedExport(path)
        # As a sessions folder it would lack the main session, and `repair` would move the subagents out of the export.
        if export_layout.has_export_with_subagents(names):
            raise ConfigError(
                "this looks like an unpacked export, but there are other files in it too",
                hint="Give its zip, or a folder that has only its main log, `subagents`, `media` and `files`",
                location=path,
            )
        return None
    if os.path.isfile(path):
        is_zip = _first_bytes(path).startswith(_ZIP_MAGIC)
    elif path.lower().endswith((".zip", *_LOG_SUFFIXES)):
        is_zip = path.lower().endswith(".zip")
    else:
        return None
    if is_zip:
        from turnlog.backends.sources.export.archive import ExportZip  # Importing zipfile takes a while.

        return ExportZip(path)
    return SingleLog(path)


def _first_bytes(path: str) -> bytes:
    """Enough of a file to tell its kind. Refuses an SQLite database, which is recognised only by its name."""
    # A database in use is not opened, since closing it again would drop this process's locks on it.
    if not os.path.exists(f"{os.path.realpath(path)}-wal"):
        try:
            with open(path, "rb") as file:
                start = file.read(len(_SQLITE_MAGIC))
        except OSError:  # Its backend meets the same error, and reports it.
            return b""
        if start != _SQLITE_MAGIC:
            return start
    raise ConfigError("this file is an SQLite database", hint=f"Open it as sqlite:///{path}", location=path)
