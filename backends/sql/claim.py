"""Writing one session. An append, a commit and a delete are one transaction each."""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from turnlog.backends.contract import Claim
from turnlog.backends.reader import LogReader
from turnlog.backends.records import Change, StoredLog, tail_name
from turnlog.backends.sql import statements
from turnlog.backends.sql.blocks import Block, Position, pack
from turnlog.backends.sql.database import Connection, Database, UnknownOutcomeError
from turnlog.backends.sql.reader import LogRow, open_log
from turnlog.backends.sql.schema import optional_text, to_key, to_text
from turnlog.format.errors import (
    BackendError,
    SessionExistsError,
    SessionLockedError,
    SessionNotFoundError,
    TurnlogError,
    WriteConflictError,
    error_context,
)
from turnlog.format.header import Inspection, inspect_header
from turnlog.format.limits import MIB

# Staging gathers this much, compressed, before it takes the database's write lock to store it.
_STAGING_BATCH_BYTES = 4 * MIB
_CHANGED = "the log has changed since it was read, so nothing was written. Open the session again"
_TAKEN = "the id is taken. Choose another, or resume the session"


class SqlClaim(Claim):
    def __init__(self, database: Database, session_id: str, creating: bool) -> None:
        self._database = database
        self._session_id = session_id
        self._key = to_key(session_id)
        self._owner: str | None = None  # Marks what this claim stages, and names a lock that shows it to be alive.
        self._staged: set[int] = set()
        self._refusal: str | None = None
        self._released = False
        self._locks = database.locks(creating)
        try:
            if not self._locks.try_acquire(f"session {self._key}"):
                raise SessionLockedError("another writer has the session open. Try again when it has finished")
            with self._locks.connection() as connection:
                exists = connection.rows(statements.SESSION_EXISTS, key=self._key)
            if creating and exists:
                raise SessionExistsError(_TAKEN)
            if not creating and not exists:
                raise SessionNotFoundError("there is no such session")
        except BaseException:
            self.release()
            raise

    def append(self, rows: bytes, at: str) -> str:
        start = Position.parse(at)
        if start is None:
            raise WriteConflictError(_CHANGED, session_id=self._session_id, location=self._database.location)
        blocks = list(pack(start, [rows]))
        with self._connection() as connection, connection.writing():
            return self._extend(connection, "live", start, blocks, time.time()).revision

    def stage(self, header_line: bytes, blocks: Iterable[bytes]) -> StoredLog:
        self._prepare_to_stage()
        inspection = inspect_header(header_line)
        position = Position.start(secrets.randbits(63), header_line)
        self._staged.add(position.log_id)
        stored_size = len(header_line)
        for number, batch in enumerate(_batches(pack(position, blocks))):
            now = time.time()
            with self._connection() as connection, connection.writing(durable=False):
                if number == 0:
                    self._begin_log(connection, position, header_line, inspection)
                position = self._extend(connection, "staged", position, batch, now)
            stored_size += sum(len(block.data) for block in batch)
        log_id, plain_size, checksum = position
        log = LogRow(header_line, log_id, "staged", 0, plain_size, stored_size, checksum, now, inspection.version)
        return log.describe(self._database.location)

    def read_staged(self, log: StoredLog) -> LogReader:
        def find(connection: Connection) -> LogRow:
            if position := Position.parse(log.revision):
                for row in connection.rows(statements.LOG, log=position.log_id):
                    return LogRow._make(row)
            raise WriteConflictError("the staged log is gone. Open the session again")

        return open_log(self._database, self._session_id, find)

    def commit(self, change: Change) -> None:
        with self._connection() as connection:
            with connection.writing():
                kept, destroyed = self._switch_logs(connection, change)
                self._store_metadata(connection, change)
            self._staged -= kept
            if destroyed:
                self._database.give_space_back(connection)

    def delete(self) -> None:
        with self._connection() as connection:
            with connection.writing():
                _destroy(connection, [row[0] for row in connection.rows(statements.LOGS_TO_CHANGE, key=self._key)])
                for statement in statements.DESTROY_SESSION:
                    connection.execute(statement, key=self._key)
            self._staged.clear()
            self._database.give_space_back(connection)

    def release(self) -> None:
        if self._released:
            return
        try:
            if self._staged and self._owner:
                # What cannot be removed now is swept by the next claim that stages.
                with suppress(TurnlogError), self._connection() as connection:
                    self._destroy_staged(connection, self._owner)
        finally:
            self._released = True
            self._refusal = "the writer is closed"
            self._locks.release_all()

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        with error_context(self._session_id, self._database.location):
            if self._refusal:
                raise BackendError(self._refusal)
            try:
                with self._locks.connection() as connection:
                    yield connection
            except UnknownOutcomeError:
                self._refusal = "an earlier write may or may not have been stored. Open the session again"
                raise

    def _prepare_to_stage(self) -> None:
        """Take the lock that protects our staged logs, and sweep away those whose claim no longer holds its own."""
        if self._owner is not None:
            return
        with self._connection() as connection:
            for other in {owner for _, owner in connection.rows(statements.STAGED_LOGS)}:
                if self._locks.try_acquire(f"staging {other}"):
                    self._destroy_staged(connection, other)
            owner = secrets.token_hex(8)
            if not self._locks.try_acquire(f"staging {owner}"):
                raise SessionLockedError("the lock for staging a log is taken. Try again")
            self._owner = owner

    def _destroy_staged(self, connection: Connection, owner: str) -> None:
        # Looked up under the write lock, since the owner may have committed them just before it let go.
        with connection.writing(durable=False):
            log_ids = [log_id for (log_id,) in connection.rows(statements.STAGED_BY, owner=owner)]
            _destroy(connection, log_ids)
        if log_ids:
            self._database.give_space_back(connection)

    def _begin_log(self, connection: Connection, start: Position, header_line: bytes, inspection: Inspection) -> None:
        connection.execute(
            statements.ADD_LOG,
            log_id=start.log_id,
            session_key=self._key,
            state="staged",
            backup_order=None,
            staged_by=self._owner,
            plain_size=0,
            stored_size=len(header_line),
            checksum=start.checksum,
            modified=0.0,
        )
        header = inspection.header
        parent = header.subagent_of if header else None
        connection.execute(
            statements.ADD_HEADER,
            log_id=start.log_id,
            version=inspection.version,
            created_at=header and header.created_at,
            cwd=header and optional_text(header.cwd),
            parent_session=header and optional_text(header.parent_session),
            is_seeded=header and int(header.is_seeded),
            origin=header and header.origin,
            delegation_depth=header and header.delegation_depth,
            agent_preset=header and optional_text(header.agent_preset),
            subagent_of_key=None if parent is None else to_key(parent),
            line=header_line,
        )

    def _extend(
        self, connection: Connection, state: str, start: Position, blocks: Sequence[Block], now: float
    ) -> Position:
        end = blocks[-1].end if blocks else start
        if not connection.execute(
            statements.ADVANCE_LOG,
            log=start.log_id,
            key=self._key,
            expected_state=state,
            old_size=start.plain_size,
            old_checksum=start.checksum,
            new_size=end.plain_size,
            new_checksum=end.checksum,
            added=sum(len(block.data) for block in blocks),
            now=now,
        ):
            raise WriteConflictError(_CHANGED)
        for (log_id, plain_end, checksum), data in blocks:
            connection.execute(statements.ADD_BLOCK, log_id=log_id, plain_end=plain_end, checksum=checksum, data=data)
        return end

    def _switch_logs(self, connection: Connection, change: Change) -> tuple[set[int], list[int]]:
        """Give each log its new state. Returns the ids of those that were kept and of those that were destroyed."""
        rows = connection.rows(statements.LOGS_TO_CHANGE, key=self._key)
        # Each log leaves this as it is given a part, so none can be both kept and destroyed.
        unassigned = {Position(*row[:3]).revision: (row[0], row[3]) for row in rows}

        def assign(revision: str, *states: str) -> int:
            log_id, state = unassigned.pop(revision, (0, None))
            if state not in states:
                raise WriteConflictError(_CHANGED)
            return int(log_id)

        if change.expected is not None:
            displaced = [assign(change.expected, "live")]
        elif any(state == "live" for _, state in unassigned.values()):
            raise SessionExistsError(_TAKEN)
        elif change.live is None:
            raise WriteConflictError("a new session needs a log")
        else:
            displaced = []
        live = [assign(change.live.revision, "staged", "backup")] if change.live else []
        backups = [assign(log.revision, "staged") for log in change.add]
        destroyed = [assign(log.revision, "backup") for log in change.drop]
        if live:
            (destroyed if change.discard_displaced else backups).extend(displaced)

        _destroy(connection, destroyed)
        last_place = max((row[4] for row in rows), default=0)
        for place, log_id in enumerate(backups, last_place + 1):
            connection.execute(statements.SET_STATE, log=log_id, new_state="backup", place=place)
        for log_id in live:
            connection.execute(statements.SET_STATE, log=log_id, new_state="live", place=None)
        return {*live, *backups}, destroyed

    def _store_metadata(self, connection: Connection, change: Change) -> None:
        parent = change.fork and optional_text(change.fork.parent_session)
        seed = change.fork and change.fork.seed_length
        if change.expected is None:
            connection.execute(
                statements.ADD_SESSION,
                session_key=self._key,
                id=to_text(self._session_id),
                parent_session=parent,
                seed_length=seed,
                notes=change.notes,
            )
        else:
            connection.execute(statements.SET_METADATA, key=self._key, parent=parent, seed=seed, new_notes=change.notes)
        if change.tails:
            saved = {name for (name,) in connection.rows(statements.TAIL_NAMES, key=self._key)}
            for name, tail in {tail_name(tail): tail for tail in change.tails}.items():
                if name not in saved:
                    connection.execute(statements.ADD_TAIL, session_key=self._key, name=name, data=tail)


def _destroy(connection: Connection, log_ids: Iterable[int]) -> None:
    for log_id in log_ids:
        for statement in statements.DESTROY_LOG:
            connection.execute(statement, log=log_id)


def _batches(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    """At least one, which may be empty."""
    batch: list[Block] = []
    size = 0
    for block in blocks:
        batch.append(block)
        size += len(block.data)
        if size >= _STAGING_BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch
