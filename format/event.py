"""An event of a session."""

from typing import Any

import msgspec

from turnlog.format import jsontext
from turnlog.format.rows import expand


class Event(msgspec.Struct, frozen=True, gc=False):
    """One v4 event. It holds its JSON line and decodes it at each use, so every caller gets a payload of its own."""

    type: str
    seq: int
    time: int  # Milliseconds since the epoch.
    line: bytes  # As a v4 log stores it, with the final LF.

    @property
    def data(self) -> Any:
        return jsontext.loads(self.line)["data"]

    @property
    def ignorable(self) -> bool:
        return "ignorable" in jsontext.loads(self.line)

    @property
    def surface_op(self) -> Any:
        return jsontext.loads(self.line).get("surfaceOp")

    @property
    def source_event_seqs(self) -> tuple[int, ...]:
        return tuple(self.to_dict().get("sourceEventSeqs", ()))

    def to_dict(self) -> dict[str, Any]:
        event: dict[str, Any] = jsontext.loads(self.line)
        if "sourceEventSeqs" in event:
            event["sourceEventSeqs"] = expand(event["sourceEventSeqs"])
        return event

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Event) and (self.line == other.line or jsontext.equal(self.to_dict(), other.to_dict()))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.type, self.seq, self.time))

    def __repr__(self) -> str:
        return f"Event(type={self.type!r}, seq={self.seq}, time={self.time})"
