"""The rule for updates: the system and developer messages that change a model's instructions in mid-conversation."""

from collections import defaultdict

from turnlog.format.repairs.log import Item, Log
from turnlog.format.repairs.messages import drop_sections
from turnlog.format.repairs.replacements import visible_items
from turnlog.format.repairs.sendable import part_of, stranded


def stranded_updates(log: Log) -> None:
    """Move each update that follows no input behind the next input, or else to the end.

    Hiding the update would do too, but would put older instructions back in force.
    """
    parts = [(item, part_of(item.kind, item.message.get("content"))) for item in visible_items(log)]
    to_move = set(stranded(parts))
    if not to_move:
        return
    before: defaultdict[Item | None, list[Item]] = defaultdict(list)  # None stands for the end of the log.
    waiting: list[Item] = []
    follows_input = False
    for item, part in parts:
        if item in to_move:
            waiting.append(item)
            continue
        # Such a row is in a step, and an update may precede it. No update may overtake a later one.
        if not item.replaces and (part in ("prompt", "update") or (part == "answer" and follows_input)):
            before[item], waiting = waiting, []
        if part in ("input", "answer"):
            follows_input = part == "input"
    last_bound = [*log.of_kind("step/start", "step/end")][-1]
    before[last_bound if last_bound.kind == "step/end" else None] = waiting

    items: list[Item] = []
    for item in log.items:
        items += [_moved(log, update, item.step) for update in before.get(item, ())]
        if item not in to_move or item.replaces:
            items.append(item)
    log.items = items + [_moved(log, update, last_bound.step) for update in before[None]]


def _moved(log: Log, update: Item, step: tuple[int, int]) -> Item:
    """The update as a row of that step. One that hides messages also stays behind, empty, to go on hiding them."""
    log.report("stranded-update", update, "a system update follows no input", "move it behind the next input")
    moved = update
    if update.replaces:
        moved = log.new_item(update.kind, update.data, update, surfaceOp="append")
        emptied = update.message | {"id": log.new_id("rewind", update), "content": []}
        drop_sections(emptied)
        update.row["data"] = {"turn": update.step[0], "step": update.step[1], "message": emptied}
    moved.data.update(turn=step[0], step=step[1])
    return moved
