"""The files of a harness home that connecting reads and writes."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import turnlog

_SETTINGS_VERSION = 1


class Home:
    """A harness home: the given folder, or else `$DSH_HOME`, or else `~/.dsh`."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path or os.environ.get("DSH_HOME") or "~/.dsh")))
        self.sessions = self.path / "sessions"
        self.patch_file = self.path / "cordis.patch.yml"  # The harness applies it to every profile.
        self.settings_file = self.path / "turnlog.json"  # Ours. Only its owner can read it.

    def open_sessions(self) -> turnlog.Store:
        """The home's own sessions folder."""
        if not any(self.sessions.glob("*/*/session*")) and self._has_only_run("sdk-minimal"):
            # That profile refuses a compressed folder, and the others a plain one.
            return turnlog.open(f"jsonl://{self.sessions}")
        return turnlog.open(self.sessions)

    def open_store(self) -> turnlog.Store:
        """The store that the home is connected to. It must exist: an empty one in its place would hide the sessions."""
        store = turnlog.open(self.store_settings())
        try:
            if not store.exists():
                raise turnlog.ConfigError("the store has gone", location=store.location)
        except BaseException:
            store.close()
            raise
        return store

    def store_settings(self) -> dict[str, Any]:
        """The table that opens the store that the home is connected to."""
        return dict(self._read_settings()["store"])

    def connected_location(self) -> str:
        """Where the store that the home is connected to is, without any password."""
        return str(self._read_settings()["location"])

    def write_settings(self, settings: dict[str, Any], location: str) -> None:
        """Save the table that opens the store."""
        saved = {"version": _SETTINGS_VERSION, "location": location, "store": settings}
        _replace(self.settings_file, json.dumps(saved, indent=2) + "\n")

    def read_patch(self) -> str:
        """The text of the patch file, with its own line endings. It is empty if there is no file."""
        try:
            return self.patch_file.read_bytes().decode()
        except FileNotFoundError:
            return ""
        except UnicodeDecodeError:
            raise turnlog.ConfigError(f"{self.patch_file} is not UTF-8", hint="Save it as UTF-8") from None

    def write_patch(self, text: str) -> None:
        """Replace the patch file, or remove it if the text is empty. A link to it stays a link."""
        if text or self.patch_file.is_symlink():
            _replace(self.patch_file.resolve(), text, keep_mode=True)
        else:
            self.patch_file.unlink()

    def _read_settings(self) -> dict[str, Any]:
        try:
            saved = json.loads(self.settings_file.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise turnlog.ConfigError(f"{self.settings_file} cannot be read: {error}") from None
        match saved:
            case {"version": version, "location": str(), "store": dict()} if version == _SETTINGS_VERSION:
                return dict(saved)
        raise turnlog.ConfigError(f"{self.settings_file} is not as this version of turnlog writes it")

    def _has_only_run(self, profile: str) -> bool:
        return [manifest.parent.name for manifest in self.path.glob("profiles/*/cordis.yml")] == [profile]


def _replace(path: Path, text: str, *, keep_mode: bool = False) -> None:
    """Write a file whole or not at all. A new one is for its owner alone."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(descriptor)
        if keep_mode and path.exists():
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
