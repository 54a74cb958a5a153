"""Getting a claim: finding a session's folder or making one, locking it, and tidying up after a dead writer."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from turnlog.backends import osfiles
from turnlog.backends.folder import layout
from turnlog.backends.folder.claim import FolderClaim, id_taken
from turnlog.backends.folder.idlock import lock_id, remove_stale_id_lock
from turnlog.backends.folder.layout import Place
from turnlog.backends.folder.root import SessionsRoot
from turnlog.backends.folder.search import holders, not_found, search_for
from turnlog.backends.folder.session_dir import SessionDir
from turnlog.backends.folder.snapshot import SEARCHES
from turnlog.format.errors import InvalidEventError, SessionLockedError
from turnlog.format.header import Header

logger = logging.getLogger(__name__)


def claim_existing(root: SessionsRoot, session_id: str) -> FolderClaim:
    """Lock the folder of an existing session, and settle any commit that a crash has interrupted."""
    for _ in range(SEARCHES):
        search = search_for(root, session_id)
        with suppress(FileNotFoundError):  # It has just moved.
            if claim := _try_claim(root, session_id, holders(root, search)):
                return claim
    _remove_temporaries(root, session_id, search.places)
    raise not_found(root, search)


def claim_new(root: SessionsRoot, session_id: str, header: Header) -> FolderClaim:
    """Reserve a free id, and make and lock the folder in which a log with this header belongs."""
    _require_valid_id(session_id)
    root.encoding_of_new_sessions()  # Refuses a folder that takes no new session, before anything is made.
    osfiles.make_root(root.path)
    _require_free(root, session_id)
    with ExitStack() as on_error:
        id_lock = lock_id(root, session_id)
        on_error.callback(osfiles.remove_and_release, id_lock)
        # Only now can no rival be creating or moving it.
        _remove_leftovers(root, _require_free(root, session_id))
        folder = _make_and_lock(root, (layout.project_key(header.cwd), layout.escape_id(session_id)))
        on_error.callback(folder.release)
        snapshot = folder.recover()
        if snapshot.holds_session:
            raise id_taken()
        folder.hold_id(session_id, id_lock)
        on_error.pop_all()
    return FolderClaim(root, session_id, [folder], snapshot)


def purge(root: SessionsRoot, texts: Sequence[str]) -> None:
    """Remove what killed writers have left, and the empty project folders whose names have one of the texts."""
    names = [layout.project_key(text).strip("-") for text in texts]
    for project in root.projects():
        with suppress(OSError):  # The listing reports a project that cannot be read, and one that is in use stays.
            for place in ((project, folder) for folder in root.folders_in(project)):
                _remove_temporaries(root, layout.unescape_id(place[1]), [place])
            if any(name in project for name in names):
                os.rmdir(os.path.join(root.path, project))


def _try_claim(root: SessionsRoot, session_id: str, places: list[Place]) -> FolderClaim | None:
    """Lock these folders. Gives None unless they all still hold the session."""
    if not places:
        return None
    with ExitStack() as on_error:
        folders = []
        for place in places:
            folders.append(SessionDir(root, place))
            on_error.callback(folders[-1].release)
        for folder in folders:
            snapshot = folder.recover()
            # It may have been deleted before we had the lock, or have been on its way to the folder of another id.
            if not snapshot.holds_session or folder.place[1] not in layout.folder_names(session_id):
                return None
            folder.release_ids()
        remove_stale_id_lock(root, session_id)
        on_error.pop_all()
    return FolderClaim(root, session_id, folders, snapshot)


def _require_valid_id(session_id: str) -> None:
    if not session_id:
        raise InvalidEventError("a session's id cannot be empty")
    if (length := len(layout.escape_id(session_id))) > layout.MAX_NAME_BYTES:
        raise InvalidEventError(
            f"its id is too long for a sessions folder: escaped, it has {length} characters, and a folder's name may "
            f"have {layout.MAX_NAME_BYTES}",
            hint="Use a shorter id, or keep the session in a database",
        )


def _require_free(root: SessionsRoot, session_id: str) -> list[Place]:
    """Raise unless no project has a session of this id. Returns the folders that are named for it all the same."""
    search = search_for(root, session_id)
    if holders(root, search):
        raise id_taken()
    if search.case_twin:
        raise InvalidEventError(
            f"its id differs only in case from that of the session {search.case_twin!r}, and this file system ignores "
            "case",
            hint="Choose another id, or keep the session in a database",
        )
    search.require_complete()
    return search.places


def _make_and_lock(root: SessionsRoot, place: Place) -> SessionDir:
    def attempt() -> SessionDir:
        osfiles.make_folder(os.path.join(root.path, place[0]))
        osfiles.make_folder(root.path_of(place))
        return SessionDir(root, place)

    try:
        return attempt()
    except FileNotFoundError:  # The last step of a delete or a move has removed one of the two folders again.
        return attempt()


def _remove_temporaries(root: SessionsRoot, session_id: str, places: list[Place]) -> None:
    """Remove the temporary files of a killed writer, so that deleting or redacting again finishes the job."""
    try:
        names = [name for place in places for name in os.listdir(root.path_of(place))]
        if layout.LABELS_LOCK_FILE in names or any(map(layout.is_temporary, names)):
            id_lock = lock_id(root, session_id)
            try:
                _remove_leftovers(root, places)
            finally:
                osfiles.remove_and_release(id_lock)
    except (SessionLockedError, OSError) as error:
        logger.info("cannot remove what is left of the session %r: %s", session_id, error)


def _remove_leftovers(root: SessionsRoot, places: list[Place]) -> None:
    """Remove the folders that a killed creation or deletion has left. The caller holds the lock on their id."""
    for place in places:
        with suppress(FileNotFoundError):
            folder = SessionDir(root, place)
            try:
                folder.recover()
            finally:
                folder.release(remove_if_empty=True)
