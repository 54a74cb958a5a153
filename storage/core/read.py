"""Opening a stored log for restoring, with the evidence about its subagents that an old one needs."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from turnlog.backends import Backend, Entry, Header, LogReader
from turnlog.format.chain import CHAIN
from turnlog.format.errors import CorruptLogError, SessionNotFoundError, UnsupportedFormatError, error_context
from turnlog.format.header import BYTE_ORDER_MARK, inspect_header
from turnlog.format.restore import Restoration, child_evidence
from turnlog.format.step import Child
from turnlog.session import Recovery, Session, TornTail, Validation

_log = logging.getLogger(__name__)

REFUSALS = (UnsupportedFormatError, CorruptLogError)

# The ids of a session's subagents, where a job has looked them up for all its sessions at once. None: look them up.
ChildIds = Sequence[str] | None


class OpenLog:
    """A log about to be restored. The properties are known once its blocks have gone through `restoration`."""

    def __init__(self, reader: LogReader, restoration: Restoration, children: Sequence[Entry]) -> None:
        self.reader = reader
        self.restoration = restoration
        self.children = children

    @property
    def torn_tail(self) -> TornTail | None:
        size = self.restoration.codec.debris_bytes + len(self.reader.torn_tail)
        return TornTail(size) if size else None

    @property
    def departures(self) -> list[str]:
        """What the log has that the harness would refuse, and that rewriting it as v4 removes."""
        return sorted({*self.restoration.departures, *stored_departures(self.reader)})


def stored_departures(reader: LogReader) -> Iterator[str]:
    yield from reader.quirks
    if reader.header_line.startswith(BYTE_ORDER_MARK):
        yield "a byte-order mark"
    if reader.header_line.count(b"\n") > 1:
        yield "a blank line"


def require_readable(entry: Entry) -> None:
    with error_context(entry.id, entry.live.location):
        entry.inspection.require()
        if entry.misplaced:
            raise CorruptLogError(entry.misplaced)


class SessionReader:
    """The logs of one backend, as a caller with these event types reads them."""

    def __init__(self, backend: Backend, event_types: Collection[str]) -> None:
        self.backend = backend
        self.event_types = event_types

    def entry(self, session_id: str) -> Entry:
        """The session's entry, if its header and its place let it be read."""
        require_readable(entry := self.backend.stat(session_id))
        return entry

    @contextmanager
    def open(
        self, session_id: str, child_ids: ChildIds = None, *, backup: str | None = None, validate: bool = True
    ) -> Iterator[OpenLog]:
        """Whoever calls this has asked for the `entry`, or means to read a misplaced log."""
        with self.backend.read(session_id, backup=backup) as reader, error_context(session_id, reader.log.location):
            header = inspect_header(reader.header_line).require()  # The backend has too, if it keeps the contract.
            children = self.children(session_id, child_ids) if CHAIN.needs_children(header.version) else ()
            yield OpenLog(reader, self.restoration(header, children, validate=validate), children)

    def check(self, session_id: str, child_ids: ChildIds = None) -> OpenLog:
        """Read the live log through with every rule on, for the verdict and for what is known of it afterwards."""
        with self.open(session_id, child_ids) as log:
            log.restoration.check(log.reader.blocks())
        return log

    def restoration(self, header: Header, children: Sequence[Entry], *, validate: bool = True) -> Restoration:
        return Restoration(header, self.evidence(children), self.event_types, validate=validate)

    def read(self, session_id: str, recovery: Recovery = "recoverable", validation: Validation = "current") -> Session:
        if recovery not in ("recoverable", "strict") or validation not in ("current", "transformed"):
            raise ValueError("recovery is 'recoverable' or 'strict', and validation is 'current' or 'transformed'")
        self.entry(session_id)
        with self.open(session_id, validate=validation == "current") as log:
            restoration, stored = log.restoration, log.reader.log
            events = tuple(restoration.events(log.reader.blocks(), keep_messages=True))
            torn_tail = self.torn_tail(session_id, log)
            if torn_tail and recovery == "strict":
                raise CorruptLogError(
                    f"after {len(events)} events it has a torn tail of {torn_tail.size} bytes. "
                    "Read it as recoverable, or resume it, which saves the tail and cuts it off"
                )
        surface = restoration.validator.surface if validation == "current" else None
        version = restoration.codec.version
        return Session(
            restoration.header, restoration.seed_length, events, version, stored.location, torn_tail, surface
        )

    def torn_tail(self, session_id: str, log: OpenLog) -> TornTail | None:
        """For a reader without the lock, of a log that it has read through."""
        return None if log.torn_tail and self.is_being_written(session_id, log.reader.log.revision) else log.torn_tail

    def is_being_written(self, session_id: str, revision: str) -> bool:
        """If so, an unfinished end at that revision is no torn tail, but a batch that its writer was still at."""
        # In this order, since a writer may finish and leave between the two.
        return self.backend.is_claimed(session_id) or self.backend.stat(session_id).live.revision != revision

    def children(self, session_id: str, child_ids: ChildIds = None) -> Sequence[Entry]:
        if child_ids is None:
            return self.backend.children(session_id)
        entries = []
        for child_id in child_ids:
            with suppress(SessionNotFoundError):
                entries.append(self.backend.stat(child_id))
        return entries

    def evidence(self, children: Sequence[Entry]) -> list[Child]:
        found: dict[str, Child] = {}
        # A stray copy of a child must not outweigh the child.
        for entry in sorted(children, key=lambda entry: entry.misplaced is not None):
            header = entry.inspection.header
            if header is None or header.id in found:
                continue
            try:
                with self.backend.read(entry.id) as reader:
                    found[header.id] = child_evidence(reader.header, reader.blocks(), self.event_types)
            except REFUSALS as error:
                _log.info("the subagent %r is listed as unknown: %s", header.id, type(error).__name__)
                found[header.id] = Child(header.id, header.created_at)
            except SessionNotFoundError:
                continue
        return list(found.values())
