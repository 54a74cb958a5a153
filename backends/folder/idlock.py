"""The lock on an id, a file in the sessions folder itself."""

import logging
import os

from turnlog.backends import osfiles
from turnlog.backends.folder.root import SessionsRoot
from turnlog.format.errors import SessionLockedError

logger = logging.getLogger(__name__)


def lock_id(root: SessionsRoot, session_id: str) -> osfiles.Lock:
    """Take the lock that is needed to give an id a folder. The harness's lock covers only one project."""
    return osfiles.Lock(_id_lock_path(root, session_id))


def remove_stale_id_lock(root: SessionsRoot, session_id: str) -> None:
    """Remove the lock file that a killed creation or move has left."""
    if os.path.lexists(path := _id_lock_path(root, session_id)):
        try:
            osfiles.remove_and_release(lock_id(root, session_id))
        except (SessionLockedError, OSError) as error:
            logger.debug("leaving %r: %s", path, error)


def _id_lock_path(root: SessionsRoot, session_id: str) -> str:
    return f"{root.path}{os.sep}.turnlog-{osfiles.digest(session_id)[:32]}.lock"
