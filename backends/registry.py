"""Chooses the backend for a path or a URL. Each backend is imported only when it is first needed."""

import os
import pkgutil
import re
from collections.abc import Callable, Mapping
from typing import Any

from turnlog.backends.blobs import BlobStore
from turnlog.backends.contract import Backend
from turnlog.format.errors import ConfigError

# Takes the whole URL and the store's options, and refuses an option it does not know with a `ConfigError`.
BackendFactory = Callable[[str, Mapping[str, Any]], Backend | BlobStore]

ENTRY_POINT_GROUP = "turnlog.backends"
SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")

_LOCAL = "turnlog.backends.local:open_local"
_FSSPEC = "turnlog.backends.remote:open_fsspec"
_OBJECTS = "turnlog.backends.objects.store:ObjectStore"
_BUILT_IN = {
    "file": _LOCAL,
    "jsonl": _LOCAL,
    "zstd": _LOCAL,
    "sqlite": "turnlog.backends.sqlite:open_sqlite",
    "postgresql": "turnlog.backends.sql.postgres:open_postgres",
    "postgres": "turnlog.backends.sql.postgres:open_postgres",
    "s3": _FSSPEC,
    "memory": "turnlog.backends.memory:open_memory",
}
# The scheme may name a driver (postgresql+psycopg://) or begin an fsspec chain (simplecache::s3://).
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9._-]+)(?:\+\w+|(?:::\w+)+)?://")
_SQLITE_FILE = re.compile(r"sqlite(?:\+pysqlite)?:///(?!:memory:$)", re.IGNORECASE)
# With a stray quote or space, a slash or the scheme missing, or as libpq's list of keys.
_MISTYPED_URL = re.compile(r"""[\s"']*[A-Za-z][\w+.-]+:/|(?:\w+//)?[^/\\]*(?::[^/\\]*@|\bpassword=)""")
# A user may be an e-mail address, and a password may hold anything. Two colons are a link of an fsspec chain.
_USER_PASSWORD = re.compile(r"://[^/:]*:(?!:(?:/|\w+://))(.*)@", re.DOTALL)
_SECRET_PARAMETER = re.compile(r"[?&][^=&]*(?:pass|pwd|secret|token|key|sig)[^=&]*=([^&]*)", re.IGNORECASE)


def open_backend(location: str, options: Mapping[str, Any] | None = None) -> Backend:
    """The backend for a path or a URL. Nothing is created until something is written."""
    driver = open_driver(location, options)
    if not isinstance(driver, BlobStore):
        return driver
    backend: Backend = pkgutil.resolve_name(_OBJECTS)(driver, without_password(location))
    return backend


def open_driver(location: str, options: Mapping[str, Any] | None = None) -> Backend | BlobStore:
    """What the factory for the location's scheme makes."""
    url = to_url(location)
    return _factory(_scheme(url) or "file")(url, options or {})


def to_url(location: str, base: str = os.curdir) -> str:
    """A location as a URL that means the same in any process: with a scheme, and with any local path absolute.

    A relative path starts at the folder `base`.
    """
    scheme = _scheme(location)
    if scheme is None and _MISTYPED_URL.match(location):  # It is not shown, since any part of it may be a password.
        raise ConfigError(
            "the store's location looks like a mistyped URL",
            hint="Write SCHEME://... with no quote or space before it, or begin a path with ./",
        )
    if sqlite := _SQLITE_FILE.match(location):
        path = location[sqlite.end() :]
    elif scheme in (None, "file", "jsonl", "zstd"):
        path = location.partition("://")[2] if scheme else location
    else:
        return location
    if scheme and os.path.splitdrive(path[1:])[0].endswith(":"):  # Only on Windows, as in file:///C:/logs.
        path = path.removeprefix("/")
    if not path or "\0" in path:
        raise ConfigError(f"{location!r} is not a store's location", hint="Give a path or a URL")
    path = os.path.abspath(os.path.join(base, os.path.expanduser(path)))
    if scheme == "sqlite" or (scheme in (None, "file") and path.lower().endswith(SQLITE_SUFFIXES)):
        return f"sqlite:///{path}"
    return f"{scheme or 'file'}://{path}"


def without_password(url: str) -> str:
    """The URL with `***` in place of each password, token or key, for messages."""
    # Either kind of secret may hold what looks like the other, so both are looked for in the original.
    spans = [match.span(1) for pattern in (_USER_PASSWORD, _SECRET_PARAMETER) for match in pattern.finditer(url)]
    shown, hidden_to = "", 0
    for start, end in sorted(spans):
        if start > hidden_to:
            shown += url[hidden_to:start] + "***"
        hidden_to = max(hidden_to, end)
    return shown + url[hidden_to:]


def _scheme(location: str) -> str | None:
    match = _SCHEME.match(location)
    return match[1].lower() if match else None


def _factory(scheme: str) -> BackendFactory:
    name = _BUILT_IN.get(scheme) or _find_elsewhere(scheme)
    try:
        factory: BackendFactory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"the backend for {scheme}:// cannot be loaded: {error}") from error
    return factory


def _find_elsewhere(scheme: str) -> str:
    """The factory's import path for a scheme that is not built in: another package's, or else fsspec's."""
    from importlib.metadata import entry_points

    plugins = {
        point.name.lower(): f"{point.module}:{point.attr or ''}" for point in entry_points(group=ENTRY_POINT_GROUP)
    }
    if scheme in plugins:
        return plugins[scheme]

    import fsspec

    if scheme in fsspec.available_protocols() or scheme in fsspec.registry:
        return _FSSPEC
    known = ", ".join(sorted({*_BUILT_IN, *plugins}))
    raise ConfigError(f"unknown scheme {scheme}://. Known are {known}, and the protocols of fsspec")
