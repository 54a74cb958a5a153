"""Sorts out seqs that occur twice: it drops a batch that was written again, and separates the rows of two writers."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from operator import attrgetter

from turnlog.format import jsontext
from turnlog.format.repairs.fault import Fault
from turnlog.format.repairs.log import CHUNKS, GAP, MESSAGES, Item, placeholder
from turnlog.format.rows import END_SEED, Row
from turnlog.format.shapes import member

_SEQ = attrgetter("seq")
_BOUNDS = ("turn/start", "turn/end", "step/start", "step/end")


class Branch:
    """The rows of one writer, which follow its parent's events before the seq `start`."""

    def __init__(self, parent: "Branch | None", start: int) -> None:
        self.parent = parent
        self.start = self.end = start
        self.items: list[Item] = []
        self.last_real = -1  # The last seq that no recovering process would have generated.

    @property
    def is_only_closers(self) -> bool:
        """Whether a process that took the session for crashed could have written all of it."""
        return bool(self.items) and self.last_real < 0

    @property
    def is_live(self) -> bool:
        """Whether it ends as a writer at work leaves a log. Closers never stop at the end of a step."""
        return self.last_real >= 0 and (self.items[-1].kind == "step/end" or not _is_generated(self.items[-1]))

    def path(self) -> list[Item]:
        """All its events from seq 0."""
        parts, branch = [self.items], self
        while branch.parent:
            part = branch.parent.items[: bisect_left(branch.parent.items, branch.start, key=_SEQ)]
            if part and part[-1].kind == CHUNKS and part[-1].seq + part[-1].count > branch.start:
                part[-1] = split(part[-1], branch.start)[0]
            parts.append(part)
            branch = branch.parent
        return [item for part in reversed(parts) for item in part]

    def owner_of(self, seq: int) -> "Branch":
        """The branch, this one or an ancestor, that holds this one's event at that seq."""
        branch = self
        while branch.parent and seq < branch.start:
            branch = branch.parent
        return branch

    def place_before(self, seq: int) -> tuple[object, ...]:
        """The type and numbers of the last start or end of a turn or step before that seq."""
        branch = self
        while True:
            for index in reversed(range(bisect_left(branch.items, seq, key=_SEQ))):
                if (item := branch.items[index]).kind in _BOUNDS:
                    return item.kind, item.data.get("turn"), item.data.get("step")
            if branch.parent is None:
                return ()
            branch, seq = branch.parent, min(seq, branch.start)

    def agrees_until(self, item: Item, seq: int) -> int:
        """The first of the item's seqs, from `seq` on, at which this branch does not have the same event."""
        while seq < min(item.seq + item.count, self.end):
            items = self.owner_of(seq).items
            if not (alike := _alike(items[bisect_right(items, seq, key=_SEQ) - 1], item, seq)):
                break
            seq += alike
        return seq


class Branches:
    """Sorts the items of a log into branches, one for each time that a writer went on from an earlier seq.

    Most often the second writer only took the session for crashed, and wrote *closers*: a stand-in result, the ends of
    the step and turn, and a resume marker. They can land anywhere among the rows of the first writer, which is *live*.
    """

    def __init__(self, items: Sequence[Item]) -> None:
        self.faults: dict[Fault, None] = {}  # In order, each once.
        self.is_cut_short = False  # The rest of the log is too damaged to be read.
        # The branch to keep: the one with the latest message. A tie goes to the latest row. Closers do not count.
        self.main = self._current = Branch(None, 0)
        self.tie: int | None = None  # The first seq from which it cannot be told whose rows are whose.
        self.all = [self.main]
        self._waiting: dict[int, Branch] = {}  # The other branches, by the seq with which they would go on.
        self._overtaken: dict[Branch, tuple[Branch, int]] = {}  # By a waiting branch, one that came to its seq too.
        self._last_message: tuple[Branch, int] | None = None
        self._repeat_end: int | None = None
        self._after_damage = False
        for index, item in enumerate(items):
            if item.kind == GAP:
                self.add_gap("damaged-row", item.data["problem"])
            else:
                self._add(item, (items[later] for later in range(index, len(items))))

    @property
    def next_seq(self) -> int:
        """The seq with which the latest row's branch would go on."""
        return self._current.end

    def report(self, kind: str, seq: int, problem: str, action: str | None = None) -> None:
        """Record a fault."""
        self.faults[Fault(kind, seq, problem, action)] = None

    def add_gap(self, kind: str, problem: str) -> None:
        """Record that something is lost after the latest row."""
        self.report(kind, self.next_seq, problem)
        self._append(placeholder(GAP, self.next_seq))
        self._after_damage = True

    def _add(self, item: Item, upcoming: Iterator[Item]) -> None:
        if live := self._live_owner(item, upcoming):
            if self.next_seq == item.seq:
                self._overtaken.pop(live, None)
                self._overtaken[self._current] = live, item.seq
            self._switch_to(self._waiting.pop(item.seq))
        elif item.seq < self.next_seq:
            if (rest := self._without_repeat(item)) is None:
                return
            item = rest
        if item.seq != self.next_seq:
            self._find_branch(item)
        if (rival := self._waiting.get(item.seq)) and rival.last_real >= 0:
            self._overtaken[rival] = self._current, item.seq
        self._repeat_end, self._after_damage = None, False
        self._append(item)

    def others(self) -> Iterator[tuple[Branch, int, bool]]:
        """Each branch that goes another way than the main one, from which seq, and whether it is worth keeping."""
        taken: dict[Branch, int] = {}  # How far the branches that are kept follow each one.
        for branch in [self.main, *reversed(self.all)]:
            first = taken.get(branch, branch.start)
            is_kept = branch is self.main or self._has_news(branch, first)
            if branch is not self.main and first < branch.end:
                yield branch, first, is_kept
            if is_kept:
                taken[branch] = branch.end
                while branch.parent and taken.get(branch.parent, -1) < branch.start:
                    taken[branch.parent] = branch.start
                    branch = branch.parent

    def _has_news(self, branch: Branch, first: int) -> bool:
        """Whether it has a real event, from `first` on, that the main branch lacks."""
        for item in branch.items:
            start = max(first, item.seq)
            if item.kind == GAP and item.seq >= first:
                return True
            if not _is_generated(item) and self.main.agrees_until(item, start) < item.seq + item.count:
                return True
        return False

    def _append(self, item: Item) -> None:
        branch = self._current
        branch.items.append(item)
        branch.end = item.seq + item.count
        if _is_generated(item):
            return
        branch.last_real = max(item.seq, branch.end - 1)
        if branch in self._overtaken:
            self._check_tie(branch, *self._overtaken.pop(branch))
        if item.kind in MESSAGES:
            self._last_message = branch, item.seq
        if branch is not self.main:
            speaker, seq = self._last_message or (branch, branch.start)
            self.main = branch if branch.owner_of(seq) is speaker else self.main

    def _check_tie(self, one: Branch, other: Branch, seq: int) -> None:
        """Decline if two branches went on from one seq at the same point of a turn: either's rows would fit either."""
        if self.tie is None and other.last_real >= seq and one.place_before(seq) == other.place_before(seq):
            self.tie = seq
            self.report(
                "crossed-writers", seq, "two processes both went on from here, and whose rows are whose is lost"
            )

    def _live_owner(self, item: Item, upcoming: Iterator[Item]) -> Branch | None:
        """Who owns a row that comes after closers: the live writer, if it is waiting at that seq.

        The exception is a row that the closing process can be shown to have written: one more closer, a copy of its
        closers, or the beginning of its own next turn while the live writer's turn is still open.
        """
        closers, live, seq = self._current, self._waiting.get(item.seq), item.seq
        if not (closers.is_only_closers and live and live.is_live and closers.start < seq <= closers.end):
            return None
        if seq < closers.end:
            return None if seq == self._repeat_end else live
        if closers.items[-1].kind not in ("turn/end", END_SEED) or item.kind == END_SEED:
            return None
        telling = _first_to_show_its_writer(upcoming, seq)
        is_turn_open = live.place_before(seq)[:1] not in ((), ("turn/end",))
        return None if telling is None or (telling.kind == "turn/start" and is_turn_open) else live

    def _switch_to(self, branch: Branch) -> None:
        self._waiting[self._current.end], self._current = self._current, branch

    def _without_repeat(self, item: Item) -> Item | None:
        """What is left of the item after its leading events that are already there."""
        start, seq = item.seq, self._current.agrees_until(item, item.seq)
        if seq == start:
            return item
        if start != self._repeat_end:
            self.report("repeated-rows", start, "rows are written a second time", "drop the copy")
        self._repeat_end = seq
        return None if seq == start + item.count else split(item, seq)[1]

    def _find_branch(self, item: Item) -> None:
        """Go on with a branch that waits at the item's seq, or begin a new one there, or record a gap."""
        seq, current = item.seq, self._current
        # Rows that only generated ones follow are the place to go on from, even if an older branch would fit too.
        overwrites_closers = current.last_real < seq < current.end and seq >= current.start
        if seq in self._waiting and not overwrites_closers:
            self._switch_to(self._waiting.pop(seq))
        elif seq < current.end:
            self._switch_to(Branch(current.owner_of(seq), seq))
            self.all.append(self._current)
        else:
            if not self._after_damage:
                self.report("missing-rows", current.end, f"the log lacks {seqs(current.end, seq)}")
            self._append(placeholder(GAP, current.end, seq - current.end))


def seqs(start: int, end: int) -> str:
    """A range of seqs, with its end excluded, in words."""
    return f"seq {start}" if end == start + 1 else f"seqs {start} to {end - 1}"


def _is_generated(item: Item) -> bool:
    """Whether a process that took the session for crashed could have written it."""
    if item.kind == "tool/result":
        return str(member(item.data, "message", "id")).startswith("interrupted-tool-result-")
    if item.kind == "turn/end":
        return bool(member(item.data, "reason", "kind") == "interrupted")
    return item.kind == "step/end" or (item.kind == END_SEED and not item.is_cut)


def _first_to_show_its_writer(items: Iterator[Item], first_seq: int) -> Item | None:
    """Among consecutive rows, the first that names a turn, or a leading one that goes on with a compaction."""
    seq = first_seq
    for item in items:
        if item.seq != seq or item.kind == GAP:
            break
        if item.replaces or item.kind in ("compaction/summary", "compaction/end"):
            if seq == first_seq:  # Closers abandon a compaction, so their writer would not go on with it.
                return item
        elif type(member(item.data, "turn")) is int:
            return item
        seq += item.count
    return None


def _alike(stored: Item, item: Item, seq: int) -> int:
    """How many events from `seq` on the two have in common. They may be packed differently."""
    if stored.kind != CHUNKS or item.kind != CHUNKS:
        return int(stored.kind != GAP and jsontext.equal(stored.row, item.row))
    end = min(stored.seq + stored.count, item.seq + item.count)
    pairs = zip(_chunks(stored, seq, end), _chunks(item, seq, end), strict=True)
    return next((alike for alike, pair in enumerate(pairs) if not jsontext.equal(*pair)), end - seq)


def _chunks(item: Item, start: int, end: int) -> Iterator[Row]:
    """The time and payload of the item's chunk events in this range."""
    row, data = item.row, item.data
    if "seq0" not in row:
        yield {"time": row["time"], "data": data}
        return
    first, is_call = start - item.seq, tokens_key(row) == "args"
    time = row["time0"] + sum(data["dt"][:first])
    chunk = {key: data[key] for key in ("index", "id", "name") if key in data}
    chunk["type"] = row["type"].replace("-chunks", "-delta")
    for place in range(first, end - item.seq):
        time += data["dt"][place - 1] if place > first else 0
        delta = chunk | {"argumentsDelta" if is_call else "text": data[tokens_key(row)][place]}
        yield {"time": time, "data": {"turn": data.get("turn"), "step": data.get("step"), "chunk": delta}}


def tokens_key(packed: Row) -> str:
    """The member in which a packed row keeps its tokens."""
    return "args" if packed["type"] == "tool-call-chunks" else "texts"


def split(item: Item, seq: int) -> tuple[Item, Item]:
    """A packed row as two, the second beginning at `seq`."""
    row, data, key, count = item.row, item.data, tokens_key(item.row), seq - item.seq
    left = row | {"data": data | {"dt": data["dt"][: count - 1], key: data[key][:count]}}
    right = row | {"seq0": seq, "time0": row["time0"] + sum(data["dt"][:count])}
    right["data"] = data | {"dt": data["dt"][count:], key: data[key][count:]}
    return Item(CHUNKS, item.seq, item.seq, left, count), Item(CHUNKS, seq, seq, right, item.count - count)
