"""Where the home's patch files have the harness keep its sessions without our plugin, and in which encoding."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import turnlog
from turnlog.adapters.deepseek import patch
from turnlog.home import Home

_SCHEMES = {"none": "jsonl", "zstd": "zstd"}  # By the harness's `compression`.
_IN_HOME = re.compile(r"""dshHomePath\(((?:\s*(?:'[^'\\]*'|"[^"\\]*")\s*,?)*)\)""")


class OwnFolder(NamedTuple):
    """The harness's own sessions folder."""

    path: Path
    scheme: str | None  # `jsonl` or `zstd`, if a patch file sets the compression.
    default_scheme: str  # What the profiles that have run in the home expect otherwise.
    notes: tuple[str, ...]  # Why the harness may have sessions elsewhere.


def own_folder(home: Home, *, or_last_known: bool) -> OwnFolder:
    """Read the settings of the harness's own provider.

    If only the harness could tell them, that is a `ConfigError`, unless the folder that was last known will do.
    """
    try:
        return _configured(home)
    except turnlog.ConfigError as error:
        if not or_last_known:
            raise
        return OwnFolder(home.folder, None, "zstd", (f"{home.folder} is taken for the sessions folder: {error}",))


def _configured(home: Home) -> OwnFolder:
    minimal, usual = patch.STOCK_PROVIDERS
    profiles = sorted(manifest.parent for manifest in home.path.glob("profiles/*/cordis.yml"))
    is_minimal = [profile.name for profile in profiles] == ["sdk-minimal"]
    found: dict[Path, str | None] = {}
    for row_id in (minimal, usual) if is_minimal else (usual, minimal):
        # The home's file is applied after a profile's, and replaces the whole of its `config`.
        configs = _configs(home.patch_file, row_id) or [
            each for profile in profiles for each in _configs(profile / home.patch_file.name, row_id)
        ]
        for file, config in configs:
            found.setdefault(_root(home, file, config.get("root")), _SCHEMES.get(str(config.get("compression"))))
    path, *others = found or [home.usual_folder]
    real = path.resolve() if path.is_symlink() else path  # Moving only the link would leave the folder in use.
    notes = tuple(f"another profile has its sessions in {other}, which `turnlog copy` can reach" for other in others)
    # The profile `sdk-minimal` refuses a compressed folder, and the others a plain one.
    return OwnFolder(real, found.get(path), "jsonl" if is_minimal else "zstd", notes)


def _configs(file: Path, row_id: str) -> list[tuple[Path, dict[str, Any]]]:
    """The file with the last `config` that it gives the row, or nothing."""
    if not patch.has_row(text := patch.without_our_rows(patch.read(file)), row_id):
        return []
    import yaml

    try:
        rows = yaml.load(text, yaml.BaseLoader)  # It gives each value as text, whatever its tag.
    except yaml.YAMLError:  # Its message would quote the file, which may have a key.
        raise turnlog.ConfigError("it is not valid YAML", location=str(file)) from None
    configs = [row.get("config") for row in rows if isinstance(row, dict) and row.get("id") == row_id]
    return [(file, config) for config in configs if isinstance(config, dict)][-1:]


def _root(home: Home, file: Path, value: object) -> Path:
    if value is None:
        return home.usual_folder
    if call := _IN_HOME.fullmatch(text := str(value).strip()):
        text = os.path.join(home.path, *(part[1:-1] for part in re.findall(r"""'[^']*'|"[^"]*\"""", call[1])))
    if not os.path.isabs(text):
        raise turnlog.ConfigError(
            f"turnlog cannot tell which folder the sessions' root {text!r} is",
            hint="Write it as an absolute path, or as !!js dshHomePath('NAME')",
            location=str(file),
        )
    return Path(os.path.normpath(text))
