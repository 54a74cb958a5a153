"""Getting a claim: finding a session's folder or making one, locking it, and tidying up after a dead writer."""

import os
from contextlib import ExitStack, suppress

from turnlog.backends import osfiles
from turnlog.backends.folder import layout
from turnlog.backends.folder.claim import TAKEN, FolderClaim
from turnlog.backends.folder.locked import LockedFolder
from turnlog.backends.folder.tree import SEARCHES, Place, Tree
from turnlog.format.errors import InvalidEventError, SessionExistsError, SessionLockedError
from turnlog.format.header import Header


def claim_existing(tree: Tree, session_id: str) -> FolderClaim:
    names = layout.folder_names(session_id)
    for _ in range(SEARCHES):
        with ExitStack() as locks, suppress(FileNotFoundError):
            folders = []
            for place in tree.holders(session_id):
                folders.append(folder := LockedFolder(tree, place))
                locks.callback(folder.release)
            # It may have been deleted before we had the lock, or have been on its way to the folder of another id.
            if folders and all(folder.recover().live and folder.place[1] in names for folder in folders):
                for folder in folders:
                    folder.release_ids()
                tree.sweep_id_lock(session_id)
                locks.pop_all()
                return FolderClaim(tree, session_id, folders)
    # So that deleting again finishes a deletion that was killed.
    with suppress(SessionLockedError, OSError), ExitStack() as locks:
        if any(layout.is_temporary(name) for at in tree.folders_for(session_id) for name in os.listdir(tree.path(at))):
            locks.callback(osfiles.remove_and_release, tree.lock_id(session_id))
            _sweep_leftovers(tree, session_id)
    raise tree.not_found()


def claim_new(tree: Tree, session_id: str, header: Header) -> FolderClaim:
    if not session_id:
        raise InvalidEventError("a session's id cannot be empty")
    if (length := len(layout.escape_id(session_id))) > layout.MAX_NAME_BYTES:
        raise InvalidEventError(
            f"its id is too long for a sessions folder: escaped, it has {length} characters, and a folder's name may "
            f"have {layout.MAX_NAME_BYTES}. Use a shorter id, or keep the session in a database"
        )
    tree.encoding_to_write()
    osfiles.make_root(tree.root)
    if tree.holders(session_id):
        raise SessionExistsError(TAKEN)
    with ExitStack() as locks:
        id_lock = tree.lock_id(session_id)
        locks.callback(osfiles.remove_and_release, id_lock)
        if tree.holders(session_id):  # Only now can no rival be creating or moving it.
            raise SessionExistsError(TAKEN)
        _sweep_leftovers(tree, session_id)
        folder = _make_and_lock(tree, (layout.project_key(header.cwd), layout.escape_id(session_id)))
        locks.callback(folder.release)
        if folder.recover().live:
            raise SessionExistsError(TAKEN)
        folder.hold_id(session_id, id_lock)
        locks.pop_all()
    return FolderClaim(tree, session_id, [folder], is_new=True)


def _make_and_lock(tree: Tree, place: Place) -> LockedFolder:
    osfiles.make_folder(os.path.join(tree.root, place[0]))
    osfiles.make_folder(tree.path(place))
    try:
        return LockedFolder(tree, place)
    except FileNotFoundError:  # The last step of deleting the id's previous session has removed the folder again.
        osfiles.make_folder(tree.path(place))
        return LockedFolder(tree, place)


def _sweep_leftovers(tree: Tree, session_id: str) -> None:
    """A creation or a deletion that was killed leaves a folder with no session. Needs the lock on the id."""
    for place in tree.folders_for(session_id):
        with suppress(FileNotFoundError):
            folder = LockedFolder(tree, place)
            try:
                folder.recover()
            finally:
                folder.release(is_abandoned=True)
