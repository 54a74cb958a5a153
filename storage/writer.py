"""Appending to one session, under its lock."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any, Self

from turnlog.backends import Claim, Header
from turnlog.format.errors import BackendError, InvalidEventError, TurnlogError, about
from turnlog.format.event import Event
from turnlog.format.v4.drafts import Draft
from turnlog.format.v4.validator import Validator
from turnlog.tip import Tip


class Writer:
    """From `Store.create` or `Store.resume`. Holds the session's write lock until it is closed."""

    def __init__(self, claim: Claim, tip: Tip, location: str) -> None:
        self._claim, self._tip, self._location = claim, tip, location
        self._mutex = threading.Lock()
        self._refusal: TurnlogError | None = None

    @property
    def id(self) -> str:
        return self.header.id

    @property
    def header(self) -> Header:
        return self._tip.header

    @property
    def next_seq(self) -> int:
        return self._tip.next_seq

    def append(
        self,
        type: str,
        data: Any,
        *,
        time: int | None = None,
        ignorable: bool = False,
        surface_op: Any = None,
        source_event_seqs: Sequence[int] | None = None,
    ) -> Event:
        """Add one event, durably. A message goes to the end of the conversation unless `surface_op` says otherwise."""
        draft = {"type": type, "data": data}
        optional = {"time": time, "ignorable": ignorable or None, "surfaceOp": surface_op}
        optional["sourceEventSeqs"] = source_event_seqs and list(source_event_seqs)
        return self.extend([draft | {key: value for key, value in optional.items() if value is not None}])[0]

    def extend(self, events: Iterable[Draft]) -> list[Event]:
        """Add one batch, durably. If any of its events is invalid, none is written and the writer can go on."""
        drafts = list(events)
        with self._mutex, about(self.id, self._location):
            if self._refusal:
                raise type(self._refusal)(self._refusal.reason)
            try:
                return self._tip.append(self._claim, drafts)
            except InvalidEventError:
                raise
            except TurnlogError as error:
                # After a failed write or sync, nobody knows what the storage holds until it is read again.
                self._refusal = type(error)(f"this writer failed earlier. Resume the session again ({error.reason})")
                raise

    def close(self) -> None:
        with self._mutex:
            self._refusal = BackendError("this writer is closed. Resume the session to go on")
            self._claim.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def _state(self) -> Validator:
        """The rules' view of the log so far."""
        with self._mutex, about(self.id, self._location):
            return self._tip.validator
