"""What a harness's home keeps about sessions outside its sessions folder."""

import os
import re

from turnlog.backends import osfiles
from turnlog.backends.folder import layout

# The harness keeps no projection for any other id.
_CACHED_ID = re.compile(r"[A-Za-z0-9_-]{1,250}")
_PROJECTIONS = os.path.join("storages", "session_projcache", "sessions")
_RESIZED_IMAGES = os.path.join("cache", "attachments", "request-images")


def home_of(root: str) -> str | None:
    """The home that a sessions folder is in, going by its name."""
    home, name = os.path.split(root)
    return home if name == layout.SESSIONS_IN_HOME else None


def attachments_folder(root: str, home: str | None) -> str:
    """Where the attachments of a sessions folder are: in its home if it has one, and otherwise inside it."""
    return os.path.join(home, layout.ATTACHMENTS_BESIDE) if home else os.path.join(root, layout.ATTACHMENTS_INSIDE)


def cached_projections(home: str) -> set[str]:
    """The ids of the sessions from whose logs the harness has derived state."""
    folder = os.path.join(home, _PROJECTIONS)
    return {name.removesuffix(".json") for name in os.listdir(folder)} if os.path.isdir(folder) else set()


def remove_projection_cache(home: str | None, session_id: str) -> None:
    """Remove the state that the harness has derived from a session's log, before that log is replaced or deleted.

    The harness matches that state by seq alone, so it would trust it for a log whose events have been renumbered.
    """
    if home and _CACHED_ID.fullmatch(session_id):
        _remove(os.path.join(home, _PROJECTIONS, f"{session_id}.json"))


def remove_resized_images(home: str | None) -> None:
    """Remove the copies that the harness has made for models, and makes again. Nothing says which image each is of."""
    if home:
        _remove(os.path.join(home, _RESIZED_IMAGES))


def _remove(path: str) -> None:
    if os.path.lexists(path):
        osfiles.remove(path)
        osfiles.sync_folder(os.path.dirname(path))
