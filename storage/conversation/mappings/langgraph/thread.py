"""The checkpoints in a thread's log, found by reading back from its end only as far as each question needs.

| Event | Payload, beside a serialized value (see `forms`) | That value |
|---|---|---|
| `STEP` | `id`, `ns`, `base`, `parent`, `late`, `heads`, `hidden`: see `Step` | A patch of the base's tree |
| `TASK` | The checkpoint's `id` and `ns`, `task`, `path`, `base` | `[index, channel, patch]` for each write |
| `MESSAGE` | | A message |
| `VALUE` | `repeats`: the seq of the event that has this message's `content` | Any other large value |
| `NAME` | `id`: the thread's id, if the session's id has only its digest | |

`base` and `repeats` count back from the event's own seq. An event that was pruned has an empty payload.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import msgspec

from turnlog.conversation.mappings.langgraph.forms import Form
from turnlog.conversation.mappings.langgraph.patches import VALUES, Base, Tree, added_messages, tree_key
from turnlog.format.errors import CorruptLogError
from turnlog.format.event import Event

STEP, TASK, MESSAGE, VALUE = "langgraph/step", "langgraph/task", "langgraph/message", "langgraph/value"
NAME = "langgraph/thread"

_FIRST_WINDOW_EVENTS = 32
_WIDEST_WINDOW_EVENTS = 4096
_KEPT_TREES = 32
_ENTRY_BYTES = 500  # What the bookkeeping for one event takes.

Key = tuple[str, str]  # A checkpoint's namespace and id.


class Source(Protocol):
    """Where a thread's events come from."""

    @property
    def next_seq(self) -> int: ...

    def at(self, seqs: Sequence[int]) -> Iterable[Event]: ...


class Step(msgspec.Struct, gc=False):
    """A stored checkpoint."""

    event: Event
    key: Key
    base: int | None  # The seq of the step whose tree this one patches. A step without one is a keyframe.
    is_hidden: bool  # It was pruned, but for what a `DeltaChannel` of a later step is rebuilt from.
    # These are known once its tree has been built.
    parent: str | None = None  # Stored only if it is not the base's id.
    channels: tuple[str, ...] | None = None  # Those that have a value.
    keyframe: Event | None = None  # Where its chain of bases ends.


class Write(NamedTuple):
    """One value that a task wrote. They sort in the order in which LangGraph applies them."""

    path: str
    task: str
    position: int
    channel: str
    tree: Tree


class Thread:
    """What has been read of one log. `load` gives the value of a form. `update` comes before each round of calls."""

    def __init__(self, source: Source, load: Callable[[Form], Any]) -> None:
        self.source, self._load = source, load
        self._size = 0
        self.newest: Step | None = None  # The last step in the log.
        self._start = self.length = source.next_seq  # The events between these have been read.
        self._steps: dict[Key, Step] = {}
        self._by_seq: dict[int, Step] = {}
        self._tasks: dict[Key, list[Event]] = {}
        self._latest: dict[str, Step] = {}
        self._transcripts: dict[Key, Step] = {}  # By namespace and transcript: the step that last made it longer.
        self._greatest_id = ""
        # A step is `late` if an earlier event has a greater id. So any other step bounds the ids that are unread.
        self._unread_bound: str | None = None
        self._trees: OrderedDict[int, Tree] = OrderedDict()

    @property
    def size(self) -> int:
        """Roughly the bytes of memory that it takes."""
        keyframe = self._by_seq[next(reversed(self._trees))].keyframe if self._trees else None
        return self._size + (2 * len(keyframe.line) * len(self._trees) if keyframe else 0)

    def update(self, source: Source) -> None:
        """Take in the events that have been appended."""
        self.source = source
        for event in source.at(range(self.length, source.next_seq)):
            self._index(event)
        self.length = source.next_seq

    def step(self, key: Key) -> Step | None:
        """The step of a checkpoint, also if it is hidden."""
        self._read_back(lambda: key in self._steps or self._has_read_all_from(key[1]))
        return self._steps.get(key)

    def latest(self, ns: str) -> Step | None:
        """The step with the greatest id in a namespace."""
        self._read_back(lambda: ns in self._latest and self._has_read_all_from(self._latest[ns].key[1]))
        return self._latest.get(ns)

    def steps(
        self, ns: str | None, before: str | None = None, count: int | None = None, *, with_hidden: bool = False
    ) -> list[Step]:
        """The steps whose ids are below `before`, by falling id. With `count`, it may stop after that many."""

        def found() -> list[Step]:
            steps = (step for key, step in self._steps.items() if ns in (None, key[0]))
            return [
                step
                for step in steps
                if (before is None or step.key[1] < before) and (with_hidden or not step.is_hidden)
            ]

        def settled() -> list[Step]:
            return [step for step in found() if self._start == 0 or self._has_read_all_from(step.key[1])]

        self._read_back(lambda: count is not None and len(settled()) >= count)
        return sorted(settled(), key=lambda step: step.key[::-1], reverse=True)

    def all_tasks(self) -> dict[Key, list[Event]]:
        """The events with writes, by their checkpoint."""
        self._read_back(lambda: False)
        return self._tasks

    def greatest_id(self) -> str:
        """The greatest id of a checkpoint that any event has."""
        self._read_back(lambda: self._unread_bound is not None)
        return self._greatest_id

    def longest_of_transcript(self, ns: str, transcript_id: str) -> Step | None:
        """A step that has all of a transcript's entries."""
        self._read_back(lambda: (ns, transcript_id) in self._transcripts)
        return self._transcripts.get((ns, transcript_id))

    def tree(self, step: Step) -> Tree:
        """The outline of a step's checkpoint."""
        chain, base = [], self._by_seq.get(step.event.seq)
        while base and base.event.seq not in self._trees:
            chain.append(base)
            base = self._base_of(base.event, base.base)
        tree = self._trees[base.event.seq] if base else {}
        for link in reversed(chain):
            with reading(link.event):
                data = link.event.data
            patch = self._load(data)
            with reading(link.event):
                tree = Base(tree).apply(patch, tree)
                link.channels, link.keyframe = tuple(tree[VALUES]), base.keyframe if base else link.event
                link.parent = data.get("parent", base and base.key[1])
            self._trees[link.event.seq], base = tree, link
            if len(self._trees) > _KEPT_TREES:
                self._trees.popitem(last=False)
        self._trees.move_to_end(step.event.seq)
        return tree

    def ancestors(self, step: Step) -> Iterator[Step]:
        """The step's parent, that one's parent, and so on, each with its `channels`."""
        seen = {step.key}
        self.tree(step)
        while step.parent and (parent := self.step((step.key[0], step.parent))) and parent.key not in seen:
            if parent.channels is None:
                self.tree(parent)
            seen.add(parent.key)
            yield (step := parent)

    def additions(self, step: Step) -> Iterator[tuple[Step, list[int]]]:
        """Back from a step, while each only adds to its parent's messages: that parent, and the seqs that it adds.

        It builds no tree, which would take every step since the last keyframe.
        """
        while "parent" not in (data := step.event.data) and (seqs := added_messages(self._load(data))) is not None:
            base = self._base_of(step.event, step.base)
            if base is None or base is not self.step((step.key[0], base.key[1])):
                return
            yield (step := base), seqs

    def history(self, step: Step, channel: str) -> tuple[Step | None, list[Write]]:
        """For a `DeltaChannel`: the nearest ancestor that has its value, and the writes since, oldest first."""
        writes: list[Write] = []
        for ancestor in self.ancestors(step):
            writes += reversed([write for write in self.writes(ancestor.key) if write.channel == channel])
            if tree_key(channel) in (ancestor.channels or ()):
                return ancestor, writes[::-1]
        return None, writes[::-1]

    def writes(self, key: Key) -> list[Write]:
        """A checkpoint's writes in order. An ordinary write keeps its first value, and a special one its last."""
        self._read_back(lambda: self._has_read_all_from(key[1]))
        kept: dict[tuple[str, int], Write] = {}
        for event in sorted(self._tasks.get(key, ()), key=lambda event: event.seq):
            for write in self.writes_in(event):
                if write.position < 0 or (write.task, write.position) not in kept:
                    kept[write.task, write.position] = write
        return sorted(kept.values(), key=lambda write: write[:3])

    def writes_in(self, event: Event) -> list[Write]:
        """The writes of one task's event."""
        data = event.data
        rows = self._load(data)
        with reading(event):
            step = self._base_of(event, event.seq - data["base"] if "base" in data else None)
            base = Base(self.tree(step) if step else {})
            return [Write(data["path"], data["task"], index, name, base.apply(patch)) for index, name, patch in rows]

    def forms(self, seqs: Collection[int]) -> Iterator[tuple[int, int, Form]]:
        """For each of these seqs: itself, the seq of the event that has its content, and its value's form."""
        repeating: dict[int, list[tuple[int, Form]]] = {}
        for seq, form in self._forms_at(seqs):
            if "repeats" in form:
                repeating.setdefault(seq - form["repeats"], []).append((seq, form))
            else:
                yield seq, seq, form
        for origin, original in self._forms_at(repeating):
            content = (original.get("message") or original["value"])["content"]
            for seq, form in repeating[origin]:
                yield seq, origin, {"message": form["message"] | {"content": content}}

    def _forms_at(self, seqs: Collection[int]) -> Iterator[tuple[int, Form]]:
        missing = set(seqs)
        for event in self.source.at(sorted(seq for seq in missing if 0 <= seq < self.length)):
            if event.type in (MESSAGE, VALUE) and (form := event.data):
                missing.remove(event.seq)
                yield event.seq, form
        if missing:
            raise CorruptLogError(f"a checkpoint refers to a value at seq {min(missing)}, which the log lacks")

    def _base_of(self, event: Event, seq: int | None) -> Step | None:
        if seq is None:
            return None
        if seq not in self._by_seq:
            self._read_back(lambda: self._start <= seq)
        if seq >= event.seq or seq not in self._by_seq:
            raise CorruptLogError(f"the event at seq {event.seq} builds on a checkpoint that the log lacks")
        return self._by_seq[seq]

    def _has_read_all_from(self, checkpoint_id: str) -> bool:
        return self._unread_bound is not None and self._unread_bound < checkpoint_id

    def _read_back(self, is_enough: Callable[[], bool]) -> None:
        while self._start > 0 and not is_enough():
            width = min(max(_FIRST_WINDOW_EVENTS, self.length - self._start), _WIDEST_WINDOW_EVENTS)
            start = max(self._start - width, 0)
            for event in list(self.source.at(range(start, self._start))):
                self._index(event)
            self._start = start

    def _index(self, event: Event) -> None:
        """Events may come in any order."""
        if event.type not in (STEP, TASK) or not (data := event.data):
            return
        self._size += len(event.line) + _ENTRY_BYTES
        with reading(event):
            key = ns, checkpoint_id = data.get("ns", ""), data["id"]
            self._greatest_id = max(self._greatest_id, checkpoint_id)
            if event.type == TASK:
                self._tasks.setdefault(key, []).append(event)
                return
            step = Step(event, key, event.seq - data["base"] if "base" in data else None, "hidden" in data)
            self._by_seq[event.seq] = step
            self.newest = _later(self.newest, step)
            self._steps[key] = _later(self._steps.get(key), step)
            if not step.is_hidden and (ns not in self._latest or checkpoint_id >= self._latest[ns].key[1]):
                self._latest[ns] = self._steps[key]
            if "late" not in data and (self._unread_bound is None or checkpoint_id < self._unread_bound):
                self._unread_bound = checkpoint_id
            for transcript_id in data.get("heads", ()):
                self._transcripts[ns, transcript_id] = _later(self._transcripts.get((ns, transcript_id)), step)


def _later(known: Step | None, step: Step) -> Step:
    return known if known and known.event.seq > step.event.seq else step


@contextmanager
def reading(event: Event) -> Iterator[None]:
    """Anyone can append an event of these types, so one of the wrong shape is reported as damage."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CorruptLogError(f"the event at seq {event.seq} is no {event.type!r} that can be read") from error
