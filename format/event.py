"""An event of a session."""

from typing import Any, SupportsBytes

import msgspec

from turnlog.format import jsontext
from turnlog.format.rows import expand


class _Envelope(msgspec.Struct, gc=False, rename="camel"):
    """The optional members of a row. Decoding only these passes over the payload, and makes none of its objects."""

    ignorable: Any = False
    surface_op: Any = None
    source_event_seqs: Any = ()


_decode_envelope = msgspec.json.Decoder(_Envelope).decode


class Event(msgspec.Struct, frozen=True, gc=False):
    """One v4 event. It holds its JSON line and decodes it at each use, so every caller gets a payload of its own."""

    type: str
    seq: int
    time: int  # Milliseconds since the epoch.
    _line: SupportsBytes  # The line itself, or in a large session its place in compressed text.

    @property
    def line(self) -> bytes:
        """Its JSON as a v4 log stores it, with the final LF."""
        line = self._line
        return line if type(line) is bytes else bytes(line)

    @property
    def data(self) -> Any:
        """The payload, decoded anew."""
        return jsontext.loads(self.line)["data"]

    @property
    def ignorable(self) -> bool:
        """Whether a reader that does not know the event's type may skip it."""
        return bool(self._envelope().ignorable)

    @property
    def surface_op(self) -> Any:
        """How a message takes its place in the conversation: "append", or what it replaces. None for other events."""
        return self._envelope().surface_op

    @property
    def source_event_seqs(self) -> tuple[int, ...]:
        """The earlier events that this one cites."""
        return tuple(expand(self._envelope().source_event_seqs))

    def to_dict(self) -> dict[str, Any]:
        """The whole event, with every seq that it cites written out."""
        event: dict[str, Any] = jsontext.loads(self.line)
        if "sourceEventSeqs" in event:
            event["sourceEventSeqs"] = expand(event["sourceEventSeqs"])
        return event

    def _envelope(self) -> _Envelope:
        try:
            return _decode_envelope(self.line)
        except ValueError:  # A lone surrogate, which only `jsontext.loads` takes.
            row = jsontext.loads(self.line)
            return _Envelope(row.get("ignorable"), row.get("surfaceOp"), row.get("sourceEventSeqs", ()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Event) and (self.line == other.line or jsontext.equal(self.to_dict(), other.to_dict()))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.type, self.seq, self.time))

    def __reduce__(self) -> tuple[Any, ...]:
        return Event, (self.type, self.seq, self.time, self.line)

    def __repr__(self) -> str:
        return f"Event(type={self.type!r}, seq={self.seq}, time={self.time})"
