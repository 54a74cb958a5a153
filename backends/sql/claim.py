"""Writing one session. An append, a commit and a delete are one transaction each.

Every write first compares the log with what the writer last saw, so it is safe even where there are no locks.
"""

import logging
import os
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Self

from turnlog.backends.contract import LabelledClaim
from turnlog.backends.reader import LogReader
from turnlog.backends.records import Change, StoredLog, resolve, tail_name
from turnlog.backends.sql import statements
from turnlog.backends.sql.attachments import MARK_INDEXED
from turnlog.backends.sql.blocks import Block, Position, pack
from turnlog.backends.sql.database import (
    Connection,
    Database,
    DuplicateKeyError,
    Locks,
    NewSession,
    UnknownOutcomeError,
)
from turnlog.backends.sql.labels import change_labels, label_row
from turnlog.backends.sql.reader import LogRow, labels_from, open_log
from turnlog.backends.sql.schema import optional_text, to_key, to_sort_id, to_text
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

logger = logging.getLogger(__name__)

# Staging gathers this much, compressed, before it takes the database's write lock to store it.
_STAGING_BATCH_BYTES = 4 * MIB
# A stager whose name begins like this has no lock to show that it is alive. It counts as dead after a day's silence.
_UNLOCKED_STAGER = "unlocked-"
_ABANDONED_AFTER_SECONDS = 24 * 3600


class _ClaimContext(error_context):
    refusal: str | None = None  # Why the claim accepts no more writes.

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            if isinstance(error, UnknownOutcomeError):
                self.refusal = "an earlier write may or may not have been stored"
            super().__exit__(kind, error, traceback)


class SqlClaim(LabelledClaim):
    """The right to write one session. It holds locks, but no connection."""

    def __init__(self, database: Database, session_id: str, locks: Locks, required_labels: Mapping[str, str]) -> None:
        """It has no lock yet. Each append requires the session to have these labels."""
        self._database, self._session_id, self._locks = database, session_id, locks
        self._key, self._sort_id = to_key(session_id), to_sort_id(session_id)
        self._stager: str | None = None  # Marks what this claim stages, and names a lock that shows it to be alive.
        self._staged: set[int] = set()
        self._process = os.getpid()
        self._context = _ClaimContext(session_id, database.location)
        self._last_seen: Position | None = None  # The end of the live log.
        self._appended: tuple[str, Position | None] = ("", None)  # The last append's revision, also as parsed.
        self._advance = statements.advance_log_with_labels(len(required_labels))
        self._label_parameters: dict[str, str] = {}
        for number, (name, value) in enumerate(required_labels.items()):
            self._label_parameters |= {f"name{number}": name, f"value{number}": value}
        self.labels = {}

    @classmethod
    def take(cls, database: Database, session_id: str, creating: bool) -> Self:
        """See `Backend.claim`."""
        claim = cls(database, session_id, database.locks(creating), {})
        try:
            found = claim._locks.lock_session(claim._key)
            if found is None:
                raise SessionLockedError("another writer has the session open", hint="Try again when it has finished")
            if creating and found:
                raise _id_taken()
            if not creating and not found:
                raise SessionNotFoundError("there is no such session")
            if found:
                claim._last_seen, claim.labels = Position(*found[0][:3]), labels_from(found[0][3])
        except BaseException:
            claim._locks.release_all()
            raise
        return claim

    def append(self, rows: bytes, at: str, last_active: int | None = None) -> str:
        with self._operation():
            start = self._appended[1] if at == self._appended[0] else Position.parse(at)
            if start is None:
                raise _changed()
            blocks = list(pack(start, [rows]))
            if len(blocks) == 1:  # The usual case, which a server can do in one round trip.
                (block,) = blocks
                parameters = self._advancing("live", start, blocks, last_active)
                parameters["block"] = block.data
                if not self._locks.append_block(self._advance, parameters):
                    raise _changed()
                self._last_seen = block.end
            else:
                with self._locks.writing() as connection:
                    end = self._extend(connection, "live", start, blocks, last_active)
                self._last_seen = end
        self._appended = self._last_seen.revision, self._last_seen
        return self._appended[0]

    def create(self, header_line: bytes, labels: Mapping[str, str], last_active: int) -> str:
        """See `DirectWrites.create`."""
        start = Position.start(secrets.randbits(63), header_line)
        live = {"state": "live", "last_active": last_active, "sort_id": self._sort_id}
        new = NewSession(
            session=self._session_row(None, None, b""),
            log=self._log_row(start, header_line) | live | {"staged_by": None},
            header=_header_row(start, header_line, inspect_header(header_line)),
            labels=[label_row(self._session_id, name, value, last_active) for name, value in labels.items()],
        )
        with self._operation():
            try:
                self._locks.add_session(new)
            except DuplicateKeyError:
                raise _id_taken() from None
        self._last_seen = start
        return start.revision

    def check_lock(self) -> None:
        with self._operation():
            self._locks.check()

    def save_checkpoint(self, at: str, last_active: int, checkpoint: bytes | None) -> None:
        position = Position.parse(at)
        if position is None:
            return
        parameters = self._expecting("live", position) | {"time": last_active, "sort": self._sort_id}
        with self._operation():
            self._locks.save_checkpoint(parameters, checkpoint)

    def stage(self, header_line: bytes, blocks: Iterable[bytes]) -> StoredLog:
        with self._operation():
            self._prepare_to_stage()
        inspection = inspect_header(header_line)
        position = Position.start(secrets.randbits(63), header_line)
        self._staged.add(position.log_id)
        stored_size = len(header_line)
        for number, batch in enumerate(_batches(pack(position, blocks))):
            with self._operation(), self._locks.writing(durable=False) as connection:
                if number == 0:
                    connection.run(statements.ADD_LOG, self._log_row(position, header_line))
                    connection.run(statements.ADD_HEADER, _header_row(position, header_line, inspection))
                position = self._extend(connection, "staged", position, batch, None)
            stored_size += sum(len(block.data) for block in batch)
        log = LogRow(
            **position._asdict(),
            header_line=header_line,
            state="staged",
            backup_order=0,
            stored_size=stored_size,
            modified=time.time(),
            version=inspection.version,
        )
        return log.describe(self._database.location)

    def read_staged(self, log: StoredLog) -> LogReader:
        with error_context(self._session_id, self._database.location):
            end = Position.parse(log.revision)
            if end and (reader := open_log(self._database, self._session_id, statements.OPEN_LOG, log=end.log_id)):
                return reader
            raise WriteConflictError("the staged log is gone", hint="Open the session again")

    def commit(self, change: Change) -> None:
        with self._operation(), self._database.room_to_delete() if change.drop or change.drop_tails else nullcontext():
            with self._locks.writing() as connection:
                self._store_metadata(connection, change)  # First, since it locks the session's row.
                kept, destroyed = self._switch_logs(connection, change)
                self._store_tails(connection, change)
                has_removed_label = bool(change.labels) and change_labels(connection, self._session_id, change.labels)
            self._last_seen = Position.parse(change.live.revision if change.live else change.expected or "")
            self._staged -= kept
            if self._stager and not self._staged:  # A server has room for only so many locks.
                self._locks.release(_staging_lock(self._stager))
                self._stager = None
            if destroyed or change.drop_tails or has_removed_label:
                self._database.erase_deleted()

    def delete(self) -> None:
        with self._operation(), self._database.room_to_delete():
            with self._locks.writing() as connection:
                connection.rows(statements.LOCK_SESSION, key=self._key)
                logs = connection.rows(statements.LOCK_LOGS, key=self._key)
                live_ends = [Position(*log[:3]) for log in logs if log[3] == "live"]
                if not self._locks.are_exclusive and live_ends not in ([], [self._last_seen]):
                    raise _changed()  # The caller decided to delete without knowing what another writer has added.
                _destroy(connection, [log[0] for log in logs])
                connection.destroy_tails(self._key)
                connection.execute(statements.DELETE_LABELS, key=self._key)
                connection.execute(MARK_INDEXED, key=self._key)
                connection.execute(statements.DELETE_SESSION, key=self._key)
            self._staged.clear()
            self._database.erase_deleted()

    def release(self) -> None:
        self._context.refusal = "the writer is closed"
        try:
            # In a forked child, what is staged belongs to the parent, which may yet commit it.
            if self._staged and self._stager and os.getpid() == self._process:
                self._staged.clear()
                self._destroy_staged(self._stager)
        except TurnlogError as error:
            logger.warning(
                "a staged log of session %r is left for a later writer to remove: %s", self._session_id, error
            )
        finally:
            self._locks.release_all()

    def _operation(self) -> error_context:
        """Name the session in errors, and refuse to go on once it is not known what the log holds."""
        if self._context.refusal:
            location = self._database.location
            raise BackendError(
                self._context.refusal, hint="Open the session again", session_id=self._session_id, location=location
            )
        return self._context

    def remove_abandoned_logs(self) -> None:
        """Remove the logs that were staged, for any session, by claims that have died."""
        with self._database.borrowed() as connection:
            staged = connection.rows(statements.STAGED_LOGS)
        last_writes = dict(sorted((stager, modified) for stager, modified in staged))
        for stager, last_write in last_writes.items():
            if self._has_died(stager, last_write):
                logger.info("removing the staged logs of a writer that has gone from %s", self._database.location)
                self._destroy_staged(stager)

    def _prepare_to_stage(self) -> None:
        """Take the lock that protects our staged logs."""
        if self._stager is not None:
            return
        self.remove_abandoned_logs()
        stager = ("" if self._locks.are_exclusive else _UNLOCKED_STAGER) + secrets.token_hex(8)
        if not self._locks.try_acquire(_staging_lock(stager)):
            raise SessionLockedError("the lock for staging a log is taken", hint="Try again")
        self._stager = stager

    def _has_died(self, stager: str, last_write: float) -> bool:
        if stager.startswith(_UNLOCKED_STAGER):
            return time.time() - last_write > _ABANDONED_AFTER_SECONDS
        return not self._locks.is_held(_staging_lock(stager))

    def _destroy_staged(self, stager: str) -> None:
        # Looked up again in the transaction, since their claim may have committed them just before it let go.
        with self._locks.writing(durable=False) as connection:
            log_ids = [log_id for (log_id,) in connection.rows(statements.STAGED_BY, owner=stager)]
            _destroy(connection, log_ids)
        if log_ids:
            try:
                self._database.erase_deleted()
            except BackendError as error:  # Nobody asked for this delete, and the next one erases these too.
                logger.warning("a staged log is not yet erased: %s", error)

    def _session_row(self, parent: str | None, seed_length: int | None, notes: bytes) -> dict[str, Any]:
        return {
            "session_key": self._key,
            "id": to_text(self._session_id),
            "parent_session": parent,
            "seed_length": seed_length,
            "notes": notes,
        }

    def _log_row(self, start: Position, header_line: bytes) -> dict[str, Any]:
        """A staged log without rows."""
        return {
            "log_id": start.log_id,
            "session_key": self._key,
            "state": "staged",
            "backup_order": None,
            "staged_by": self._stager,
            "plain_size": 0,
            "stored_size": len(header_line),
            "checksum": start.checksum,
            "modified": time.time(),
            "last_active": None,
            "sort_id": None,
        }

    def _extend(
        self, connection: Connection, state: str, start: Position, blocks: Sequence[Block], last_active: int | None
    ) -> Position:
        """Add blocks to a log that is in this state and ends at `start`, and return its new end."""
        if not connection.execute(self._advance, **self._advancing(state, start, blocks, last_active)):
            raise _changed()
        for (log_id, plain_end, checksum), data in blocks:
            connection.execute(statements.ADD_BLOCK, log=log_id, new_size=plain_end, new_checksum=checksum, block=data)
        return blocks[-1].end if blocks else start

    def _expecting(self, state: str, end: Position) -> dict[str, Any]:
        """The parameters that make a statement apply only to a log in this state that ends here."""
        return {
            "log": end.log_id,
            "key": self._key,
            "expected_state": state,
            "old_size": end.plain_size,
            "old_checksum": end.checksum,
        }

    def _advancing(
        self, state: str, start: Position, blocks: Sequence[Block], last_active: int | None
    ) -> dict[str, Any]:
        """The parameters of `ADVANCE_LOG`."""
        end = blocks[-1].end if blocks else start
        return self._expecting(state, start) | {
            "new_size": end.plain_size,
            "new_checksum": end.checksum,
            "added": sum([len(block.data) for block in blocks]),
            "now": time.time(),
            "time": last_active,
            "sort": self._sort_id,
            **self._label_parameters,
        }

    def _store_metadata(self, connection: Connection, change: Change) -> None:
        parent = optional_text(change.fork.parent_session) if change.fork else None
        seed = change.fork.seed_length if change.fork else None
        if change.expected is not None:
            connection.execute(statements.SET_METADATA, key=self._key, parent=parent, seed=seed, new_notes=change.notes)
            return
        try:
            connection.run(statements.ADD_SESSION, self._session_row(parent, seed, change.notes))
        except DuplicateKeyError:
            raise _id_taken() from None

    def _switch_logs(self, connection: Connection, change: Change) -> tuple[set[int], list[int]]:
        """Give each log its new state. Returns the ids of those that were kept and of those that were destroyed."""
        rows = connection.rows(statements.LOCK_LOGS, key=self._key)
        old_live, old_backups, staged = (
            [Position(*row[:3]) for row in rows if row[3] == state] for state in ("live", "backup", "staged")
        )
        live, backups = resolve(change, next(iter(old_live), None), old_backups, staged)
        for displaced in set(old_live) - {live}:
            connection.execute(statements.FORGET_LAST_ACTIVE, log=displaced.log_id)
            connection.execute(statements.DELETE_CHECKPOINT, log=displaced.log_id)
        destroyed = [log.log_id for log in {*old_live, *old_backups} - {live, *backups}]
        _destroy(connection, destroyed)
        last_place = max((row[4] for row in rows), default=0)
        for place, log in enumerate((log for log in backups if log not in old_backups), last_place + 1):
            connection.execute(statements.SET_STATE, log=log.log_id, new_state="backup", place=place)
        if change.live:
            connection.execute(statements.SET_STATE, log=live.log_id, new_state="live", place=None)
        return {log.log_id for log in (live, *backups)}, destroyed

    def _store_tails(self, connection: Connection, change: Change) -> None:
        if not (change.tails or change.drop_tails):
            return
        tails = {tail_name(tail): tail for tail in change.tails}
        saved = {name for (name,) in connection.rows(statements.TAIL_NAMES, key=self._key)}
        if saved.intersection(change.drop_tails):  # A session's tails are erased together, so the others are put back.
            for name in saved.difference(change.drop_tails):
                tails[name] = connection.rows(statements.TAIL, key=self._key, tail=name)[0][0]
            connection.destroy_tails(self._key)
            saved.clear()
        for name in tails.keys() - saved:
            connection.execute(statements.ADD_TAIL, session_key=self._key, name=name, data=tails[name])


def _header_row(start: Position, header_line: bytes, inspection: Inspection) -> dict[str, Any]:
    header = inspection.header
    parent = header.subagent_of if header else None
    return {
        "log_id": start.log_id,
        "version": inspection.version,
        "created_at": header and header.created_at,
        "cwd": header and optional_text(header.cwd),
        "parent_session": header and optional_text(header.parent_session),
        "is_seeded": header and int(header.is_seeded),
        "origin": header and header.origin,
        "delegation_depth": header and header.delegation_depth,
        "agent_preset": header and optional_text(header.agent_preset),
        "subagent_of_key": None if parent is None else to_key(parent),
        "line": header_line,
    }


def _destroy(connection: Connection, log_ids: Iterable[int]) -> None:
    for log_id in log_ids:
        connection.destroy_blocks(log_id)
        for statement in (statements.DELETE_CHECKPOINT, statements.DELETE_HEADER, statements.DELETE_LOG):
            connection.execute(statement, log=log_id)


def _staging_lock(stager: str) -> str:
    return f"staging {stager}"


def _changed() -> WriteConflictError:
    return WriteConflictError(
        "the log has changed since it was read, so nothing was written", hint="Open the session again"
    )


def _id_taken() -> SessionExistsError:
    return SessionExistsError("the id is taken", hint="Choose another, or resume the session")


def _batches(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    """Group blocks for staging. There is at least one group, which may be empty."""
    batch: list[Block] = []
    size = 0
    for block in blocks:
        batch.append(block)
        size += len(block.data)
        if size >= _STAGING_BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch
