"""Copying threads from another checkpointer, through its public methods."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, BaseCheckpointSaver, Checkpoint, CheckpointTuple
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from turnlog import ConfigError, Outcome, Report
from turnlog.adapters.langgraph.private import TranscriptRef
from turnlog.adapters.langgraph.saver import TurnlogSaver
from turnlog.adapters.langgraph.steps import config_of
from turnlog.conversation.mappings.langgraph.thread import Key

Saver = BaseCheckpointSaver[Any]

_PAGE = 128


def import_threads(
    source: Saver,
    saver: TurnlogSaver,
    thread_ids: Iterable[object] | None = None,
    *,
    progress: Callable[[Outcome, int], object] | None = None,
) -> Report:
    """Copy every thread, or the named ones, with its whole history. Each checkpoint is read back and compared.

    What `saver` already has is compared and left as it is, so another run finishes one that was cut short. The report
    has an outcome for each thread's id. By default, progress is shown on standard error if that is a terminal.
    """
    if isinstance(thread_ids, str):
        raise ConfigError("thread_ids is a list of ids, not one id")
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=progress is not None or not console.is_terminal) as bar:
        task = bar.add_task("Listing checkpoints", total=None)
        threads: dict[str, set[Key]] = {str(each): set() for each in thread_ids or ()}
        wanted: list[RunnableConfig | None] = [{"configurable": {"thread_id": each}} for each in threads]
        for config in [None] if thread_ids is None else wanted:
            for stored in _listed(source, config):
                named = stored.config["configurable"]
                threads.setdefault(str(named["thread_id"]), set()).add((named["checkpoint_ns"], named["checkpoint_id"]))
        bar.update(task, description="Importing checkpoints", total=sum(map(len, threads.values())))
        outcomes = []
        for thread_id, keys in threads.items():
            outcomes.append(_import_thread(source, saver, thread_id, keys, lambda: bar.advance(task)))
            if progress:
                progress(outcomes[-1], len(threads))
    return Report(outcomes)


def _listed(source: Saver, config: RunnableConfig | None) -> Iterator[CheckpointTuple]:
    """What `source.list` gives, some of it perhaps twice."""
    # `PostgresSaver` fetches all that it lists at once. Others stream, and not all of them keep one order for paging.
    if not any(kind.__module__.startswith("langgraph.checkpoint.postgres") for kind in type(source).__mro__):
        yield from source.list(config)
        return
    before, limit = None, _PAGE
    while True:
        page = list(source.list(config, before=before, limit=limit))
        yield from page
        if len(page) < limit:
            return
        # Copies of a thread share their ids, so the next page begins with all that have this page's last.
        if above := [each for each in page if each.checkpoint["id"] != page[-1].checkpoint["id"]]:
            before = above[-1].config
        else:
            limit *= 2


def _import_thread(
    source: Saver, saver: TurnlogSaver, thread_id: str, keys: set[Key], advance: Callable[[], object]
) -> Outcome:
    if not keys:
        return Outcome(thread_id, "failed", "the source has no such thread")
    status = "unchanged"
    # It shares no values with `saver`, so all that it gives has come from the stored events.
    reader = TurnlogSaver(saver.store, serde=saver.serde)
    for ns, checkpoint_id in sorted(keys, key=itemgetter(1)):
        config = config_of(thread_id, ns, checkpoint_id)
        try:
            if (original := source.get_tuple(config)) is None:  # It has been deleted since it was listed.
                continue
            stored = reader.get_tuple(config)
            is_new = stored is None
            if stored is None:
                parent = original.parent_config or config_of(thread_id, ns, "")
                checkpoint = _with_transcripts(source, original)
                # Some savers also store a channel that was changed in place, so each is compared with its parent's.
                saver.put(parent, checkpoint, original.metadata, dict.fromkeys(checkpoint["channel_values"], 0))
            if _put_missing_writes(saver, original, stored) or is_new:
                status, stored = "copied", reader.get_tuple(config)
            if stored is None or not _is_copy(saver, source, original, stored, is_new):
                return Outcome(thread_id, "diverged", f"its checkpoint {checkpoint_id} is not the same in the store")
        except Exception as error:  # Whatever another saver or a serializer raises, the other threads go on.
            return Outcome(thread_id, "failed", f"at its checkpoint {checkpoint_id}: {type(error).__name__}: {error}")
        advance()
    return Outcome(thread_id, status)


def _with_transcripts(source: Saver, stored: CheckpointTuple) -> Checkpoint:
    """The checkpoint with its transcripts in place of the pointers to them."""
    checkpoint = stored.checkpoint.copy()
    checkpoint["channel_values"] = {
        channel: source.get_transcript(config=stored.config, ref=value)._replace(has_later_entries=False)
        if type(value) is TranscriptRef
        else value
        for channel, value in checkpoint["channel_values"].items()
    }
    return checkpoint


def _put_missing_writes(saver: TurnlogSaver, original: CheckpointTuple, stored: CheckpointTuple | None) -> bool:
    """Store the writes that the copy lacks, and tell whether there were any."""
    present = {write[:2] for write in (stored and stored.pending_writes) or ()}
    has_written = False
    for rank, (task_id, group) in enumerate(groupby(original.pending_writes or (), itemgetter(0))):
        writes = sorted(
            (write[1:] for write in group if write[:2] not in present), key=lambda each: each[0] in WRITES_IDX_MAP
        )
        # No saver tells a task's path, by which writes are sorted. These paths keep the order that the source gave.
        saver.put_writes(original.config, writes, task_id, f"{rank:06}" if rank else "")
        has_written = has_written or bool(writes)
    return has_written


def _is_copy(
    saver: TurnlogSaver, source: Saver, original: CheckpointTuple, stored: CheckpointTuple, is_new: bool
) -> bool:
    """Whether the store has the same checkpoint. One that was there before may have been run on, with more writes."""

    def parts(holder: Saver, each: CheckpointTuple) -> list[Any]:
        parent = each.parent_config and each.parent_config["configurable"]["checkpoint_id"]
        writes = each.pending_writes or []
        if not is_new:
            known = {write[:2] for write in original.pending_writes or () if write[1] not in WRITES_IDX_MAP}
            writes = sorted((write for write in writes if write[:2] in known), key=itemgetter(0))
        return [_with_transcripts(holder, each), each.metadata, parent, writes]

    return _is_equal(saver, parts(source, original), parts(saver, stored))


def _is_equal(saver: TurnlogSaver, left: Any, right: Any) -> bool:
    with suppress(ValueError):  # As from comparing arrays.
        if left == right:
            return True
    if type(left) is not type(right):
        return False
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(_is_equal(saver, left[key], right[key]) for key in left)
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(partial(_is_equal, saver), left, right))
    # NaN, and an object without an equality of its own, differ even from a true copy.
    serde = saver.serde.serde if isinstance(saver.serde, EncryptedSerializer) else saver.serde
    return serde.dumps_typed(left) == serde.dumps_typed(right)
