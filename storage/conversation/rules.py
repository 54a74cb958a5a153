"""What a writer refuses although the format allows it, because the conversation could not be continued afterwards."""

from turnlog.conversation.mappings import mapping_among, mapping_for
from turnlog.format.current import SURFACE_TYPES, Validator
from turnlog.format.jsontext import quote
from turnlog.format.rows import Row
from turnlog.format.shapes import Violation, member

# The events that make a session a conversation of turns. A title or a rating may be added to any session.
TURN_TYPES = SURFACE_TYPES | {"turn/start"}


def check_writable(log: Validator, row: Row) -> None:
    """Raise `Violation` if the row should not be the log's next. It changes nothing, and comes before `log.check`."""
    if row["type"] in TURN_TYPES:
        if log.own_types:
            _require_no_items(log)
        if type(row.get("surfaceOp")) is dict:
            _require_whole_calls(log, row)
    elif row["type"] in log.event_types and row["type"] not in log.own_types:
        _require_no_other_conversation(log, row["type"])


def is_conversation_event(event_type: str) -> bool:
    """Whether events of this type make up a conversation, of turns or of an adapter. A session has only one."""
    return event_type in TURN_TYPES or mapping_for(event_type) is not None


def has_turns(log: Validator) -> bool:
    """Whether the session has a conversation in the format's own events, and not in an adapter's."""
    return bool(log.surface or log.turns.last_turn)


def _require_no_items(log: Validator) -> None:
    mapping = mapping_among(log.own_types)
    if mapping and not has_turns(log):
        raise Violation(f"the session holds a conversation of the {mapping.name}, which only its adapter can continue")


def _require_no_other_conversation(log: Validator, event_type: str) -> None:
    mapping = mapping_for(event_type)
    if mapping and (has_turns(log) or mapping_among(log.own_types) not in (None, mapping)):
        raise Violation(f"the session holds some other conversation than one of the {mapping.name}")


def _require_whole_calls(log: Validator, row: Row) -> None:
    """Models' APIs refuse a history that has a result without its call, or a call without its result."""
    start, end = member(row, "surfaceOp", "startSeq"), member(row, "surfaceOp", "endSeq")
    if row["type"] == "tool/result" or type(start) is not int or type(end) is not int or min(start, end) < 0:
        return  # A result only takes the place of itself, and the format's own rules refuse a malformed range.
    surface = log.surface
    replaced = set(surface.span(start, end))
    for seq in sorted(replaced):
        pairs: list[tuple[int | None, int | None]] = [(surface.call_of(seq), seq)]
        pairs += [(seq, surface.result_of(seq, call_id)) for call_id in surface.calls.get(seq, ())]
        for call, result in pairs:
            if call is not None and result is not None and not {call, result} <= replaced:
                raise Violation(
                    f"it would part the tool call at seq {call} from its result at seq {result}. "
                    "Replace both or neither"
                )
    for call_id, pending in log.turns.pending.items():
        if pending.asked_at in replaced:
            raise Violation(f"it would remove the tool call {quote(call_id)}, which still awaits its result")
