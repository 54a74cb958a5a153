"""The attachments of a sessions folder, kept in the harness's own layout. docs/folder-layout.md describes it."""

import logging
import os
import re
import shutil
import unicodedata
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from turnlog.backends import osfiles
from turnlog.backends.attachments import CHUNK_BYTES, Hold, Search, WritableAttachments, holder_name, not_stored
from turnlog.backends.folder import layout, searched
from turnlog.backends.folder.home import attachments_folder, remove_resized_images
from turnlog.backends.folder.lookup import Lookup
from turnlog.backends.records import Entry
from turnlog.format.attachments import AttachmentRef

logger = logging.getLogger(__name__)

_READ_ONLY = 0o400
_HOLD = re.compile(r"[0-9a-f]{64}\.[0-9a-f]+")
_TOKEN_DIGITS = 16


def content_paths(ref: AttachmentRef) -> list[tuple[str, ...]]:
    """Where an attachment is stored, as the parts of paths below the attachments folder. The last is the one to read.

    A file is stored under its hash, and again under its name if that is safe in a path.
    """
    by_hash = ref.digest[:2], ref.digest
    if ref.file_name is None:
        return [("v1", "objects", *by_hash)]
    named = [("v1", "files", *by_hash, ref.file_name)] if _is_safe_name(ref.file_name) else []
    return [("v1", "file-objects", *by_hash), *named]


class FolderAttachments(WritableAttachments):
    """Taking and releasing holds exclude each other through one lock file. The harness knows of neither."""

    def __init__(self, lookup: Lookup) -> None:
        self._home = lookup.root.home
        self._path = attachments_folder(lookup.root.path, self._home)
        self._holds = os.path.join(self._path, "turnlog", "holds")
        self._temporary = os.path.join(self._path, "turnlog", "tmp")
        self._searched = os.path.join(self._path, "turnlog", "searched.json")
        self._lookup = lookup

    def read(self, ref: AttachmentRef) -> Generator[bytes, None, None]:
        with osfiles.os_errors(f"read {ref}"):
            try:
                with open(self._paths(ref)[-1], "rb", buffering=0, opener=osfiles.open_file) as file:
                    while chunk := file.read(CHUNK_BYTES):
                        yield chunk
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                raise not_stored(ref) from None

    def stored(self, refs: Collection[AttachmentRef]) -> set[str]:
        with osfiles.os_errors("look for attachments"):
            return {ref.digest for ref in refs if self._existing_paths(ref.digest)}

    def is_empty(self) -> bool:
        return not os.path.lexists(self._path)

    def hold(self, session_id: str, refs: Collection[AttachmentRef]) -> list[AttachmentRef]:
        folder, token = os.path.join(self._holds, holder_name(session_id)), os.urandom(_TOKEN_DIGITS // 2).hex()
        with osfiles.os_errors("record the session's attachments"):
            with self._locked():
                osfiles.make_root(folder)
                for key in set(map(_key, refs)):
                    os.close(osfiles.open_file(os.path.join(folder, key + token), os.O_WRONLY | os.O_CREAT))
                osfiles.sync_folder(folder)
            return [ref for ref in refs if not self._complete(ref)]

    def put(self, ref: AttachmentRef, content: IO[bytes]) -> None:
        with osfiles.os_errors(f"store {ref}"), self._temporary_path(ref.digest) as written:
            _write(written, content)
            # Every name of a content is one file, so if one is damaged they all are.
            for path in dict.fromkeys([*self._existing_paths(ref.digest), *self._paths(ref)]):
                self._place(written, path, ref.digest)

    def holds(self, session_id: str) -> Sequence[Hold]:
        with osfiles.os_errors("look up the session's attachments"):
            return self._holds_in(holder_name(session_id))

    def release(self, holds: Collection[Hold], keep: Collection[str] = ()) -> None:
        released = set(holds)
        with osfiles.os_errors("delete attachments"), self._locked():
            if digests := {hold.digest for hold in released}.difference(keep):
                others = (hold for name in _names(self._holds) for hold in self._holds_in(name) if hold not in released)
                needed = {*keep, *map(_key_of_hold, others)}
                for digest in digests.difference(key[:64] for key in needed):
                    self._destroy(digest)
                for digest in digests:
                    self._destroy_names(digest, needed)
            paths = [os.path.join(self._holds, hold.token) for hold in released if hold.token]
            for path in paths:
                osfiles.remove(path)
            for folder in set(map(os.path.dirname, paths)):
                if _names(folder):
                    osfiles.sync_folder(folder)
                else:
                    osfiles.remove(folder)
                    osfiles.sync_folder(self._holds)

    def abandoned(self, existing: Collection[str], before: float) -> Sequence[Hold]:
        found = []
        with osfiles.os_errors("look for unused attachments"):
            for name in set(_names(self._holds)).difference(map(holder_name, existing)):
                for hold in self._holds_in(name):
                    with suppress(FileNotFoundError):
                        if os.stat(os.path.join(self._holds, hold.token)).st_mtime < before:
                            found.append(hold)
        return found

    def unheld(self, digests: Collection[str], search: Search) -> Collection[str]:
        """The harness takes no holds, so any log may count. What each refers to is remembered until it changes."""

        def keys_of(entry: Entry) -> set[str] | None:
            refs = search(entry)
            return None if refs is None else set(map(_key, refs))

        with self._lookup.errors(None, "look for logs that need the attachments"):
            if not self._lookup.root.exists():
                return ()
            found = searched.Searched(self._lookup, self._read_searched())
            try:
                if found.update(keys_of):
                    found.update(keys_of)  # For what the harness wrote while logs were being read.
            finally:
                self._write_searched(found.current.values())
            keep: set[str] = set()
            for place, record in found.current.items():
                shared = {key for key in record.keys if key[:64] in digests} - keep if record.keys else None
                # One without the hold may have been deleted since, and then nobody would come back for the content.
                if shared and not shared <= set(map(_key_of_hold, self.holds(layout.unescape_id(place[1])))):
                    for entry in self._lookup.entries_at([place]):
                        keep.update(keys_of(entry) or ())
            return keep

    def _read_searched(self) -> list[searched.Record]:
        try:
            with open(self._searched, "rb", opener=osfiles.open_file) as file:
                return searched.decode(file.read())
        except (OSError, ValueError) as error:
            logger.debug("every log is searched for attachments: %s", error)
            return []

    def _write_searched(self, records: Collection[searched.Record]) -> None:
        """It is not synced, and may fail on a full disk: losing it only costs another search."""
        with suppress(OSError), self._locked():
            if not records:
                osfiles.remove(self._searched)
                return
            with open(f"{self._searched}.new", "wb", opener=osfiles.open_file) as file:
                file.write(searched.encode(records))
            osfiles.rename(file.name, self._searched)

    def _paths(self, ref: AttachmentRef) -> list[str]:
        return [os.path.join(self._path, *parts) for parts in content_paths(ref)]

    def _names_folder(self, digest: str) -> str:
        return os.path.dirname(self._paths(AttachmentRef(digest, "any"))[-1])

    def _existing_paths(self, digest: str) -> list[str]:
        """Wherever a content is stored now: as an image, as a file, and under each of a file's names."""
        folder = self._names_folder(digest)
        by_hash = [self._paths(AttachmentRef(digest, name))[0] for name in (None, "")]
        return [
            path
            for path in (*by_hash, *(os.path.join(folder, name) for name in _names(folder)))
            if os.path.isfile(path)
        ]

    def _complete(self, ref: AttachmentRef) -> bool:
        """Give a stored content any path that this reference needs and it lacks. False if it is not stored."""
        if lacking := [path for path in self._paths(ref) if not os.path.isfile(path)]:
            if not (existing := self._existing_paths(ref.digest)):
                return False
            for path in lacking:
                self._place(existing[0], path, ref.digest)
        return True

    def _place(self, source: str, target: str, digest: str) -> None:
        """Make `target` a hard link to `source`, or failing that a copy, in one step."""
        osfiles.make_root(os.path.dirname(target))
        with self._temporary_path(digest) as link:
            if not osfiles.link(source, link):
                with open(source, "rb") as content:
                    _write(link, content)
            osfiles.rename(link, target)
        osfiles.sync_folder(os.path.dirname(target))

    def _destroy(self, digest: str) -> None:
        by_hash = [self._paths(AttachmentRef(digest, name))[0] for name in (None, "")]
        if os.path.lexists(by_hash[0]):
            remove_resized_images(self._home)
        unfinished = [
            os.path.join(self._temporary, name) for name in _names(self._temporary) if name.startswith(digest)
        ]
        for path in filter(os.path.lexists, [self._names_folder(digest), *by_hash, *unfinished]):
            osfiles.remove(path)
            osfiles.sync_folder(os.path.dirname(path))

    def _destroy_names(self, digest: str, needed: Collection[str]) -> None:
        """A file's name is its user's data too, so it goes even if another session has the same content."""
        folder = self._names_folder(digest)
        for name in _names(folder):
            if _key(AttachmentRef(digest, name)) not in needed:
                osfiles.remove(os.path.join(folder, name))
                osfiles.sync_folder(folder)

    def _holds_in(self, holder: str) -> list[Hold]:
        names = _names(os.path.join(self._holds, holder))
        return [Hold(name[:64], os.path.join(holder, name)) for name in names if _HOLD.fullmatch(name)]

    @contextmanager
    def _temporary_path(self, digest: str) -> Iterator[str]:
        """It is named for its content, so that what a crash leaves there is destroyed with that content."""
        osfiles.make_root(self._temporary)
        path = os.path.join(self._temporary, f"{digest}.{os.urandom(8).hex()}")
        try:
            yield path
        finally:
            osfiles.remove(path)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        osfiles.make_root(self._holds)
        lock = osfiles.wait_for_lock(os.path.join(self._path, "turnlog", "lock"), "the attachments")
        try:
            yield
        finally:
            lock.release()


def _key(ref: AttachmentRef) -> str:
    """Stands for a content under one name, without giving the name away. A hold's file name begins with it."""
    # Some file systems give a name back in another case or Unicode form.
    name = unicodedata.normalize("NFD", ref.file_name or "").casefold()
    return f"{ref.digest}.{osfiles.digest(ref.digest + name)[:16]}"


def _key_of_hold(hold: Hold) -> str:
    """A hold from turnlog 0.2.0 has only a token after its dot, and so keeps the content under no particular name."""
    return os.path.basename(hold.token)[:-_TOKEN_DIGITS]


def _is_safe_name(name: str) -> bool:
    try:
        is_short = len(os.fsencode(name)) <= layout.MAX_NAME_BYTES
    except UnicodeEncodeError:
        return False
    return is_short and layout.is_plain_name(name) and osfiles.is_valid_name(name)


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _write(path: str, content: IO[bytes]) -> None:
    with os.fdopen(osfiles.open_file(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as file:
        shutil.copyfileobj(content, file, CHUNK_BYTES)
        file.flush()
        if os.name == "posix":  # As the harness does. On Windows a read-only file cannot be replaced.
            os.chmod(path, _READ_ONLY)
        osfiles.sync(file.fileno())
