"""Replacing earlier messages by a summary, in the format's own compaction events."""

from collections.abc import Callable

from turnlog.conversation import build
from turnlog.conversation.batch import Batch
from turnlog.conversation.content import to_blocks
from turnlog.conversation.mappings import mapping_among
from turnlog.conversation.rules import has_turns
from turnlog.conversation.types import Content
from turnlog.format.current import Validator, prompt_in_force
from turnlog.format.errors import InvalidEventError
from turnlog.format.jsontext import quote
from turnlog.format.rows import Row
from turnlog.format.shapes import Violation, is_count


def compaction_rows(log: Validator, summary: Content, keep_last: int, row_at: Callable[[int], Row]) -> list[Row]:
    """The events for `Writer.compact`. There are none if no message is left to replace."""
    if not is_count(keep_last):
        raise InvalidEventError(f"keep_last is a number of messages, not {quote(keep_last)}")
    blocks = to_blocks(summary, "user")
    if not any(block["type"] != "text" or block["text"].strip() for block in blocks):
        raise InvalidEventError("the summary is empty, so the model would lose the conversation")
    if (mapping := mapping_among(log.own_types)) and not has_turns(log):
        raise InvalidEventError(
            f"the session holds a conversation of the {mapping.name}, which only that SDK can compact"
        )

    replaced = _replaceable(log, keep_last)
    changes = set(log.surface.prompt_changes())
    if not set(replaced) - log.surface.empty - changes:
        return []
    rows = [] if changes.isdisjoint(replaced) else _rebuilt_prompt(log, sorted(changes.difference(replaced)), row_at)
    start = log.next_seq + len(rows)
    named = {"compactionId": build.new_id()}
    first, last = replaced[0], replaced[-1]
    summary_data = {
        "summary": blocks,
        "shadowedRange": {"start": first, "end": last},
        "shadowedSeqs": replaced,
        # DeepSeek Harness always writes these three. turnlog counts no tokens, and does not know who summarised.
        "shadowedTokenCount": 0,
        "provider": build.UNKNOWN,
        "model": build.UNKNOWN,
    }
    message = {**build.user_message(build.new_id(), blocks), "source": {"kind": "compact-checkpoint", **named}}
    return [
        *rows,
        {"type": "compaction/start", "data": {**named, "turn": log.turns.turn}},
        {"type": "compaction/summary", "data": {**named, **summary_data}},
        {
            "type": "user/message",
            "data": message,
            "surfaceOp": {"op": "replace", "startSeq": first, "endSeq": last},
            "sourceEventSeqs": [*sorted(replaced), start, start + 1],
        },
        {"type": "compaction/end", "data": {**named, "turn": log.turns.turn}},
    ]


def _rebuilt_prompt(log: Validator, kept_changes: list[int], row_at: Callable[[int], Row]) -> list[Row]:
    """The events that put the prompt in force into the first message, before a summary hides the changes to it."""
    assert log.surface.head is not None
    seqs = sorted([log.surface.head, *log.surface.prompt_changes()])
    try:
        blocks, source = prompt_in_force(row_at(seq)["data"]["message"] for seq in seqs)
    except Violation as violation:
        raise InvalidEventError(
            f"a summary would hide changes to the system prompt that this build cannot follow: {violation}",
            hint="Upgrade turnlog, or set a whole prompt first with `writer.turn(system=...)`",
        ) from None
    # A system message may stand only in a step. What has to be opened for it is closed again.
    batch = Batch(log, log.turns.turn or log.turns.last_turn + 1)
    if log.turns.turn is None:
        batch.add("turn/start", {"turn": batch.turn})
    batch.enter_step(fresh=False)
    batch.place_head(blocks, kept_changes, source=source)
    if log.turns.step is None:
        batch.add_in_step("step/end", {})
    if log.turns.turn is None:
        batch.add("turn/end", {"turn": batch.turn, "reason": {"kind": "completed"}})
    return batch.rows


def _replaceable(log: Validator, keep_last: int) -> list[int]:
    """The seqs of the messages after the system prompt and before those that are kept."""
    surface = log.surface
    seqs = [seq for seq in surface if seq != surface.head]
    visible = set(seqs)
    # A call stays if its result stays, or is still to come.
    calls_to_keep = visible.intersection(call.asked_at for call in log.turns.pending.values())
    kept, changes = 0, set(surface.prompt_changes())
    while seqs and (kept < keep_last or calls_to_keep):
        seq = seqs.pop()
        kept += seq not in surface.empty and seq not in changes
        calls_to_keep.discard(seq)
        if (call := surface.call_of(seq)) is not None:
            calls_to_keep.add(call)
    return seqs
