"""Turns the way a user names a store into the settings that open it.

A store is named by a URL, a path, a table of settings, the `@name` of a store in a configuration file, or by nothing,
which means the default store. The path of a connected harness home means its store.
`docs/backends.md` describes each.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from turnlog.backends import osfiles
from turnlog.backends.registry import to_url, without_password
from turnlog.format.errors import ConfigError, NoStoreConfiguredError
from turnlog.home import Home

Location = str | os.PathLike[str] | Mapping[str, Any] | None

STORE_VARIABLE = "TURNLOG_STORE"
CONFIG_VARIABLE = "TURNLOG_CONFIG"

_T = TypeVar("_T")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/@]*(?=@)|(?<=password=)[^&]*|(?<=[?&]user=)[^&]*")


class _StoreTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a configuration may say of a store."""

    url: str
    options: dict[str, Any] = {}
    event_types: frozenset[str] = frozenset()


class Settings(_StoreTable, frozen=True):
    """All that it takes to open a store, in this process or another."""

    scope: dict[str, str] = {}  # The labels given to `Store.scoped`.
    home: str | None = None  # The connected home whose path named the store.

    def __repr__(self) -> str:
        return f"Settings({without_password(self.url)!r})"


class _ConfigFile(msgspec.Struct, forbid_unknown_fields=True):
    default: str | None = None
    stores: dict[str, Any] = {}


def resolve(location: Location) -> Settings:
    """The settings of the store that `location` names. Raises `ConfigError` if it names none."""
    return _resolve(location)[0]


def settings_of(location: Location) -> dict[str, Any]:
    """A table that `turnlog.open` takes for the same store from any working directory, to be saved as JSON.

    A `${NAME}` that stands for a password or an option is kept, so that its value need not be saved.
    """
    settings, as_written = _resolve(location)
    has_password = without_password(settings.url) != settings.url
    return {
        "url": as_written["url"] if has_password else settings.url,
        "options": dict(as_written.get("options", {})),
        "event_types": sorted(settings.event_types),
    }


def _resolve(location: Location) -> tuple[Settings, Mapping[str, Any]]:
    """The settings, and their table as it was before its variables were filled in."""
    settings, table = _as_named(location)
    passed: list[Path] = []  # A home may be connected to its own folder, or to that of another home.
    while (path := _local_path(settings)) and (home := Home.connected_at(path)) and home.path not in passed:
        if os.path.realpath(path) == os.path.realpath(home.set_aside):
            table = home.folder_settings(home.set_aside)
            return msgspec.structs.replace(settings, options=table["options"]), table
        passed.append(home.path)
        if not osfiles.is_trusted(str(home.settings_file)):
            finding = f"{home.settings_file} belongs to another user, so it may not choose your store"
            raise ConfigError(finding, hint="Name the store that this home is connected to")
        table = home.read_connection().store
        live = _from_table(table, str(home.settings_file), os.curdir)
        event_types = live.event_types | settings.event_types
        settings = msgspec.structs.replace(live, event_types=event_types, home=str(passed[0]))
    return settings, table


def _local_path(settings: Settings) -> str | None:
    """The path that the settings name, unless they say whose folder it is, and so mean the folder itself."""
    scheme, _, path = settings.url.partition("://")
    return path if scheme in ("file", "jsonl", "zstd") and not settings.options else None


def _as_named(location: Location) -> tuple[Settings, Mapping[str, Any]]:
    if location is None:
        location = os.environ.get(STORE_VARIABLE) or None
    if location is None or (isinstance(location, str) and location.startswith("@")):
        return _named(location and location[1:])
    if isinstance(location, Mapping):
        return _from_table(location, "the store's settings", os.curdir), location
    if isinstance(location, str | os.PathLike):
        url = to_url(os.fsdecode(location))
        return Settings(url), {"url": url}
    raise ConfigError(f"a store is named by a URL, a path or a mapping, not by a {type(location).__name__}")


def _named(name: str | None) -> tuple[Settings, Mapping[str, Any]]:
    """A store from the configuration file. `None` means its default store."""
    path, table = _find_config()
    config = _converted(table, _ConfigFile, path)
    # Every store is checked, so that a typo shows at once and not when its store is first needed.
    tables = {key: {"url": value} if isinstance(value, str) else value for key, value in config.stores.items()}
    for key, value in tables.items():
        _converted(value, _StoreTable, f"{path}, store {key!r}")
    if name is None:
        name = config.default or (next(iter(tables)) if len(tables) == 1 else None)
    if name is None:
        raise ConfigError(f"{path} names no default store", hint=f'Add default = "NAME", or set {STORE_VARIABLE}')
    if name not in tables:
        known = ", ".join(map(repr, tables)) or "none"
        raise ConfigError(f"{path} has no store {without_password(name)!r}. It has: {known}")
    return _from_table(tables[name], f"{path}, store {name!r}", os.path.dirname(path)), tables[name]


def _find_config() -> tuple[str, Any]:
    """The path of the configuration file, and the settings in it.

    It is the file that `TURNLOG_CONFIG` names, or else the nearest one from the working directory up.
    """
    if named := os.environ.get(CONFIG_VARIABLE):
        path = os.path.abspath(os.path.expanduser(named))
        return path, _read_config(path) or {}
    for folder in (Path.cwd(), *Path.cwd().parents):
        for name in ("turnlog.toml", "pyproject.toml"):
            path = str(folder / name)
            if not os.path.isfile(path) or (table := _read_config(path)) is None:
                continue
            # Anyone can put a file in a shared folder such as /tmp, and would then decide what we write and delete.
            if not osfiles.is_trusted(path):
                raise ConfigError(
                    f"{path} belongs to another user, so it may not choose your store",
                    hint=f"Give a path or a URL, or set {CONFIG_VARIABLE} to that file if you trust it",
                )
            return path, table
    raise NoStoreConfiguredError(
        f"no store is configured: there is no turnlog.toml, or pyproject.toml with [tool.turnlog], in {Path.cwd()} "
        "or above",
        hint=f"Give a path or a URL, or set {STORE_VARIABLE}",
    )


def _read_config(path: str) -> Any:
    """turnlog's settings in a TOML file, or `None` for a `pyproject.toml` without `[tool.turnlog]`."""
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            table = tomllib.loads(file.read())
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read as TOML in UTF-8: {error}") from None
    if os.path.basename(path) != "pyproject.toml":
        return table
    tools = table.get("tool")
    return tools.get("turnlog") if isinstance(tools, dict) else None


def _from_table(table: Mapping[str, Any], origin: str, base: str) -> Settings:
    """Check a table of settings and fill in its variables. `origin` is for messages. Paths start at `base`."""
    settings = _converted(dict(table), _StoreTable, origin)
    # A password may hold @, /, & or %, which in those parts of a URL must be escaped.
    url = _URL_CREDENTIALS.sub(lambda part: _expanded(part[0], origin, escape=True), settings.url)
    return Settings(to_url(_expanded(url, origin), base), _expanded(settings.options, origin), settings.event_types)


def _converted(table: Any, kind: type[_T], origin: str) -> _T:
    try:
        return msgspec.convert(table, kind)
    except ValueError as error:
        raise ConfigError(f"{origin}: {str(error).replace('`$.', '`')}") from None


def _expanded(value: Any, origin: str, *, escape: bool = False) -> Any:
    """Replace each `${NAME}` in a text, or in a table's values, by that environment variable."""

    def variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise ConfigError(f"{origin} needs the environment variable {match[1]}, which is not set")
        return quote(os.fsencode(os.environ[match[1]]), safe="") if escape else os.environ[match[1]]

    if isinstance(value, dict):
        return {key: _expanded(each, origin) for key, each in value.items()}
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value
