"""The store: everything that a caller does with the sessions at one location."""

import copy
import logging
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any, Self, TypeVar

import msgspec

from turnlog.backends import ActivityQuery, open_backend
from turnlog.backends.contract import children_of, create_store
from turnlog.config import Location, Settings, resolve
from turnlog.conversation import Message, TranscriptMessage
from turnlog.conversation.batch import now
from turnlog.conversation.mappings import registered_types
from turnlog.core import attachments, unjudged
from turnlog.core.find import summaries
from turnlog.core.follow import messages
from turnlog.core.follow.cache import StateCache
from turnlog.core.follow.cursor import Cursor
from turnlog.core.follow.notifier import Notifier
from turnlog.core.follow.state import LogState
from turnlog.core.history.backups import Backups
from turnlog.core.homes import Homes
from turnlog.core.labels import check_labels, check_within_scope, narrowed_scope, require_labels
from turnlog.core.read import SessionReader
from turnlog.core.repair import Repair, Request
from turnlog.core.scope.attachments import KnownDigests
from turnlog.core.scope.backend import ScopedBackend
from turnlog.core.view import unscoped
from turnlog.core.write import delete, fork, move, opening, rewrite
from turnlog.core.write.appender import Appender
from turnlog.core.write.headers import header_from_dict, new_header
from turnlog.core.write.raw import RawWriter
from turnlog.core.write.rollback import roll_back
from turnlog.filter import Filter
from turnlog.format.current import Draft
from turnlog.format.errors import (
    BackendError,
    ConfigError,
    SessionNotFoundError,
    error_context,
)
from turnlog.format.event import Event
from turnlog.session import Backup, Recovery, Session, SessionInfo, Summary, Validation
from turnlog.writer import Writer

logger = logging.getLogger(__name__)

# Inside `Store`, the name `list` is its method.
_List = list
_Writer = TypeVar("_Writer", Writer, RawWriter)


def open(location: Location = None, *, event_types: Iterable[str] = ()) -> "Store":
    """Open a store by URL, path, mapping or `@name`; with none, the configured default. Touches nothing yet.

    `event_types` are the caller's own required event types, which other readers will refuse.
    """
    settings = resolve(location)
    if isinstance(event_types, str):
        raise ConfigError("event_types is a collection of type names, not one name")
    return Store(msgspec.structs.replace(settings, event_types=settings.event_types.union(event_types)))


class _Identity:
    """The same object for a store and all that are scoped from it. A cache may refer to it weakly."""


class Store:
    """The sessions at one location. Threads may share it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.identity = _Identity()
        self._parent: Store | None = None  # The store whose `scoped` gave this one.
        self._known_digests = KnownDigests()
        self._backend = open_backend(settings.url, settings.options)
        self._notifier = Notifier(self._backend)
        if settings.scope:
            self._backend = ScopedBackend(self._backend, settings.scope, self._known_digests)
        self._sessions = SessionReader(self._backend, settings.event_types | registered_types())
        self._cache = StateCache(self._sessions)
        self._appender = Appender(self._cache)
        self._writers: weakref.WeakSet[Writer | RawWriter] = weakref.WeakSet()
        self._mutex = threading.Lock()
        self._is_closed = False

    def scoped(self, labels: Mapping[str, str]) -> Self:
        """A store with the same calls that has only the sessions with these labels, and gives them to all it makes.

        It shares this store's connections and memory, so make one for each request. It needs no closing.
        """
        scope = narrowed_scope(self.scope, labels)
        view = copy.copy(self)
        view.settings = msgspec.structs.replace(self.settings, scope=scope)
        view._parent, view._writers = self, weakref.WeakSet()
        view._backend = ScopedBackend(unscoped(self._backend), scope, self._known_digests)
        view._sessions = SessionReader(view._backend, self._sessions.event_types)
        view._cache = self._cache.over(view._sessions)
        view._appender = self._appender.over(view._cache)
        return view

    @property
    def scope(self) -> dict[str, str]:
        """The labels that were given to `scoped`. A whole store has none."""
        return dict(self.settings.scope)

    @property
    def location(self) -> str:
        """Where the store is, without any password."""
        return self._backend.location

    @property
    def is_read_only(self) -> bool:
        """Whether it is a kind of store that can only be read, such as a single log file or an export zip."""
        return self._backend.access.is_read_only

    def main_session(self) -> str | None:
        """The id of the session in a single log file, or of the main one in an export. None for any other store."""
        return index.main_session() if (index := self._backend.index) else None

    @property
    def is_sessions_folder(self) -> bool:
        """Whether the store is a folder that the harness can open as it is."""
        return self._backend.folder is not None

    def exists(self) -> bool:
        """Whether anything has been written here yet. Until then, reading from it is a `ConfigError`."""
        return self._backend.exists()

    def list(self, *, prefix: str = "") -> _List[SessionInfo]:
        """Every session whose id begins with `prefix`, by id, the unreadable ones too. Reads header lines only."""
        index = self._backend.index
        found = index.candidates(ActivityQuery(id_prefix=prefix)) if index and prefix else None
        entries = (entry for entry in (self._backend.list() if found is None else found) if entry.id.startswith(prefix))
        return sorted(map(SessionInfo.of, entries), key=lambda info: info.id)

    def totals(self) -> tuple[int, int] | None:
        """The number of sessions and their size with backups, where a database can tell. Otherwise None: use `list`."""
        return index.totals() if (index := self._backend.index) else None

    def stat(self, session_id: str) -> SessionInfo:
        """What `list` gives for one session."""
        return SessionInfo.of(self._backend.stat(self._id(session_id)))

    def subagents(self, session_id: str) -> _List[SessionInfo]:
        """What `list` gives for the direct subagents of a session, which need not exist itself."""
        return sorted(map(SessionInfo.of, children_of(self._backend, self._id(session_id))), key=lambda info: info.id)

    def read(
        self, session_id: str, *, recovery: Recovery = "recoverable", validation: Validation = "current"
    ) -> Session:
        """The whole session as v4. Never writes, and never waits for a writer.

        `strict` also refuses a torn tail. `transformed` leaves out the v4 rules, to look into a log that breaks one.
        """
        return self._sessions.read(self._id(session_id), recovery, validation)

    def messages(self, session_id: str, *, last: int | None = None, before: str | None = None) -> _List[Message]:
        """What the model sees: all of it, or the `last` messages, counted back from the one whose id is `before`.

        It gives a few more than `last` where a tool result would otherwise be cut off from its call.
        """
        return messages.messages(self._cache, self._id(session_id), last, before)

    def transcript(
        self, session_id: str, *, last: int | None = None, before: str | None = None
    ) -> _List[TranscriptMessage]:
        """What the user saw: the messages of people, the model and tools, with `seq` and `time`. Paged as `messages`.

        It has what a compaction replaced, and `incomplete` answers, but no prompt, no summary and nothing taken back.
        """
        return messages.transcript(self._cache, self._id(session_id), last, before)

    def events(self, session_id: str, start: int = 0) -> Iterator[Event]:
        """The events of `read` from seq `start` on, without holding the log. A refusal may come at any point."""
        return self.cursor(session_id, start).read()

    def watch(self, session_id: str, start: int = 0) -> Iterator[Event]:
        """The events from seq `start` on, and then each new one as any process appends it. It never ends by itself.

        Raises `WriteConflictError` if the log is replaced, and `SessionNotFoundError` if the session is deleted.
        """
        return self._notifier.follow(self.cursor(session_id, start))

    def cursor(self, session_id: str, start: int | None = None) -> Cursor:
        """A place in the session's events, at seq `start` or else at the end, from which to read on or look back."""
        return Cursor(self._cache, self._id(session_id), start)

    def find(
        self, where: Filter | None = None, *, limit: int | None = None, after: str | None = None
    ) -> _List[Summary]:
        """The sessions that match, the most recently active first.

        For the next page, pass the last one's `cursor` as `after`.
        """
        return summaries.find(self._cache, where, limit, after)

    def summary(self, session_id: str) -> Summary:
        """What `find` gives for one session."""
        return summaries.summary(self._cache, self._id(session_id))

    def label(self, session_id: str, labels: Mapping[str, str | None]) -> None:
        """Set labels on a session, and remove those whose value is None. It works while a writer has the session."""
        self.require_open()
        check_labels(labels)
        with error_context(self._id(session_id), self.location):
            require_labels(self._backend).change(session_id, labels)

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
        labels: Mapping[str, str] | None = None,
        exist_ok: bool = False,
    ) -> Writer:
        """Start an empty session, under a new random id unless one is given.

        With `exist_ok`, a session that is already there is resumed as it is, whatever the other arguments say.
        """
        self.require_open()
        check_labels({} if labels is None else labels)
        check_within_scope(labels or {}, self.settings.scope)
        header = new_header(
            self.location,
            session_id,
            cwd=os.fspath(cwd) if isinstance(cwd, os.PathLike) else cwd,
            parent_session=parent_session,
            origin=origin,
            delegation_depth=delegation_depth,
            agent_preset=agent_preset,
            created_at=now() if created_at is None else created_at,
        )
        start = opening.resume_or_create if exist_ok else opening.create
        return self._adopt(Writer(start(self._cache, header, labels or {})))

    def _create_store(self) -> None:
        """Bring the store into being without a session, for another process that is about to read it."""
        create_store(self._backend)

    def resume(self, session_id: str) -> Writer:
        """Go on with a session: upgrade it if it is old, cut off a torn tail, and close an interrupted turn."""
        self.require_open()
        return self._adopt(Writer(opening.resume(self._cache, self._id(session_id))))

    def append(self, session_id: str, events: Iterable[Draft], *, at: int | Cursor) -> _List[Event]:
        """Add one batch if the log has exactly `at` events, or raise `WriteConflictError`. Holds no lock afterwards.

        `at` may also be a cursor at the end of the log, which must then be as the cursor saw it. The cursor moves on.
        """
        self.require_open()
        return self._appender.append(self._id(session_id), events, at)

    def create_raw(self, header: Mapping[str, Any]) -> RawWriter:
        """Lock a new session for a harness that makes its own rows. It is stored with the writer's first batch.

        `header` is shaped like `Header.to_dict()`, and may leave out `delegationDepth`.
        """
        self.require_open()
        checked = header_from_dict(self.location, header)
        with error_context(checked.id, self.location):
            claim = self._backend.claim(checked.id, creating=checked)
        return self._adopt(RawWriter(self._cache, claim, LogState(self._sessions, checked)))

    def open_raw(
        self, session_id: str, *, on_event: Callable[[Event], object] | None = None, strict: bool = True
    ) -> RawWriter:
        """Lock a session for a harness that makes its own rows. Like `resume`, but it adds no event.

        `on_event` is given every stored event, in the pass that checks them. Without `strict`, a current log that
        reading refuses is opened too, for a harness that judges its own logs. `refusal` then has the error.
        """
        self.require_open()
        self._sessions.entry(self._id(session_id))  # A foreign log is refused before even a lock is left beside it.
        with error_context(session_id, self.location), ExitStack() as on_error:
            claim = on_error.enter_context(self._backend.claim(session_id))
            writer = RawWriter.open(self._cache, claim, session_id, on_event, strict)
            on_error.pop_all()
        return self._adopt(writer)

    def read_raw(self, session_id: str) -> Iterator[Event]:
        """The rows of a current log as they are stored, for such a harness. Only their envelope and seq are checked."""
        self.require_open()
        return unjudged.read_raw(self._sessions, self._id(session_id))

    def fork(
        self, session_id: str, at: int | None = None, child_id: str | None = None, *, before: str | None = None
    ) -> Session:
        """Make a session that inherits seqs 0 to `at`, by default up to the end of the last finished turn.

        With `before`, the id of a message, it inherits all that came before that message. That is how to edit one.
        """
        self.require_open()
        return fork.fork(self._cache, self._id(session_id), at, before, child_id)

    def upgrade(self, session_id: str) -> bool:
        """Store an old log as v4, keeping the original as a backup. False if there was nothing to do."""
        self.require_open()
        return rewrite.upgrade(self._sessions, self._id(session_id))

    def repair(
        self, session_id: str, *, apply: bool = False, ignore_types: Iterable[str] = (), salvage: bool = False
    ) -> Repair:
        """Find all the session's faults. With `apply`, mend them if each has a safe repair, keeping the original.

        `ignore_types` are globs for unknown event types that the session makes sense without. With `salvage`, the
        sound beginning of a log that cannot be mended becomes a new session.
        """
        from turnlog.core.repair.apply import repair

        self.require_open()
        return repair(self._sessions, self._id(session_id), Request.of(apply, ignore_types, salvage))

    def backups(self, session_id: str) -> _List[Backup]:
        """The logs that the live one has replaced, oldest first."""
        return Backups(self._sessions, self._backend.stat(self._id(session_id))).described()

    def rollback(self, session_id: str, to: str | None = None, *, force: bool = False) -> Backup:
        """Make a backup live again, the latest unless one is named. The log that it displaces becomes a backup."""
        self.require_open()
        return roll_back(self._sessions, self._id(session_id), to, force)

    def move(self, session_id: str, cwd: str | os.PathLike[str]) -> bool:
        """Give the session and its subagents another project, keeping the originals as backups.

        Returns False if they were all there already.
        """
        self.require_open()
        project = move.project_path(cwd)
        return move.move_with_subagents(self._sessions, self._id(session_id), project)

    def delete(self, session_id: str) -> _List[str]:
        """Destroy a session, its backups, subagents and unshared attachments, but not its forks. Returns the ids."""
        self.require_open()
        deleted = delete.delete_with_subagents(self._cache, self._id(session_id))
        homes = Homes(self._backend, self.settings)
        if obstacle := homes.clear_caches():
            logger.warning("the harness's home keeps the attachments of %r: %s", session_id, obstacle)
        for settings in homes.copies:
            with Store(settings) as copy:
                for each in deleted:
                    with suppress(SessionNotFoundError):
                        copy.delete(each)
        return deleted[::-1]

    def attach(
        self, session_id: str, content: attachments.Source, *, name: str | None = None, as_file: bool = False
    ) -> dict[str, Any]:
        """Store an image or a file for a session, and return the content block to put in one of its messages.

        `content` is bytes, a `Path` or a binary file. PNG, JPEG, WebP and GIF make an image block, unless `as_file`.
        """
        self.require_open()
        self._sessions.entry(self._id(session_id))
        with error_context(session_id, self.location):
            return attachments.attach(self._backend, session_id, content, name, as_file)

    def read_attachment(self, block: Mapping[str, Any]) -> bytes:
        """The content that an image or file block refers to, checked against its hash."""
        return self._cache.images.read(block, lambda: b"".join(self.stream_attachment(block)))

    def stream_attachment(self, block: Mapping[str, Any]) -> Generator[bytes, None, None]:
        """The same in chunks. If the content is damaged, `CorruptLogError` comes after the last of them."""
        with error_context(None, self.location):
            yield from attachments.read_checked(self._backend, attachments.require_reference(block))

    def fetch_attachments(
        self, session_id: str, rows: bytes, *, source: "Store", only_missing: bool = False
    ) -> _List[str]:
        """Bring the images and files that these JSON lines refer to from another store, before the lines are appended.

        Returns what is wrong with those that could not be brought. With `only_missing`, nothing is written for one
        that is here already and that the session is known to need. That suits a store that serves as a cache.
        """
        self.require_open()
        with error_context(self._id(session_id), self.location):
            return attachments.fetch(source._backend, self._backend, session_id, rows, only_missing=only_missing)

    def close(self) -> None:
        """Close the writers that are still open, and let go of the connections unless they are another store's."""
        with self._mutex:
            self._is_closed = True
            writers = _List(self._writers)
        for writer in writers:
            writer.close()
        if self._parent is None:
            self._notifier.close()
            unscoped(self._backend).close()

    def require_open(self) -> None:
        """Raise if the store has been closed. Whatever writes asks first."""
        if self._is_closed:
            raise BackendError("this store is closed", hint="Open it again to go on", location=self.location)
        if self._parent:
            self._parent.require_open()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Store({self.location!r})"

    def _adopt(self, writer: _Writer) -> _Writer:
        with self._mutex:
            self._writers.add(writer)
        return self._parent._adopt(writer) if self._parent else writer

    def _id(self, session_id: str) -> str:
        if not isinstance(session_id, str) or not session_id:
            raise SessionNotFoundError(f"{session_id!r} is not a session's id", location=self.location)
        return session_id
