"""A sessions folder exactly as the harness keeps it, plain or compressed."""

from collections.abc import Mapping
from typing import Any

from turnlog.backends.contract import Backend
from turnlog.backends.folder.backend import FolderBackend
from turnlog.format.errors import ConfigError

_COMPRESSED = {"jsonl": False, "zstd": True, "file": None}


def open_folder(url: str, options: Mapping[str, Any]) -> Backend:
    scheme, _, path = url.partition("://")
    if options:
        raise ConfigError(f"a sessions folder takes no options, so not {', '.join(map(repr, options))}", location=path)
    return FolderBackend(path, _COMPRESSED[scheme])
