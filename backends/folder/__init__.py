"""The backend for a sessions folder as the harness keeps it, plain or compressed. See docs/folder-layout.md.

`backend` is the entry point. Reading goes through `lookup` (find a session), `root` (where an id is), `snapshot` (what
its folder holds) and `entries` (what to report). Writing goes through `acquire` (take the lock), `claim` (the
operations), `planner` (plan the renames) and `session_dir` (make them). `layout` has all the names, and each `*file`
module has one kind of file.
"""

from collections.abc import Mapping
from typing import Any

from turnlog.backends.contract import Backend
from turnlog.backends.folder.backend import FolderBackend
from turnlog.backends.folder.root import SessionsRoot
from turnlog.backends.folder.subagents import SubagentIndex
from turnlog.format.errors import ConfigError

_COMPRESSED = {"jsonl": False, "zstd": True, "file": None}


def open_folder(url: str, options: Mapping[str, Any]) -> Backend:
    """Open a `file://`, `jsonl://` or `zstd://` URL. The option `home` names the harness's home that it belongs to."""
    scheme, _, path = url.partition("://")
    if unknown := [name for name, value in options.items() if name != "home" or not isinstance(value, str)]:
        names = ", ".join(map(repr, unknown))
        raise ConfigError(f"a sessions folder takes no options but a path as 'home', so not {names}", location=path)
    root = SessionsRoot(path, _COMPRESSED[scheme], options.get("home"))
    return FolderBackend(root, SubagentIndex(root))
