"""Attachments in SQL tables. docs/sql-schema.md describes them."""

import secrets
import time
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from sqlalchemy import LargeBinary, bindparam, cast, delete, exists, func, insert, select, update

from turnlog.backends.attachments import CHUNK_BYTES, PENDING_SUFFIX, Hold, Search, WritableAttachments, not_stored
from turnlog.backends.records import Entry
from turnlog.backends.sql.database import Connection, Database, DiskFullError, DuplicateKeyError, Row, Statement
from turnlog.backends.sql.schema import LABELS_SINCE, attachments, chunks, holds, sessions, to_key, unindexed
from turnlog.format.attachments import AttachmentRef
from turnlog.format.errors import BackendError, error_context

# SQLite keeps the start of a row in a page that it shares, and leaves stray copies of it when it moves rows about.
# A page's worth of padding pushes all the data into pages of its own, which a delete overwrites.
_PADDING = bytes(4096)

_DIGEST = bindparam("sha", None, holds.c.digest.type)
_KEY = bindparam("key", None, holds.c.session_key.type)
_NUMBER = bindparam("place", None, chunks.c.number.type)
_is_unheld = ~exists().where(holds.c.digest == _DIGEST)
_of_chunk = chunks.c.digest == _DIGEST, chunks.c.number == _NUMBER

_CHUNK_COUNT = select(attachments.c.chunks).where(attachments.c.digest == _DIGEST)
_LOCK = _CHUNK_COUNT.with_for_update()
_ADD = insert(attachments)
_REPLACE = (
    update(attachments)
    .where(attachments.c.digest == _DIGEST)
    .values(size=bindparam("new_size"), chunks=bindparam("new_chunks"))
)
_CHUNK = select(cast(chunks.c.data, LargeBinary)).where(*_of_chunk)
_COUNT_CHUNKS = select(func.count()).where(chunks.c.digest == _DIGEST, chunks.c.number < _NUMBER)
_ADD_CHUNK = insert(chunks)
_DELETE_CHUNK = delete(chunks).where(*_of_chunk)
_DELETE = delete(attachments).where(attachments.c.digest == _DIGEST)
_LAST_CHUNK = select(func.max(chunks.c.number)).where(chunks.c.digest == _DIGEST)
_DESTROY_UNLESS_HELD = [delete(table).where(table.c.digest == _DIGEST, _is_unheld) for table in (attachments, chunks)]

_ADD_HOLD = insert(holds)
_HOLDS = select(holds.c.digest, holds.c.token).where(holds.c.session_key == _KEY)
_HOLDS_ON = select(holds.c.digest, holds.c.token).where(holds.c.digest == _DIGEST)
_OLD_HOLDS = select(holds.c.digest, holds.c.token, holds.c.session_key).where(holds.c.taken < bindparam("before"))
# A pending holder's key is in quotes. One whose id has escapes or is shortened is not recognised, and seems stray.
_PENDING_END = to_key(PENDING_SUFFIX)[1:]
_holder = func.replace(func.replace(holds.c.session_key, _PENDING_END, ""), '"', "")
_HAS_STRAY_HOLD = select(
    exists().where(holds.c.taken < bindparam("before"), ~exists().where(sessions.c.session_key == _holder))
)
_DELETE_HOLD = delete(holds).where(holds.c.digest == _DIGEST, holds.c.token == bindparam("hold"))
_IS_IN_USE = select(exists().select_from(holds) | exists().select_from(attachments))
_UNINDEXED = select(unindexed.c.session_key)
MARK_INDEXED = delete(unindexed).where(unindexed.c.session_key == _KEY)


class SqlAttachments(WritableAttachments):
    """Taking and releasing a hold both lock the attachment's row first, so each sees what the other has done."""

    def __init__(self, database: Database, list_sessions: Callable[[], Sequence[Entry]]) -> None:
        self._database, self._list_sessions = database, list_sessions

    def read(self, ref: AttachmentRef) -> Generator[bytes, None, None]:
        if not (found := self._select(_CHUNK_COUNT, sha=ref.digest)):
            raise not_stored(ref)
        for number in range(found[0][0]):
            if not (chunk := self._select(_CHUNK, sha=ref.digest, place=number)):
                raise not_stored(ref)
            yield bytes(chunk[0][0])

    def stored(self, refs: Collection[AttachmentRef]) -> set[str]:
        return {digest for digest in {ref.digest for ref in refs} if self._select(_CHUNK_COUNT, sha=digest)}

    def is_empty(self) -> bool:
        return not any(is_in_use for (is_in_use,) in self._select(_IS_IN_USE))

    def hold(self, session_id: str, refs: Collection[AttachmentRef]) -> list[AttachmentRef]:
        with self._writing() as connection:
            stored = _add_holds(connection, session_id, refs)
        return [ref for ref in refs if ref.digest not in stored]

    def put(self, ref: AttachmentRef, content: IO[bytes]) -> None:
        # Each chunk has a transaction of its own, so that a large file does not keep SQLite's other writers waiting.
        # A duplicate key means that another writer is storing the same bytes.
        count = size = 0
        while data := content.read(CHUNK_BYTES):
            self._database.reserve_room(len(data))
            with suppress(DuplicateKeyError), self._writing(durable=False) as connection:
                connection.execute(_DELETE_CHUNK, sha=ref.digest, place=count)
                connection.execute(_ADD_CHUNK, digest=ref.digest, number=count, padding=_PADDING, data=data)
            count, size = count + 1, size + len(data)
        with suppress(DuplicateKeyError), self._writing() as connection:
            if connection.rows(_COUNT_CHUNKS, sha=ref.digest, place=count)[0][0] != count:
                raise BackendError(f"the database lost a part of {ref} while it was being stored", hint="Try again")
            if not connection.execute(_REPLACE, sha=ref.digest, new_size=size, new_chunks=count):
                connection.execute(_ADD, digest=ref.digest, size=size, chunks=count)

    def holds(self, session_id: str) -> Sequence[Hold]:
        return [Hold(*row) for row in self._select(_HOLDS, key=to_key(session_id))]

    def release(self, holds: Collection[Hold], keep: Collection[str] = ()) -> None:
        doomed = sorted({hold.digest for hold in holds}.difference(keep))
        with self._database.room_to_delete():
            try:
                self._release(holds, doomed)
            except DiskFullError:  # A transaction needs as much free space as it deletes.
                for digest in doomed:
                    while self._destroy_last_chunk(digest, set(holds)):
                        with suppress(BackendError):  # It frees space for the next step. The last erasure is checked.
                            self._database.erase_deleted()
                self._release(holds, doomed)
            if doomed:  # Even if nothing was stored, a failed write may have left the write-ahead log large.
                self._database.erase_deleted()

    def abandoned(self, existing: Collection[str], before: float) -> Sequence[Hold]:
        keys = set(map(to_key, existing))
        return [
            Hold(digest, token) for digest, token, key in self._select(_OLD_HOLDS, before=before) if key not in keys
        ]

    def may_have_abandoned(self, before: float) -> bool:
        return any(is_stray for (is_stray,) in self._select(_HAS_STRAY_HOLD, before=before))

    def unheld(self, digests: Collection[str], search: Search) -> Collection[str]:
        """Schema 1 had no holds. The sessions that were migrated from it are searched once, and given theirs."""
        keys = {key for (key,) in self._select(_UNINDEXED)}
        for entry in self._list_sessions() if keys else ():
            if to_key(entry.id) in keys:
                refs = search(entry) or ()
                # Losing such a transaction loses nothing: the session is then read again.
                with self._writing(durable=False) as connection:
                    _add_holds(connection, entry.id, refs)
                    connection.execute(MARK_INDEXED, key=to_key(entry.id))
        return ()

    def _release(self, holds: Collection[Hold], doomed: Sequence[str]) -> None:
        """Remove the holds, and those of the `doomed` contents that then have none."""
        with self._writing() as connection:
            for digest in sorted({hold.digest for hold in holds}):
                connection.rows(_LOCK, sha=digest)
            for hold in sorted(holds):
                connection.execute(_DELETE_HOLD, sha=hold.digest, hold=hold.token)
            for digest in doomed:
                for statement in _DESTROY_UNLESS_HELD:
                    connection.execute(statement, sha=digest)

    def _destroy_last_chunk(self, digest: str, released: set[Hold]) -> bool:
        """False if the content has no chunk left, or another hold. Its own holds stay, in case of a crash."""
        with self._writing(durable=False) as connection:
            if not released.issuperset(connection.rows(_HOLDS_ON, sha=digest)):
                return False
            connection.execute(_DELETE, sha=digest)
            last = connection.rows(_LAST_CHUNK, sha=digest)[0][0]
            return connection.execute(_DELETE_CHUNK, sha=digest, place=last) > 0

    def _select(self, statement: Statement, **parameters: object) -> Sequence[Row]:
        """A store of schema 1 has none of these tables, and reading must not migrate it."""
        with error_context(None, self._database.location), self._database.borrowed() as connection:
            return connection.rows(statement, **parameters) if connection.schema_version >= LABELS_SINCE else []

    @contextmanager
    def _writing(self, *, durable: bool = True) -> Iterator[Connection]:
        with (
            error_context(None, self._database.location),
            self._database.borrowed(write=True) as connection,
            connection.writing(durable=durable),
        ):
            yield connection


def _add_holds(connection: Connection, session_id: str, refs: Collection[AttachmentRef]) -> set[str]:
    """Returns the digests that are stored. Rows are locked in order, so that two transactions cannot deadlock."""
    stored, token = set(), secrets.token_hex(8)
    for digest in sorted({ref.digest for ref in refs}):
        if connection.rows(_LOCK, sha=digest):
            stored.add(digest)
        connection.execute(_ADD_HOLD, digest=digest, token=token, session_key=to_key(session_id), taken=time.time())
    return stored
