"""Every v4 rule, applied to a log in one pass. Reading and writing use the same one."""

from collections.abc import Callable, Collection
from typing import Any

from turnlog.format.delivery import DELIVERY, Deliveries
from turnlog.format.header import Header
from turnlog.format.rows import END_SEED, Row, is_inherited_marker
from turnlog.format.shapes import OBJECT, NotUnderstood, Scope, check_data, require
from turnlog.format.step import unknown_type
from turnlog.format.surface_fields import SurfaceFields
from turnlog.format.v4.catalog import CATALOG, Catalog
from turnlog.format.v4.compaction import Compaction
from turnlog.format.v4.earlier import EarlierRows, RowSource
from turnlog.format.v4.event_types import KNOWN_TYPES, PAUSE, SURFACE_TYPES, UNPAUSE
from turnlog.format.v4.ledgers import Commands, Dispatches, Ledger, Requests, Retries, Titles
from turnlog.format.v4.payloads import PAYLOADS
from turnlog.format.v4.surface import Surface
from turnlog.format.v4.turns import Turns

# Raise it whenever a rule gets stricter, or `Validator.restore` can no longer take what an earlier `fold` returned.
# Older checkpoints are then ignored.
RULES_VERSION = "v4.2"

_SURFACE_FIELDS = SurfaceFields(SURFACE_TYPES, "startSeq", "endSeq")
_ALWAYS_KNOWN = KNOWN_TYPES - {"request/header"}  # For these, `is_known` need not look at the row.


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
    kind = row["type"]
    scope.seq = row["seq"]
    if kind in SURFACE_TYPES or len(row) > 4:  # Any other row has the four required members and no surface fields.
        _SURFACE_FIELDS.check(row, scope)
    shape = PAYLOADS.get(kind)
    if shape and not (shape is OBJECT and type(row["data"]) is dict):
        check_data(shape, row["data"], scope)


class Validator:
    """Takes rows in sequence whose envelope a codec has checked. After a `Violation` its state is of no use."""

    def __init__(self, header: Header, event_types: Collection[str] = ()) -> None:
        self.header = header
        self.event_types = event_types
        self.next_seq = 0
        self.cut: int | None = None
        self.last_type: str | None = None
        self.last_time = header.created_at
        # The log's types that are not the format's, in the order first met, and whether a reader must know each.
        self.other_types: dict[str, bool] = {}
        self.own_types: list[str] = []  # Those of `event_types` that the log has, in the order first met.
        self._earlier = earlier = EarlierRows()
        self.turns = turns = Turns()
        self.surface = surface = Surface(earlier)
        self.compaction = compaction = Compaction(turns, surface)
        self._scope = Scope()
        self.catalog = Catalog()
        self._deliveries = Deliveries(header)
        self.titles = titles = Titles(earlier)
        requests, dispatches, commands = Requests(earlier), Dispatches(earlier), Commands()
        retries = Retries(turns, requests)
        self._ledgers: tuple[Ledger, ...] = requests, retries, dispatches, commands, titles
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
        if kind in _ALWAYS_KNOWN or is_known(row, self.event_types):
            check_alone(row, self._scope)
            for rule in self._rules.get(kind, ()):
                rule(row)
            if kind in (END_SEED, CATALOG, DELIVERY):
                self._check_against_cut(row)
            elif kind not in KNOWN_TYPES:
                self._note_other_type(kind, is_required=True)
        elif kind in (PAUSE, UNPAUSE):
            self.turns.note_pause(row)
        elif kind not in self.other_types:
            self._note_other_type(kind, is_required=False)
        self.next_seq, self.last_type, self.last_time = row["seq"] + 1, kind, row["time"]

    def finish(self) -> None:
        """The rules that a later event could still have met. Changes nothing, so a writer asks after each event."""
        require(self.cut is not None or not self.header.is_seeded, "no event marks the end of the inherited part")
        self.compaction.finish()
        self.catalog.finish()
        self._deliveries.finish(self.cut or 0)

    def fold(self, rows: RowSource) -> Any:
        """Let go of what is known of single rows, and return the rest as JSON. `finish` must have passed.

        The result has no conversation text, and does not grow with the messages. From now on, a rule that needs an
        earlier row gets it from `rows`.
        """
        self._earlier.end, self._earlier.between = self.next_seq, rows
        return {
            "length": self.next_seq,
            "end": [self.cut, self.last_type, self.last_time, dict(self.other_types), self._deliveries.last_foreign],
            "turns": self.turns.fold(),
            "surface": self.surface.fold(),
            "prompt_changes": self.surface.fold_prompt_changes(),
            "compaction": self.compaction.fold(),
            "catalog": list(self.catalog.entries),
            "subagent_names": list(self.catalog.names),
            "ledgers": [ledger.fold() for ledger in self._ledgers],
        }

    @staticmethod
    def length_of(saved: Any) -> int:
        """How many rows the validator had seen when `fold` returned this."""
        return int(saved["length"])

    @staticmethod
    def suits(saved: Any, event_types: Collection[str]) -> bool:
        """Whether a reader that knows these event types may go on from what `fold` returned."""
        types = saved["end"][3]
        if type(types) is list:
            # The list leaves out ignorable types, whose events are the messages of a log that has no others.
            return bool(types or saved["surface"][0]) and all(kind in event_types for kind in types)
        return all(kind in event_types for kind, is_required in types.items() if is_required)

    def restore(self, saved: Any, rows: RowSource) -> None:
        """Go on from what `fold` returned, in a new validator for the same header, which it `suits`."""
        self.next_seq = self._earlier.end = saved["length"]
        self._earlier.between = rows
        self.cut, self.last_type, self.last_time, types, self._deliveries.last_foreign = saved["end"]
        # The first checkpoints list only the types that their store knew.
        for kind, is_required in (dict.fromkeys(types, True) if type(types) is list else types).items():
            self._note_other_type(kind, is_required=is_required)
        self.turns.restore(saved["turns"], self._earlier)
        self.surface.restore(saved["surface"], saved.get("prompt_changes"))
        self.compaction.restore(saved["compaction"], self._earlier)
        self.catalog.restore(saved["catalog"], saved.get("subagent_names", ()))
        for ledger, state in zip(self._ledgers, saved["ledgers"], strict=True):
            ledger.restore(state)

    def _note_other_type(self, kind: str, *, is_required: bool) -> None:
        if kind not in self.other_types and kind in self.event_types:
            self.own_types.append(kind)
        self.other_types[kind] = is_required

    def _check_against_cut(self, row: Row) -> None:
        if row["type"] == CATALOG:
            self.catalog.add(row)
        elif row["type"] == DELIVERY:
            self._deliveries.check(row, self._scope)
        elif is_inherited_marker(row):
            require(self.header.is_seeded, "it marks an inherited part, but the header says that there is none")
            self.cut, self.catalog = row["seq"], Catalog()
