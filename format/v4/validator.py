"""Every v4 rule, applied to a log in one pass. Reading and writing use the same one."""

from collections.abc import Callable, Collection

from turnlog.format.delivery import DELIVERY, Deliveries
from turnlog.format.header import Header
from turnlog.format.rows import END_SEED, Row, is_inherited_marker
from turnlog.format.shapes import NotUnderstood, Scope, check_data, require
from turnlog.format.step import unknown_type
from turnlog.format.surface_fields import SurfaceFields
from turnlog.format.v4.catalog import CATALOG, Catalog
from turnlog.format.v4.compaction import Compaction
from turnlog.format.v4.event_types import KNOWN_TYPES, PAUSE, SURFACE_TYPES, UNPAUSE
from turnlog.format.v4.ledgers import Commands, Dispatches, Requests, Retries, Titles
from turnlog.format.v4.payloads import PAYLOADS
from turnlog.format.v4.surface import Surface
from turnlog.format.v4.turns import Turns

_SURFACE_FIELDS = SurfaceFields(SURFACE_TYPES, "startSeq", "endSeq")


def is_known(row: Row, event_types: Collection[str]) -> bool:
    """False for an event that may be skipped. Raises `NotUnderstood` for one that may not."""
    kind = row["type"]
    if kind == "request/header" and type(row["data"]) is dict and row["data"].get("reason") == "fallback":
        raise NotUnderstood("the request reason 'fallback' is retired, and has no equivalent")
    if kind in KNOWN_TYPES:
        return True
    if row.get("ignorable"):
        return False
    if kind in event_types:
        return True
    raise unknown_type(kind)


def check_alone(row: Row, scope: Scope) -> None:
    """The rules that need no other event, for a known type."""
    scope.seq = row["seq"]
    _SURFACE_FIELDS.check(row, scope)
    if row["type"] in PAYLOADS:
        check_data(PAYLOADS[row["type"]], row["data"], scope)


class Validator:
    """Takes rows in sequence whose envelope a codec has checked. After a `Violation` its state is of no use."""

    def __init__(self, header: Header, event_types: Collection[str] = ()) -> None:
        self.header = header
        self.event_types = event_types
        self.next_seq = 0
        self.cut: int | None = None
        self.last_type: str | None = None
        self.last_time = header.created_at
        self.own_types: list[str] = []  # Those of `event_types` that the log has, in the order first met.
        self.turns = turns = Turns()
        self.surface = surface = Surface()
        self.compaction = compaction = Compaction(turns, surface)
        self._scope = Scope()
        self._catalog = Catalog()
        self._deliveries = Deliveries(header)
        requests, dispatches, commands, titles = Requests(), Dispatches(), Commands(), Titles()
        retries = Retries(turns, requests)
        self._rules: dict[str, tuple[Callable[[Row], object], ...]] = {
            "turn/start": (turns.start_turn, compaction.cross),
            "turn/end": (turns.end_turn, compaction.cross),
            "step/start": (turns.start_step,),
            "step/end": (turns.end_step,),
            "system/message": (turns.require_in_step, surface.place),
            "developer/message": (turns.require_in_step, requests.check_additions, surface.place),
            "user/message": (compaction.check_checkpoint, titles.note_message, surface.place),
            "assistant/message": (turns.require_in_step, turns.announce_calls, surface.place),
            "assistant/attempt": (turns.require_in_step,),
            "tool/call": (turns.require_in_step, turns.start_call),
            "tool/result": (turns.settle_call, surface.place),
            "request/header": (turns.require_in_turn, requests.note),
            "request/context": (turns.require_in_turn,),
            "tool/ptc-dispatch-start": (turns.require_in_turn, dispatches.start),
            "tool/ptc-dispatch": (turns.require_in_turn, dispatches.settle),
            "llm/retry": (retries.schedule,),
            "llm/retry-started": (retries.start,),
            "session/title": (titles.check,),
            "session/title-llm-request": (titles.check,),
            "command/run": (commands.run,),
            "command/done": (commands.done,),
            "compaction/start": (compaction.start,),
            "compaction/summary": (compaction.summarise,),
            "compaction/end": (compaction.end,),
            "compaction/prune": (compaction.check_span,),
            "image/offload": (surface.offload,),
            END_SEED: (compaction.abandon,),
        }

    def check(self, row: Row) -> None:
        kind = row["type"]
        if is_known(row, self.event_types):
            check_alone(row, self._scope)
            for rule in self._rules.get(kind, ()):
                rule(row)
            if kind in (END_SEED, CATALOG, DELIVERY):
                self._check_against_cut(row)
            elif kind not in KNOWN_TYPES and kind not in self.own_types:
                self.own_types.append(kind)
        elif kind in (PAUSE, UNPAUSE):
            self.turns.note_pause(row)
        self.next_seq, self.last_type, self.last_time = row["seq"] + 1, kind, row["time"]

    def finish(self) -> None:
        """The rules that a later event could still have met. Changes nothing, so a writer asks after each event."""
        require(self.cut is not None or not self.header.is_seeded, "no event marks the end of the inherited part")
        self.compaction.finish()
        self._catalog.finish()
        self._deliveries.finish(self.cut or 0)

    def _check_against_cut(self, row: Row) -> None:
        if row["type"] == CATALOG:
            self._catalog.add(row)
        elif row["type"] == DELIVERY:
            self._deliveries.check(row, self._scope)
        elif is_inherited_marker(row):
            require(self.header.is_seeded, "it marks an inherited part, but the header says that there is none")
            self.cut, self._catalog = row["seq"], Catalog()
