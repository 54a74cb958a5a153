"""Writing one session. An append, a commit and a delete are one transaction each.

Every write first compares the log with what the writer last saw, so it is safe even where there are no locks.
"""

import logging
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Self

from turnlog.backends.contract import LabelledClaim
from turnlog.backends.reader import LogReader
from turnlog.backends.records import Change, StoredLog
from turnlog.backends.sql import statements
from turnlog.backends.sql.attachments import MARK_INDEXED
from turnlog.backends.sql.blocks import Block, Position, pack
from turnlog.backends.sql.commit import destroy_logs, store_tails, switch_logs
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
from turnlog.backends.sql.staging import Staging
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
        self.staging = Staging(database, locks)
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
            self.staging.prepare()
        inspection = inspect_header(header_line)
        position = Position.start(secrets.randbits(63), header_line)
        self.staging.log_ids.add(position.log_id)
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
                kept, destroyed = switch_logs(connection, self._key, change)
                store_tails(connection, self._key, change)
                has_removed_label = bool(change.labels) and change_labels(connection, self._session_id, change.labels)
            self._last_seen = Position.parse(change.live.revision if change.live else change.expected or "")
            self.staging.note_committed(kept)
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
                destroy_logs(connection, [log[0] for log in logs])
                connection.destroy_tails(self._key)
                connection.execute(statements.DELETE_LABELS, key=self._key)
                connection.execute(MARK_INDEXED, key=self._key)
                connection.execute(statements.DELETE_SESSION, key=self._key)
            self.staging.log_ids.clear()
            self._database.erase_deleted()

    def release(self) -> None:
        self._context.refusal = "the writer is closed"
        try:
            self.staging.discard()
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
            "staged_by": self.staging.stager,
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
