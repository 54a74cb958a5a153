"""A session's journal: numbered, immutable records, of which the highest is the session.

Every write, from an append to a delete, is the conditional create of the next number, so all of a session's writers
are put in one order. Old records are pruned, which frees their numbers, and a writer that stalled may then create one
again. Such a *stray* is harmless, for three reasons:

- The highest record is never removed (a delete leaves one that says so), so a stray is never the highest.
- A writer lists the journal after its create, and claims success only if its record is or was the highest.
- A reader never takes a stray for the record that it saw listed. It fetches the record by its tag, if there are tags.
  Otherwise it looks again: the record must still be the highest, or a higher one must have its nonce.

A writer also looks at the journal before it adds to it, since after a restore of the bucket its record would be the
highest. No look shows what happens while its answer and the next request travel. So a look that is less than one round
trip old serves as well as a new one: no restore can have been asked for and carried out since. Readers always look.
"""

import math
import re
import time
from collections import OrderedDict
from collections.abc import Sequence

import msgspec

from turnlog.backends.blobs import Blob
from turnlog.backends.objects import layout
from turnlog.backends.objects.blobs import Blobs, name_of
from turnlog.backends.objects.layout import Record, State
from turnlog.format.errors import BackendError, CorruptLogError

# How many writes by others may follow a record before its writer can no longer tell that it counted.
NONCES_KEPT = 64
# A busy writer leaves this many records alone, so that readers find the one that they have just seen listed.
RECORDS_KEPT = 8
_HEADS_REMEMBERED = 256  # Each has up to 64 KiB of rows.
_FREE_LOOK_SECONDS = 0.001  # Where a listing is quicker than this, none is spared.
_READ_ATTEMPTS = 50
_NAME = re.compile(rf"([0-9]{{12}})({re.escape(layout.SEEN_SUFFIX)})?")


class Head(msgspec.Struct, frozen=True):
    """The end of a journal, as last seen."""

    number: int = 0
    listing: Sequence[Blob] = ()
    record: Record | None = None
    fault: str | None = None  # Why there is no record though there should be one.

    @property
    def state(self) -> State:
        """The session's state, or `CorruptLogError` if its record cannot be read."""
        if self.fault:
            raise CorruptLogError(self.fault, hint=f"{layout.RESTORE_HINT}, or delete the session")
        return self.record.state if self.record else State()

    @property
    def holds_session(self) -> bool:
        """Whether the session exists, sound or damaged."""
        return self.fault is not None or self.state.live is not None

    @property
    def listed(self) -> Blob | None:
        """The highest record as the listing showed it."""
        return next((found for found in self.listing if name_of(found.key) == layout.record_name(self.number)), None)

    @property
    def is_marked_seen(self) -> bool:
        """Whether the writer of the highest record finished its work."""
        return any(name_of(found.key) == layout.record_name(self.number) + layout.SEEN_SUFFIX for found in self.listing)

    def continues(self, earlier: "Head") -> bool:
        """Whether its record is that of `earlier` or was built on it, as far back as the nonces can show."""
        if self.record is None or earlier.record is None or self.number < earlier.number:
            return False
        return self.record.nonces[self.number - earlier.number :][:1] == earlier.record.nonces[:1]

    def is_needed(self, name: str) -> bool:
        """Whether an object of the journal is, or may be, part of the present state."""
        return not 0 < _number(name) < self.number

    def outdated(self, keeping: int = 1) -> list[str]:
        """The paths of all but the last `keeping` records, and of their marks."""
        return [found.key for found in self.listing if 0 < _number(name_of(found.key)) <= self.number - keeping]


class Journals:
    """The journals of one store, and what the latest looks at them have shown."""

    def __init__(self, blobs: Blobs) -> None:
        self.blobs = blobs
        self.round_trip = math.inf  # Of the quickest listing so far, in seconds.
        self._heads: OrderedDict[str, tuple[Head, float]] = OrderedDict()

    def of(self, session_id: str) -> "Journal":
        return Journal(self, layout.key_of(session_id))

    def remember(self, key: str, head: Head, listed_at: float) -> None:
        # Each step is atomic. A lock could be inherited by a forked child, and a lost head only costs a request.
        self._heads.pop(key, None)
        self._heads[key] = head, listed_at
        if len(self._heads) > _HEADS_REMEMBERED:
            self._heads.popitem(last=False)

    def latest(self, key: str) -> tuple[Head, float]:
        """The journal's head as last seen, and how many seconds ago that was."""
        head, listed_at = self._heads.get(key) or (Head(), -math.inf)
        return head, time.monotonic() - listed_at


class Journal:
    """Reads and extends the journal of the session with this key. One thread uses it at a time."""

    def __init__(self, journals: Journals, key: str) -> None:
        self._journals, self._blobs, self.key = journals, journals.blobs, key
        self.folder = f"{layout.JOURNALS}/{key}"
        self._listed_at = -math.inf

    def head(self, *, known: Head | None = None) -> Head:
        """Find the highest record. It is not fetched if it is `known`, or if its tag shows that the store has it."""
        return self._remembered(self.head_in(self._list(), known))

    def just_seen(self) -> Head | None:
        """The head of a sound session, if the store has looked at it less than a round trip ago."""
        (head, age), round_trip = self._journals.latest(self.key), self._journals.round_trip
        is_fresh = round_trip >= _FREE_LOOK_SECONDS and age < round_trip
        return head if is_fresh and head.record and head.record.state.live else None

    def head_in(self, listing: Sequence[Blob], known: Head | None = None) -> Head:
        """Find the highest record, beginning with this listing of the journal."""
        latest, _ = self._journals.latest(self.key)
        missed = fetched = None
        for _ in range(_READ_ATTEMPTS):
            head = Head(_highest(listing), listing)
            listed = head.listed
            if not head.number:
                return head
            if known and known.record and listed and listed == known.listed:
                return Head(head.number, listing, known.record)
            if latest.record and listed and listed.tag and listed == latest.listed:
                return Head(head.number, listing, latest.record)
            if listed and (frame := self._blobs.get_listed(listed)) is not None:
                head = self._decoded(head, frame)
                if listed.tag or head.fault:
                    return head
                if fetched and head.continues(fetched):
                    return fetched
                known = fetched = head  # It may be a stray.
                listing = self._list()
                continue
            if missed == head.number:
                return Head(head.number, listing, fault=f"the object {self._path(head.number)} is missing")
            # Most likely it was pruned just now, and then there is a higher one.
            missed, listing = head.number, self._list()
        raise BackendError("the session is being written faster than it can be read", hint="Try again")

    def publish(self, session_id: str, state: State, after: Head) -> tuple[bool, Head]:
        """Try to store `state` as the record that follows `after`. Return whether it does, and the new head.

        After an error, the record may or may not count.
        """
        number, nonce = after.number + 1, layout.fresh_name()
        nonces = (nonce, *(after.record.nonces[: NONCES_KEPT - 1] if after.record else ()))
        record = Record(layout.to_bytes(session_id), number, nonces, state)
        created = self._blobs.create(self._path(number), layout.encode_record(record))
        listing = self._list()
        if created and _highest(listing) == number:
            return True, self._remembered(Head(number, listing, record))
        # A refused create may have met its own first attempt, and an accepted one may be a stray, or have been built
        # upon already. The nonces tell which, even where two writers' rows are the same.
        head = self._remembered(self.head_in(listing))
        if head.record is None or not 0 <= head.number - number < len(head.record.nonces):
            raise BackendError(
                "other writers have moved so far on that it is not known whether this write was stored",
                hint="Read the session before writing again",
            )
        return head.record.nonces[head.number - number] == nonce, head

    def mark_seen(self, head: Head) -> None:
        """Leave proof that the record existed: if it is ever lost, the session is damaged, not gone or shorter."""
        self._blobs.create(self._path(head.number) + layout.SEEN_SUFFIX, b"")

    def _list(self) -> list[Blob]:
        start = time.monotonic()
        listing = list(self._blobs.below(self.folder))
        self._listed_at = time.monotonic()
        self._journals.round_trip = min(self._journals.round_trip, self._listed_at - start)
        return listing

    def _remembered(self, head: Head) -> Head:
        self._journals.remember(self.key, head, self._listed_at)
        return head

    def _decoded(self, head: Head, frame: bytes) -> Head:
        try:
            record = layout.decode_record(frame)
            if (layout.key_of(layout.to_text(record.session_id)), record.number) != (self.key, head.number):
                raise ValueError("it belongs elsewhere")
        except ValueError as error:
            return Head(head.number, head.listing, fault=f"the object {self._path(head.number)} is damaged ({error})")
        return Head(head.number, head.listing, record)

    def _path(self, number: int) -> str:
        return f"{self.folder}/{layout.record_name(number)}"


def _highest(listing: Sequence[Blob]) -> int:
    return max((_number(name_of(found.key)) for found in listing), default=0)


def _number(name: str) -> int:
    """The number of a record or of its mark, and 0 for any other object."""
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else 0
