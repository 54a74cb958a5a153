"""The coordinator: everything that a caller does with one store goes through here."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, Self

import msgspec

from turnlog.backends import Header, open_backend
from turnlog.config import Location, Settings, resolve
from turnlog.conversation.mappings import registered_types
from turnlog.core import delete, fork, move, rewrite
from turnlog.core.append import AppendState, now
from turnlog.core.appender import Appender
from turnlog.core.history import backups
from turnlog.core.history.backups import Backup, Backups
from turnlog.core.read import SessionReader
from turnlog.core.repair import Repair, Request
from turnlog.core.staging import create_session
from turnlog.core.subagents import Family
from turnlog.format.current import Draft, encode, resume_rows
from turnlog.format.errors import (
    ConfigError,
    InvalidEventError,
    SessionExistsError,
    SessionNotFoundError,
    error_context,
)
from turnlog.format.event import Event
from turnlog.format.header import inspect_header
from turnlog.session import Recovery, Session, SessionInfo, Validation
from turnlog.writer import Writer

# Inside `Store`, the name `list` is its method.
_List = list


def open(location: Location = None, *, event_types: Iterable[str] = ()) -> "Store":
    """Open a store by URL, path, mapping or `@name`; with none, the configured default. Touches nothing yet.

    `event_types` are the caller's own required event types, which other readers will refuse.
    """
    settings = resolve(location)
    if isinstance(event_types, str):
        raise ConfigError("event_types is a collection of type names, not one name")
    return Store(msgspec.structs.replace(settings, event_types=settings.event_types.union(event_types)))


class Store:
    """The sessions at one location. Threads may share it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.backend = open_backend(settings.url, settings.options)
        self.logs = SessionReader(self.backend, settings.event_types | registered_types())
        self.appender = Appender(self.logs)
        self._writers: weakref.WeakSet[Writer] = weakref.WeakSet()
        self._mutex = threading.Lock()

    @property
    def location(self) -> str:
        return self.backend.location

    def exists(self) -> bool:
        """A store comes into being at its first write. Until then, reading from it is a `ConfigError`."""
        return self.backend.exists()

    def list(self) -> _List[SessionInfo]:
        """Every session by id, the unreadable ones too. Reads header lines only."""
        return sorted(map(SessionInfo.of, self.backend.list()), key=lambda info: info.id)

    def stat(self, session_id: str) -> SessionInfo:
        return SessionInfo.of(self.backend.stat(self._id(session_id)))

    def read(
        self, session_id: str, *, recovery: Recovery = "recoverable", validation: Validation = "current"
    ) -> Session:
        """The whole session as v4. Never writes, and never waits for a writer.

        `strict` also refuses a torn tail. `transformed` leaves out the v4 rules, to look into a log that breaks one.
        """
        return self.logs.read(self._id(session_id), recovery, validation)

    def events(self, session_id: str, start: int = 0) -> Iterator[Event]:
        """The events of `read` from seq `start` on, without holding the log. A refusal may come at any point."""
        self.logs.entry(self._id(session_id))
        return self._events(session_id, start)

    def create(
        self,
        session_id: str | None = None,
        *,
        cwd: str | os.PathLike[str] | None = None,
        parent_session: str | None = None,
        origin: str | None = None,
        delegation_depth: int = 0,
        agent_preset: str | None = None,
        created_at: int | None = None,
        exist_ok: bool = False,
    ) -> Writer:
        """Start an empty session, under a new random id unless one is given.

        With `exist_ok`, a session that is already there is resumed as it is, whatever the other arguments say.
        """
        header = self._new_header(
            session_id,
            cwd=os.fspath(cwd) if isinstance(cwd, os.PathLike) else cwd,
            parent_session=parent_session,
            origin=origin,
            delegation_depth=delegation_depth,
            agent_preset=agent_preset,
            created_at=now() if created_at is None else created_at,
        )
        if not exist_ok:
            return self._create(header)
        with suppress(SessionNotFoundError, ConfigError):  # The second means that the store itself is still to be made.
            return self.resume(header.id)
        with suppress(SessionExistsError):  # Another writer has just made it.
            return self._create(header)
        return self.resume(header.id)

    def _create(self, header: Header) -> Writer:
        with error_context(header.id, self.location), ExitStack() as on_error:
            claim = on_error.enter_context(self.backend.claim(header.id, creating=header))
            staged = create_session(claim, header, (), self.logs.event_types)
            on_error.pop_all()
        return self._adopt(Writer(claim, AppendState(self.logs, staged.validator, staged.log.revision), self.location))

    def resume(self, session_id: str) -> Writer:
        """Go on with a session: upgrade it if it is old, cut off a torn tail, and close an interrupted turn."""
        self.logs.entry(self._id(session_id))  # A foreign log is refused before even a lock is left beside it.
        with error_context(session_id, self.location), ExitStack() as on_error:
            claim = on_error.enter_context(self.backend.claim(session_id))
            tip = AppendState.prepare(self.logs, claim, session_id)
            tip.append_lines(claim, [encode(row) for row in resume_rows(tip.validator, now())])
            on_error.pop_all()
        return self._adopt(Writer(claim, tip, self.location))

    def append(self, session_id: str, events: Iterable[Draft], *, at: int) -> _List[Event]:
        """Add one batch if the log has exactly `at` events, or raise `WriteConflictError`. Holds no lock afterwards."""
        return self.appender.append(self._id(session_id), events, at)

    def fork(
        self, session_id: str, at: int | None = None, child_id: str | None = None, *, before: str | None = None
    ) -> Session:
        """Make a session that inherits seqs 0 to `at`, by default up to the end of the last finished turn.

        With `before`, the id of a message, it inherits all that came before that message. That is how to edit one.
        """
        source = self.read(session_id)
        members = {"cwd": source.header.cwd, "parent_session": session_id, "is_seeded": True, "created_at": now()}
        header = self._new_header(child_id, **members)
        fork.fork(self.logs, source, at, header, before)
        return self.read(header.id)

    def upgrade(self, session_id: str) -> bool:
        """Store an old log as v4, keeping the original as a backup. False if there was nothing to do."""
        return rewrite.upgrade(self.logs, self._id(session_id))

    def repair(
        self, session_id: str, *, apply: bool = False, ignore_types: Iterable[str] = (), salvage: bool = False
    ) -> Repair:
        """Find all the session's faults. With `apply`, mend them if each has a safe repair, keeping the original.

        `ignore_types` are globs for unknown event types that the session makes sense without. With `salvage`, the
        sound beginning of a log that cannot be mended becomes a new session.
        """
        from turnlog.core.repair.apply import repair

        return repair(self.logs, self._id(session_id), None, Request.of(apply, ignore_types, salvage))

    def backups(self, session_id: str) -> _List[Backup]:
        """The logs that the live one has replaced, oldest first."""
        return Backups(self.backend, self.backend.stat(self._id(session_id))).described()

    def rollback(self, session_id: str, to: str | None = None, *, force: bool = False) -> Backup:
        """Make a backup live again, the latest unless one is named. The log that it displaces becomes a backup."""
        return backups.roll_back(self.logs, self._id(session_id), to, force)

    def move(self, session_id: str, cwd: str) -> bool:
        """Give the session another project, keeping the original as a backup. False if it is already there."""
        move.require_cwd(cwd)
        return move.move(self.logs, self._id(session_id), None, cwd)

    def delete(self, session_id: str) -> _List[str]:
        """Destroy a session with its backups and its subagents, but not its forks. Returns the ids."""
        doomed = Family(self.backend.list()).with_descendants([self._id(session_id)])
        return [*delete.delete(self.backend, session_id, doomed[1:])][::-1]

    def close(self) -> None:
        """Also closes the writers that are still open."""
        with self._mutex:
            writers = _List(self._writers)
        for writer in writers:
            writer.close()
        self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Store({self.location!r})"

    def _events(self, session_id: str, start: int) -> Iterator[Event]:
        with self.logs.open(session_id) as log:
            yield from (event for event in log.restoration.events(log.reader.blocks()) if event.seq >= start)

    def _adopt(self, writer: Writer) -> Writer:
        with self._mutex:
            self._writers.add(writer)
        return writer

    def _id(self, session_id: str) -> str:
        if not isinstance(session_id, str) or not session_id:
            raise SessionNotFoundError(f"{session_id!r} is not a session's id", location=self.location)
        return session_id

    def _new_header(self, session_id: str | None, **members: Any) -> Header:
        if session_id is None:
            from uuid import uuid4

            session_id = f"session-{uuid4()}"
        try:
            found = inspect_header(Header(id=session_id, **members).to_line())
        except TypeError as error:
            raise InvalidEventError(f"no session was created: {error}", location=self.location) from None
        if found.header is None:
            raise InvalidEventError(f"no session was created: {found.finding}", location=self.location)
        return found.header
