"""What a harness's home keeps about sessions outside its sessions folder."""

import os
import re

from turnlog.backends import osfiles
from turnlog.backends.folder import layout

# The harness keeps no projection for any other id.
_CACHED_ID = re.compile(r"[A-Za-z0-9_-]{1,250}")


def attachments_folder(root: str) -> str:
    """Where the attachments of a sessions folder are: beside it if it is a home's, and otherwise inside it."""
    home, name = os.path.split(root)
    if name == layout.SESSIONS_IN_HOME:
        return os.path.join(home, layout.ATTACHMENTS_BESIDE)
    return os.path.join(root, layout.ATTACHMENTS_INSIDE)


def remove_projection_cache(root: str, session_id: str) -> None:
    """Remove the state that the harness has derived from a session's log, before that log is replaced or deleted.

    The harness matches that state by seq alone, so it would trust it for a log whose events have been renumbered.
    """
    home, name = os.path.split(root)
    if name == layout.SESSIONS_IN_HOME and _CACHED_ID.fullmatch(session_id):
        path = os.path.join(home, "storages", "session_projcache", "sessions", f"{session_id}.json")
        if os.path.lexists(path):
            osfiles.remove(path)
            osfiles.sync_folder(os.path.dirname(path))
