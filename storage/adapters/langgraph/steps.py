"""The events that store a checkpoint and a task's writes, and the checkpoint that they give back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, Checkpoint, CheckpointTuple, PendingWrite

from turnlog.adapters.item_log import Batch
from turnlog.adapters.langgraph import transcripts
from turnlog.adapters.langgraph.values import Values
from turnlog.conversation.mappings.langgraph.patches import METADATA, VALUES, Base, Tree, step_patch, tree_key
from turnlog.conversation.mappings.langgraph.thread import STEP, TASK, Key, Step, Write

# A load reads back to the last keyframe. The next one is due after this many events, or later if the last was large.
_KEYFRAME_EVENTS = 128
_KEYFRAME_BYTES_PER_EVENT = 32


def is_keyframe_due(events_since: int, last_size: int) -> bool:
    return events_since > max(_KEYFRAME_EVENTS, last_size / _KEYFRAME_BYTES_PER_EVENT)


def step_events(
    values: Values,
    ns: str,
    parent_id: str | None,
    checkpoint: Checkpoint,
    metadata: Mapping[str, Any],
    changed: Iterable[str],
) -> Batch:
    """The events for a checkpoint. A channel that is not `changed`, and has its parent's version, is not looked at."""
    thread, key = values.thread, (ns, checkpoint["id"])
    parent = thread.step((ns, parent_id)) if parent_id else None
    is_late = key[1] < thread.greatest_id()
    base = parent or thread.newest
    old = thread.tree(base) if base else {}
    if base:
        values.meet(base)

    own = {name: member for name, member in checkpoint.items() if name not in ("id", VALUES)}
    tree = {tree_key(name): values.tree_of(member) for name, member in own.items()}
    tree[METADATA] = values.tree_of(dict(metadata))
    inherited = old[VALUES] if parent else {}
    channels, heads = transcripts.trees_of(values, key, inherited, checkpoint["channel_values"], changed)
    for channel, value in checkpoint["channel_values"].items():
        if (name := tree_key(channel)) not in channels:
            is_kept = channel not in changed and name in inherited and _version(old, name) == _version(tree, name)
            channels[name] = inherited[name] if is_kept else values.tree_of(value)
    tree[VALUES] = _in_order(channels, inherited)

    seq = thread.length + len(values.drafts())
    if base and base.keyframe and is_keyframe_due(seq - base.keyframe.seq, len(base.keyframe.line)):
        base, old = None, {}
    payload = step_payload(key, parent_id, seq, base, heads) | ({"late": True} if is_late else {})
    return [*values.drafts(), (STEP, payload | values.form(step_patch(_in_order(tree, old), old)))]


def step_payload(
    key: Key, parent_id: str | None, seq: int, base: Step | None, heads: Mapping[str, int]
) -> dict[str, Any]:
    """What a step's event has beside its patch."""
    payload = _names(key) | ({"base": seq - base.event.seq} if base else {})
    if parent_id != (base and base.key[1]):
        payload["parent"] = parent_id
    return payload | ({"heads": dict(heads)} if heads else {})


def task_events(values: Values, key: Key, task: str, path: str, writes: Sequence[tuple[str, Any]]) -> Batch:
    """The events for a task's writes. They may come before their checkpoint."""
    thread = values.thread
    base = thread.step(key) or thread.newest
    if base:
        values.meet(base)
    rows = [
        Write(path, task, WRITES_IDX_MAP.get(channel, position), channel, values.tree_of(value))
        for position, (channel, value) in enumerate(writes)
    ]
    seq = thread.length + len(values.drafts())
    return [*values.drafts(), (TASK, task_payload(values, key, rows, seq, base, thread.tree(base) if base else {}))]


def task_payload(
    values: Values, key: Key, writes: Sequence[Write], seq: int, base: Step | None, base_tree: Tree
) -> dict[str, Any]:
    """The payload for some writes of one task."""
    patches = Base(base_tree)
    rows = [[write.position, write.channel, patches.diff(write.tree)] for write in writes]
    payload = _names(key) | {"task": writes[0].task, "path": writes[0].path}
    return payload | ({"base": seq - base.event.seq} if base and patches.has_lent_list else {}) | values.form(rows)


def tuple_of(values: Values, thread_id: str, step: Step) -> CheckpointTuple:
    """A checkpoint as LangGraph takes it."""
    (ns, checkpoint_id), tree = step.key, values.thread.tree(step)
    checkpoint = values.value_of(tree)
    metadata = checkpoint.pop(METADATA)
    return CheckpointTuple(
        config=config_of(thread_id, ns, checkpoint_id),
        checkpoint=checkpoint | {"id": checkpoint_id},
        metadata=metadata,
        parent_config=config_of(thread_id, ns, step.parent) if step.parent else None,
        pending_writes=pending_writes(values, values.thread.writes(step.key)),
    )


def metadata_of(values: Values, step: Step) -> dict[str, Any]:
    metadata: dict[str, Any] = values.value_of(values.thread.tree(step)[METADATA])
    return metadata


def pending_writes(values: Values, writes: Sequence[Write]) -> list[PendingWrite]:
    loaded = values.value_of({f"w{number}": write.tree for number, write in enumerate(writes)})  # In one read.
    return [(write.task, write.channel, value) for write, value in zip(writes, loaded.values(), strict=True)]


def config_of(thread_id: str, ns: str, checkpoint_id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}}


def _names(key: Key) -> dict[str, Any]:
    return {"id": key[1]} | ({"ns": key[0]} if key[0] else {})


def _version(tree: Tree, channel: str) -> Tree:
    return tree.get("channel_versions", {}).get(channel)


def _in_order(new: dict[str, Tree], old: dict[str, Tree]) -> dict[str, Tree]:
    """The same members in the old order, which makes the patch shorter."""
    return {key: new[key] for key in old if key in new} | new
