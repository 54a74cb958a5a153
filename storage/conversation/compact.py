"""Replacing earlier messages by a summary, in the format's own compaction events."""

from itertools import groupby

from turnlog.conversation import build
from turnlog.conversation.batch import Batch
from turnlog.conversation.content import to_blocks
from turnlog.conversation.mappings import mapping_among
from turnlog.conversation.rules import has_turns
from turnlog.conversation.types import Content
from turnlog.format.current import Validator
from turnlog.format.errors import InvalidEventError
from turnlog.format.jsontext import quote
from turnlog.format.rows import Row
from turnlog.format.shapes import is_count


def compaction_rows(log: Validator, summary: Content, keep_last: int) -> list[Row]:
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

    # Changes to the system prompt stay where they are, or the outdated first prompt would be in force again.
    changes = set(log.surface.prompt_changes())
    runs = groupby(_replaceable(log, keep_last, changes), changes.__contains__)
    spans = [list(seqs) for is_change, seqs in runs if not is_change]
    spans = [span for span in spans if not log.surface.empty.issuperset(span)]
    if not spans:
        return []
    replaced = spans.pop()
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
    source = {"kind": "compact-checkpoint", **named}
    message = {**build.user_message(build.new_id(), blocks), "source": source | {"replaces": True}}
    return [
        {"type": "compaction/start", "data": {**named, "turn": log.turns.turn}},
        {"type": "compaction/summary", "data": {**named, **summary_data}},
        {
            "type": "user/message",
            "data": message,
            "surfaceOp": {"op": "replace", "startSeq": first, "endSeq": last},
            "sourceEventSeqs": [*sorted(replaced), log.next_seq, log.next_seq + 1],
        },
        {"type": "compaction/end", "data": {**named, "turn": log.turns.turn}},
        *(_hiding_rows(log, spans, source) if spans else ()),  # Last, so that a crash hides nothing without a summary.
    ]


def _hiding_rows(log: Validator, spans: list[list[int]], source: Row) -> list[Row]:
    """The events that replace each span by an empty developer message, which the model is not sent."""
    # Such a message may stand only in a step. What has to be opened for it is closed again.
    batch = Batch(log, log.turns.turn or log.turns.last_turn + 1)
    if log.turns.turn is None:
        batch.add("turn/start", {"turn": batch.turn})
    batch.enter_step(fresh=False)
    for span in spans:
        message = {"id": build.new_id(), "role": "developer", "source": source, "content": []}
        replace = {"op": "replace", "startSeq": span[0], "endSeq": span[-1]}
        batch.add_in_step("developer/message", {"message": message}, surfaceOp=replace, sourceEventSeqs=sorted(span))
    if log.turns.step is None:
        batch.add_in_step("step/end", {})
    if log.turns.turn is None:
        batch.add("turn/end", {"turn": batch.turn, "reason": {"kind": "completed"}})
    return batch.rows


def _replaceable(log: Validator, keep_last: int, prompt_changes: set[int]) -> list[int]:
    """The seqs of the messages after the system prompt and before those that are kept."""
    surface = log.surface
    seqs = [seq for seq in surface if seq != surface.head]
    visible = set(seqs)
    # A call stays if its result stays, or is still to come.
    calls_to_keep = visible.intersection(call.asked_at for call in log.turns.pending.values())
    kept = 0
    while seqs and (kept < keep_last or calls_to_keep):
        seq = seqs.pop()
        kept += seq not in surface.empty and seq not in prompt_changes
        calls_to_keep.discard(seq)
        if (call := surface.call_of(seq)) is not None:
            calls_to_keep.add(call)
    return seqs
