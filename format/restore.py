"""Turning a log's stored bytes into checked events: its version's codec, then the steps, then the current rules."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile
from operator import itemgetter
from sys import intern
from typing import Any

from turnlog.format.chain import CHAIN
from turnlog.format.current import Validator, encode, is_known
from turnlog.format.errors import TurnlogError, UnsupportedFormatError
from turnlog.format.event import Event
from turnlog.format.header import CURRENT_VERSION, Header, unlisted_in
from turnlog.format.jsontext import quote
from turnlog.format.rows import END_SEED, Row, is_inherited_marker
from turnlog.format.shapes import Violation, member, objects_in, refusal
from turnlog.format.step import Child, StepContext


class Restoration:
    """Reads one log, of any version, as events of the current version.

    `children` is the evidence about its subagents. It is required if `CHAIN.needs_children` says so for its version.
    """

    def __init__(
        self,
        stored_header: Header,
        children: Sequence[Child] | None = None,
        event_types: Collection[str] = (),
        *,
        validate: bool = True,
    ) -> None:
        if unlisted := unlisted_in(stored_header):
            raise UnsupportedFormatError(unlisted.finding, hint=unlisted.advice)
        self.departures: set[str] = set()  # What we read past that the harness would refuse.
        self.codec = CHAIN.codec(stored_header, self.departures)
        self.header = CHAIN.header(stored_header)
        self.validator = Validator(self.header, event_types)  # Sees no event unless `validate` is set.
        self.seed_length = 0
        self._validate = validate
        self._known_rows = 0
        self._context = StepContext(stored_header.version, children, event_types, self.departures)

    def continue_with(self, validator: Validator, first_seq: int) -> None:
        """Read from `first_seq` on, with a validator that has seen the log up to there or further.

        The rows that it has seen are decoded, but not checked again. Only a current log can be read from mid-log.
        """
        self.validator, self.seed_length = validator, validator.cut or 0
        self._known_rows = validator.next_seq if first_seq < validator.next_seq else 0
        if first_seq:
            self.codec.skip_to(first_seq, validator.cut)

    def events(self, blocks: Iterable[bytes], *, keep_messages: bool = False) -> Iterator[Event]:
        """Yield the log's events. A refusal may come after any of them, even the last.

        With `keep_messages`, the decoded messages stay on the validator's surface, which saves decoding them again.
        That is for a caller that reads the whole log into memory, so the steps also take their rows in batches.
        """
        messages = self.validator.surface.messages = {} if keep_messages else None
        for row, line in self.rows(blocks, batched=keep_messages):
            seq = row["seq"]
            if not line:
                line = encode(row)
                if messages and seq in messages:
                    _copy_texts(messages[seq])
            yield Event(intern(row["type"]), seq, row["time"], line)

    def check(self, blocks: Iterable[bytes]) -> None:
        """Read the log without making events. It raises if the log is refused, and brings `validator` up to date."""
        deque(self.rows(blocks), maxlen=0)

    def rows(self, blocks: Iterable[bytes], *, batched: bool = False) -> Iterator[tuple[Row, bytes]]:
        """Yield each checked row, whose stream may be left empty, with its line. A converted row has no line."""
        rows = self.codec.rows(blocks)
        if self.codec.version < CURRENT_VERSION:
            migrated = CHAIN.migrate(self.codec.header, map(itemgetter(0), rows), self._context, batched=batched)
            rows = ((row, b"") for row in migrated)
        check = self.validator.check if self._validate else self._check_type_only
        if self._known_rows:
            check = self._check_if_new
        row = None
        try:
            for row, line in rows:
                check(row)
                if row["type"] == END_SEED and is_inherited_marker(row):
                    self.seed_length = row["seq"]
                yield row, line
            row = None
            if self._validate:
                self.validator.finish()
        except Violation as violation:
            raise self._refusal(row, violation) from None

    def _check_if_new(self, row: Row) -> None:
        if row["seq"] >= self._known_rows:
            self.validator.check(row)

    def _check_type_only(self, row: Row) -> None:
        is_known(row, self.validator.event_types)

    def _refusal(self, row: Row | None, violation: Violation) -> TurnlogError:
        if newer := self.validator.catalog.newer:  # It came first, and may explain whatever followed.
            row, violation = None, newer
        subject = f"the event at seq {row['seq']} ({quote(row['type'])})" if row else "the log"
        is_current = self.codec.version == CURRENT_VERSION
        if not is_current:
            subject = f"taken from v{self.codec.version} to v{CURRENT_VERSION}, {subject}"
        return refusal(violation, subject, f"breaks a rule of format v{CURRENT_VERSION}", is_current=is_current)


def _copy_texts(message: dict[str, Any]) -> None:
    """Save a third of a message's memory: a string that has been encoded holds on to its UTF-8, and a copy does not."""
    for block in objects_in(message["content"]):
        for key, text in block.items():
            if type(text) is str and not text.isascii():
                block[key] = "".join((text, ""))


def child_evidence(header: Header, blocks: Iterable[bytes], event_types: Collection[str] = ()) -> Child:
    """Read a subagent's log for what its parent's step needs to know. It raises if the log is refused.

    An old log is converted only up to the first step that needs evidence itself, so this never reads grandchildren.
    """
    rows: Iterable[Row]
    if not CHAIN.needs_children(header.version):
        restoration = Restoration(header, event_types=event_types)
        rows, departures = map(itemgetter(0), restoration.rows(blocks)), restoration.departures
    else:
        departures = set()
        stored = map(itemgetter(0), CHAIN.codec(header, departures).rows(blocks))
        steps = takewhile(lambda step: not step.needs_children, CHAIN.steps_from(header.version))
        rows = CHAIN.migrate(header, stored, StepContext(header.version, None, event_types, departures), steps)
    own_descriptors: list[Any] = []
    for row in rows:
        if is_inherited_marker(row):
            own_descriptors.clear()
        elif row["type"] == "subagent/descriptor":
            own_descriptors.append(row["data"])
    return Child(header.id, header.created_at, *_description(own_descriptors), departs=bool(departures))


def _description(descriptors: list[Any]) -> tuple[str | None, str | None]:
    """The mode and label of a subagent that has exactly one complete descriptor of its own."""
    data = descriptors[0] if len(descriptors) == 1 else None
    version = member(data, "version")
    if type(version) is not int or version not in (1, 2, 3) or type(member(data, "provider")) is not str:
        return None, None
    mode, label = "continuable" if version == 1 else member(data, "mode"), member(data, "label")
    is_complete = type(label) is str or (mode == "one-shot" and "label" not in descriptors[0])
    return (mode, label) if mode in ("continuable", "one-shot") and is_complete else (None, None)
