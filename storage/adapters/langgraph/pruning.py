"""Taking checkpoints out of a thread's log for good, with every value that only they have."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import turnlog
from turnlog import Event, SessionNotFoundError, Store, WriteConflictError
from turnlog.adapters.langgraph import steps, transcripts
from turnlog.adapters.langgraph.private import DELTA_COUNTERS
from turnlog.adapters.langgraph.values import Values
from turnlog.adapters.retry import Raced
from turnlog.conversation.mappings.langgraph.patches import (
    METADATA,
    TRANSCRIPT,
    VALUES,
    Tree,
    references,
    step_patch,
    tree_key,
)
from turnlog.conversation.mappings.langgraph.thread import MESSAGE, STEP, TASK, VALUE, Key, Step


def remove_steps(store: Store, session_id: str, values: Values, is_unwanted: Callable[[Step], bool]) -> None:
    """Rewrite the log without the unwanted checkpoints, if it has any. Raises `Raced` if it changes meanwhile."""
    everything = values.thread.steps(None)
    kept = [step for step in reversed(everything) if not is_unwanted(step)]
    if len(kept) == len(everything):
        return
    payloads = _Payloads(values, kept)
    length = values.thread.length
    # What is kept was made from these. A redaction leaves the log as long as it was, and must not be undone.
    seen = {
        event.seq: hash(event.line) for event in values.thread.source.at(range(length)) if event.type in (STEP, TASK)
    }

    def new_data(event: Event) -> Any:
        if event.type in (STEP, TASK):
            if seen.get(event.seq) != hash(event.line):
                raise Raced(WriteConflictError("another writer has changed the log"))
            return payloads.by_seq.get(event.seq, {})
        is_unused = event.type in (MESSAGE, VALUE) and event.seq not in payloads.needed
        return {} if is_unused else None

    try:
        turnlog.rewrite_events(store, session_id, new_data, at=length)
    except SessionNotFoundError:
        return
    except WriteConflictError as error:
        if store.cursor(session_id).next_seq == length:  # No other writer was in the way.
            raise
        raise Raced(error) from None


class _Payloads:
    """The new payloads of the steps and tasks that stay, by seq, and the seqs of the values that they need."""

    def __init__(self, values: Values, kept: list[Step]) -> None:
        self._values, self._thread = values, values.thread
        self.by_seq: dict[int, dict[str, Any]] = {}
        self.needed: set[int] = set()
        self._kept = {step.key for step in kept}
        self._hidden = self._ancestors_for_deltas(kept)
        self._base: Step | None = None
        self._base_tree: Tree = {}
        self._keyframe = (0, 0)  # Its seq, and its size.
        self._heads: dict[Key, int] = {}
        for key, event in sorted(self._staying_events(), key=lambda each: each[1].seq):
            if event.type == STEP:
                self._add_step(key)
            else:
                self._add_task(key, event)
        self.needed |= {origin for _, origin, _ in self._thread.forms(self.needed)}

    def _ancestors_for_deltas(self, kept: list[Step]) -> dict[Key, set[str]]:
        """The checkpoints that go, but from which a kept one's delta channels are rebuilt, with those channels."""
        thread, hidden = self._thread, dict[Key, set[str]]()
        # Not every checkpoint counts every delta channel, so any that one of them counts is taken for one.
        deltas = {name for step in reversed(thread.steps(None, with_hidden=True)) for name in self._counters(step)}
        for step in kept:
            missing = {name for name in deltas if tree_key(name) not in thread.tree(step)[VALUES]}
            for ancestor in thread.ancestors(step):
                if not missing or ancestor.key in self._kept:
                    break
                hidden.setdefault(ancestor.key, set()).update(missing)
                missing -= {name for name in missing if tree_key(name) in (ancestor.channels or ())}
        return hidden

    def _counters(self, step: Step) -> Collection[str]:
        counters: Collection[str] = steps.metadata_of(self._values, step).get(DELTA_COUNTERS) or ()
        return counters

    def _staying_events(self) -> Iterator[tuple[Key, Event]]:
        thread = self._thread
        for key in {*thread.all_tasks(), *self._kept, *self._hidden}:
            step, latest = thread.step(key), thread.latest(key[0])
            # The writes of a run that is under way may have come before their checkpoint.
            is_early = step is None and (latest is None or key[1] > latest.key[1])
            if is_early or key in self._kept or key in self._hidden:
                yield from (
                    (key, event) for event in [*thread.all_tasks().get(key, ()), *([step.event] if step else [])]
                )

    def _add_step(self, key: Key) -> None:
        step = self._thread.step(key)
        assert step is not None
        tree, flags = self._thread.tree(step), {"late": True} if "late" in step.event.data else {}
        if key in self._hidden:
            wanted = set(map(tree_key, self._hidden[key]))
            counters = {DELTA_COUNTERS: dict.fromkeys(sorted(wanted))}
            tree = {VALUES: {name: each for name, each in tree[VALUES].items() if name in wanted}, METADATA: counters}
            flags["hidden"] = True
        heads = {}
        for name, pointer in transcripts.pointers(tree[VALUES]).items():
            if len(pointer["entries"]) > self._heads.get((key[0], name), -1):
                heads[pointer[TRANSCRIPT]] = self._heads[key[0], name] = len(pointer["entries"])
        seq = step.event.seq
        if steps.is_keyframe_due(seq - self._keyframe[0], self._keyframe[1]):
            self._base, self._base_tree = None, {}
        form = self._values.form(step_patch(tree, self._base_tree))
        if self._base is None:
            self._keyframe = seq, len(str(form))
        self.by_seq[seq] = steps.step_payload(key, step.parent, seq, self._base, heads) | flags | form
        self.needed.update(references(tree))
        self._base, self._base_tree = step, tree

    def _add_task(self, key: Key, event: Event) -> None:
        wanted = self._hidden.get(key)
        if writes := [each for each in self._thread.writes_in(event) if wanted is None or each.channel in wanted]:
            payload = steps.task_payload(self._values, key, writes, event.seq, self._base, self._base_tree)
            self.by_seq[event.seq] = payload
            self.needed.update(seq for write in writes for seq in references(write.tree))
