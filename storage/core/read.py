"""Reading a whole log. Every full read in turnlog goes through `SessionReader.open`."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from turnlog.backends import Backend, Entry, Header, LogReader
from turnlog.backends.contract import children_of
from turnlog.core.manifest import vanished_live_log
from turnlog.core.packing import packed
from turnlog.core.view import scope_of, unscoped
from turnlog.format.chain import CHAIN
from turnlog.format.errors import REFUSALS, CorruptLogError, SessionNotFoundError, error_context
from turnlog.format.event import Event
from turnlog.format.header import BYTE_ORDER_MARK, CURRENT_VERSION, inspect_header
from turnlog.format.restore import Restoration, child_evidence
from turnlog.format.rows import Row
from turnlog.format.step import Child
from turnlog.session import Recovery, Session, TornTail, Validation

logger = logging.getLogger(__name__)

# What a job's listing showed: for an old log's session id and revision, the ids of its subagents.
ListedSubagents = Mapping[tuple[str, str], Sequence[str]]


class OpenLog:
    """One log, open for a single pass with `events`, `rows` or `check`. The properties are known after that pass."""

    def __init__(self, reader: LogReader, restoration: Restoration, children: Sequence[Entry]) -> None:
        self.reader = reader
        self.restoration = restoration
        self.children = children

    def events(self, *, keep_messages: bool = False) -> Iterator[Event]:
        """The events in the current format. A refusal may come after any of them."""
        return self.restoration.events(self.reader.blocks(), keep_messages=keep_messages)

    def rows(self) -> Iterator[Row]:
        """The same as parsed rows, for callers that look into most of them."""
        return (row for row, _ in self.restoration.rows(self.reader.blocks()))

    def check(self) -> None:
        """Read the log only to learn whether it is refused."""
        self.restoration.check(self.reader.blocks())

    @property
    def torn_tail(self) -> TornTail | None:
        size = self.restoration.codec.debris_bytes + len(self.reader.torn_tail)
        return TornTail(size) if size else None

    @property
    def departures(self) -> list[str]:
        """What the log has that the harness would refuse, and that rewriting it removes."""
        return sorted({*self.restoration.departures, *stored_departures(self.reader)})

    @property
    def needs_rewriting(self) -> bool:
        """Whether the log must be replaced before anything is appended to it."""
        codec = self.restoration.codec
        return bool(codec.version < CURRENT_VERSION or codec.debris_bytes or self.departures)


def stored_departures(reader: LogReader) -> Iterator[str]:
    """The departures that lie in the storage or the header line, and not in the rows."""
    yield from reader.departures
    if reader.lacks_final_lf:
        yield "a last row without its line feed"
    if reader.header_line.startswith(BYTE_ORDER_MARK):
        yield "a byte-order mark"
    if reader.header_line.count(b"\n") > 1:
        yield "a blank line"


class SessionReader:
    """Reads the sessions of one backend, for a caller that knows these event types of its own."""

    def __init__(self, backend: Backend, event_types: Collection[str], listed: ListedSubagents | None = None) -> None:
        self.backend = backend
        self.event_types = event_types
        self._listed = {} if scope_of(backend) else listed or {}  # One owner's listing may lack some subagents.

    def entry(self, session_id: str) -> Entry:
        """Look a session up, and refuse it if that alone shows that it cannot be read."""
        return self.require_readable(self.backend.stat(session_id))

    def require_readable(self, entry: Entry) -> Entry:
        """Refuse a session whose header is foreign or damaged, that is in the wrong place, or that lost its log."""
        with error_context(entry.id, entry.live.location):
            entry.inspection.require()
            if entry.obstacle:
                raise CorruptLogError(entry.obstacle)
            if error := vanished_live_log(self.backend, entry):
                raise error
        return entry

    def finish_interrupted_change(self, session_id: str) -> bool:
        """Complete a change that a crash left half done, which any claim does. Returns whether there was one."""
        if is_unfinished := self.backend.stat(session_id).unfinished is not None:
            self.backend.claim(session_id).release()
        return is_unfinished

    @contextmanager
    def open(self, session_id: str, *, validate: bool = True) -> Iterator[OpenLog]:
        """Open the live log, unless `entry` refuses the session."""
        with self.open_log(self.entry(session_id), None, validate=validate) as log:
            yield log

    @contextmanager
    def open_log(
        self, entry: Entry, backup: str | None, *, validate: bool = True, with_subagents: bool = True
    ) -> Iterator[OpenLog]:
        """Open a backup by name, or with None the live log, of a session that the caller has looked up.

        Converting an old log adds a list of its subagents at the end, unless `with_subagents` is false.
        """
        with self.backend.read(entry.id, backup=backup) as reader, error_context(entry.id, reader.log.location):
            header = inspect_header(reader.header_line).require()  # The backend has too, if it keeps the contract.
            children = self.children(entry) if with_subagents and CHAIN.needs_children(header.version) else ()
            yield OpenLog(reader, self.restoration(header, children, validate=validate), children)

    def check(self, session_id: str) -> OpenLog:
        """Read the live log through with every rule on, for the verdict and for what is known of it afterwards."""
        with self.open(session_id) as log:
            log.check()
        return log

    def read(self, session_id: str, recovery: Recovery = "recoverable", validation: Validation = "current") -> Session:
        """The whole session in memory. See `Store.read`."""
        if recovery not in ("recoverable", "strict") or validation not in ("current", "transformed"):
            raise ValueError("recovery is 'recoverable' or 'strict', and validation is 'current' or 'transformed'")
        with self.open(session_id, validate=validation == "current") as log:
            events = tuple(packed(log.events(keep_messages=True), log.reader))
            torn_tail = self.torn_tail(session_id, log)
            if torn_tail and recovery == "strict":
                raise CorruptLogError(
                    f"after {len(events)} events it has a torn tail of {torn_tail.size} bytes",
                    hint="Read it as recoverable, or resume it, which saves the tail and cuts it off",
                )
        restoration = log.restoration
        return Session(
            header=restoration.header,
            seed_length=restoration.seed_length,
            events=events,
            stored_version=restoration.codec.version,
            location=log.reader.log.location,
            torn_tail=torn_tail,
            _surface=restoration.validator.surface if validation == "current" else None,
        )

    def restoration(self, header: Header, children: Sequence[Entry], *, validate: bool = True) -> Restoration:
        """What turns the rows of a log with this header and these subagents into events."""
        return Restoration(header, self.evidence(children), self.event_types, validate=validate)

    def torn_tail(self, session_id: str, log: OpenLog) -> TornTail | None:
        """The torn tail of a log that was read without the lock. A batch that is still being written is none."""
        return None if log.torn_tail and self.is_being_written(session_id, log.reader.log.revision) else log.torn_tail

    def is_being_written(self, session_id: str, revision: str) -> bool:
        """Whether a writer has the session, or has changed it since that revision."""
        # In this order, since a writer may finish and leave between the two.
        is_claimed = self.backend.folder is not None and self.backend.folder.is_claimed(session_id)
        return is_claimed or self.backend.stat(session_id).live.revision != revision

    def children(self, entry: Entry) -> Sequence[Entry]:
        """The session's subagents as they are now. They name it by the id in its header.

        They are looked for in the whole store, since an old log must convert to the same events in every scope.
        """
        parent = entry.inspection.header.id if entry.inspection.header else entry.id
        # A log that has grown since a job's listing may have started more.
        listed = self._listed.get((parent, entry.live.revision))
        if listed is None:
            return children_of(unscoped(self.backend), parent)
        entries = []
        for child_id in listed:
            with suppress(SessionNotFoundError):
                entries.append(self.backend.stat(child_id))
        return entries

    def evidence(self, children: Sequence[Entry]) -> list[Child]:
        """What each subagent's log says about it, which converting an old parent needs."""
        found: dict[str, Child] = {}
        # A stray copy of a child must not outweigh the child.
        for entry in sorted(children, key=lambda entry: entry.obstacle is not None):
            header = entry.inspection.header
            if header is None or header.id in found:
                continue
            try:
                with unscoped(self.backend).read(entry.id) as reader:
                    found[header.id] = child_evidence(reader.header, reader.blocks(), self.event_types)
            except REFUSALS as error:
                logger.info("the subagent %r is listed as unknown: %s", header.id, type(error).__name__)
                found[header.id] = Child(header.id, header.created_at)
            except SessionNotFoundError:
                continue
        return list(found.values())
