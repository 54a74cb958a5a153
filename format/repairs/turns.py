"""Rules that put every row inside the turn and step that it needs, with the system message first."""

from typing import Any

from turnlog.format.repairs.log import CHUNKS, GAP, MESSAGES, OPAQUE, REWIND, UPDATES, Item, Log, placeholder
from turnlog.format.rows import END_SEED
from turnlog.format.step import queues_next_turn

_IN_STEP = frozenset({*MESSAGES, CHUNKS, "assistant/attempt", "tool/call"} - {"user/message"})
_DISPATCHES = ("tool/ptc-dispatch-start", "tool/ptc-dispatch")
_REQUESTS = ("request/header", "request/context")
_OUTSIDE = "outside-turn"


def idle_pruning(log: Log) -> None:
    """Undo the shortening of results after the last turn. Nothing rests on it, and the originals are still there."""
    tail: list[Item] = []
    for item in reversed(log.items):
        if item.kind == "compaction/prune" or (item.kind == "tool/result" and item.replaces):
            tail.append(item)
        elif item.kind == "turn/end" and {each.kind for each in tail} == {"compaction/prune", "tool/result"}:
            for each in tail:
                log.set_aside(_OUTSIDE, each, "a tool result is shortened after the last turn")
            return
        elif item.kind != END_SEED:
            return


def restarted_turns(log: Log) -> None:
    """Number turns in order where, after a closed turn, the count starts again."""
    latest, shift, in_turn = 0, 0, False
    for item in log.items:
        stored = None if item.kind == OPAQUE else item.data.get("turn")
        if type(stored) is not int:
            continue
        if item.kind == "turn/start" and not in_turn and stored <= latest + 1:
            shift = latest + 1 - stored
            if shift:
                log.report(
                    "turn-restart", item, f"turn {stored} comes after turn {latest}", f"make it turn {latest + 1}"
                )
        for row in (item.rows or [item.row]) if shift else ():
            row["data"]["turn"] = stored + shift
        if item.kind in ("turn/start", "step/start", "assistant/message") and stored + shift > latest:
            latest, in_turn = stored + shift, True
        elif item.kind == "turn/end":
            in_turn = False


def turns_and_steps(log: Log) -> None:
    """Supply missing starts and ends, and move rows that came too early or too late into their turn or step."""
    nesting = _Nesting(log)
    for item in log.items:
        nesting.take(item)
    log.items = nesting.finish()
    numbers = {}
    for item in log.of_kind("step/start", "assistant/message", *UPDATES):
        if item.kind == "step/start":
            numbers = {key: item.data.get(key) for key in ("turn", "step")}
        elif item.joins_step:
            item.data.update(numbers)


class _Nesting:
    """Takes a log's items in order, and keeps track of the open turn and step as the format's rules would."""

    def __init__(self, log: Log) -> None:
        self._log = log
        # Each list is a place to which a later row can still be added.
        self._places: list[list[Item]] = [[]]
        self._turn = self._step = 0  # The latest ones.
        self._in_turn = self._in_step = False
        # Just before the end of the latest turn and step, for as long as a late row may still go there.
        self._turn_end: list[Item] | None = None
        self._step_end: list[Item] | None = None
        self._implied: dict[str, list[Item]] = {}  # The open turn's or step's start, if we supplied it.
        self._deferred: list[Item] = []  # Until a step opens.
        self._has_head = False
        self._prompt: Any = ""
        self._is_lost = False  # Nothing can be judged until the next turn.
        self._previous: Item | None = None
        self._answered = {item.step for item in log.of_kind("assistant/message")}
        self._shortened_idle = _shortened_between_turns(log)
        kinds = [item.kind for item in log.items]
        self._rewind_steps = {
            log.items[place]: log.items[place + 2]
            for place in range(len(kinds) - 2)
            if kinds[place + 1] == REWIND and (kinds[place], kinds[place + 2]) == ("step/start", "step/end")
        }
        self._dropped: set[Item] = set()  # From where they are stored.

    def take(self, item: Item) -> None:
        kind = item.kind
        if item.is_cut:
            self._turn_end = self._step_end = None
            self._put(item)
        elif kind == GAP:
            self._lose(item)
        elif kind in ("turn/start", "step/start") and self._repeats_previous(item):
            self._log.set_aside("repeated-start", item, f"the {kind.removesuffix('/start')} has just started")
            self._put(item)
            return
        elif kind == "turn/start":
            self._start_turn(item)
        elif self._is_lost or item in self._dropped:
            pass
        elif kind == "step/start":
            self._start_step(item)
        elif kind in ("step/end", "turn/end"):
            self._end(item)
        elif kind == REWIND or item.joins_step:
            self._fit(item, self._in_step, self._step_end, None)
        elif self._needs_a_turn(item):
            self._fit(item, self._in_turn, self._turn_end, "it comes when no turn is open")
        elif kind in _REQUESTS:
            self._request(item)
        elif kind in ("tool/call", "tool/result"):
            self._pass_tool_row(item)
        elif kind in _IN_STEP:
            self._place_in_step(item)
        else:
            if kind == "compaction/start" and item.data.get("turn", 0) is None:  # It says that no turn is open.
                self._end_forgotten_turn(item)
            self._put(item)
        self._previous = item

    def finish(self) -> list[Item]:
        if self._deferred:
            last = self._deferred[-1]
            self._open(last)
            self._close_turn(last)
        return [item for place in self._places for item in place]

    def _repeats_previous(self, item: Item) -> bool:
        previous = self._previous
        return previous is not None and previous.kind == item.kind and previous.step == item.step

    def _pass_tool_row(self, item: Item) -> None:
        """Leave it where it is, even between steps. The rule for calls moves it to its answer."""
        if item.kind == "tool/call" and not self._in_step:
            self._advance(item)
        if self._in_step:
            self._put(item)
        else:
            self._places[-1].append(item)

    def _needs_a_turn(self, item: Item) -> bool:
        if item.kind == "compaction/prune":
            # It goes where the shortened result goes.
            return any((each.hides or [each])[0] in self._shortened_idle for each in item.hides)
        return item.kind in _DISPATCHES or (item.kind == "tool/result" and item.replaces)

    def _start_turn(self, item: Item) -> None:
        turn = item.step[0]
        if turn == self._turn and self._take_over(item):
            return
        if turn != self._turn + 1 and not self._is_lost:
            self._log.decline("turn-numbering", item, f"a turn is not numbered {self._turn + 1}, which is next")
            self._lose(item)
        if self._log.version < 4 and not self._in_step and queues_next_turn(self._previous and self._previous.row):
            self._close_turn(item)  # No fault: the steps would do the same.
        self._end_forgotten_turn(item)
        self._put(item)
        self._turn, self._step, self._in_turn, self._is_lost = turn or self._turn + 1, 0, True, False
        self._turn_end = self._step_end = None

    def _start_step(self, item: Item) -> None:
        numbers = item.step
        if numbers == (self._turn, self._step) and self._take_over(item):
            return
        if item in self._rewind_steps and not (self._in_turn and numbers == (self._turn, self._step + 1)):
            self._dropped.add(self._rewind_steps[item])
        elif not self._advance(item):
            self._misnumbered(item)

    def _end(self, item: Item) -> None:
        is_step = item.kind == "step/end"
        turn, step = item.step
        if turn != self._turn or (is_step and step != self._step) or not (step if is_step else turn):
            self._misnumbered(item)
        elif not (self._in_step if is_step else self._in_turn):
            self._log.set_aside("repeated-end", item, f"the {'step' if is_step else 'turn'} has already ended")
            self._put(item)
        elif is_step:
            self._close_step(item, end=item)
        else:
            self._end_forgotten_step(item)
            self._close_turn(item, end=item)

    def _request(self, item: Item) -> None:
        """Place a request header. It may wait for the next step, and up to v2 it must if it changes the prompt."""
        header = item.data.get("header")
        prompt = header.get("system", "") if type(header) is dict and self._log.version < 3 else self._prompt
        is_waiting = prompt != self._prompt or bool(self._deferred)
        self._prompt = prompt
        self._fit(item, self._in_step or (self._in_turn and not is_waiting), None, "it comes when no step is open")

    def _fit(self, item: Item, is_in_place: bool, earlier: list[Item] | None, problem: str | None) -> None:
        """Leave the item in place, or else add it to an earlier place, or else keep it for the next step."""
        if is_in_place:
            self._put(item)
            return
        (self._deferred if earlier is None else earlier).append(item)
        if item.kind in MESSAGES:
            self._step_end = None
        if problem:
            action = "move it into the next step" if earlier is None else "move it into the turn before"
            self._log.report(_OUTSIDE, item, problem, action)

    def _place_in_step(self, item: Item) -> None:
        is_unnumbered = item.kind == "assistant/message" and not all(item.step)
        if is_unnumbered and (not self._step or "step/start" in self._implied) and self._turn <= 1:
            # A greeting that an importer put ahead of the conversation.
            self._log.report("early-message", item, "an answer comes before the first step", "make it part of that")
            self._open(item)
            item.data.update(turn=self._turn, step=self._step)
        is_latest = item.step == (self._turn, self._step)
        if is_latest and not self._in_step and self._step_end is not None and self._has_head:
            self._log.report(_OUTSIDE, item, "it comes after the end of its step", "move it into that step")
            self._step_end.append(item)
        elif (is_latest and self._in_step) or (self._proves_its_step(item) and self._advance(item)):
            self._put(item)
        elif item.kind in UPDATES:
            self._log.report("stale-step", item, "it names a step that is not open", "give it the step that it lies in")
            item.joins_step = True
            self._fit(item, self._in_step, self._step_end, None)
        elif item.kind == CHUNKS and item.step > (self._turn, self._step):
            self._log.decline("missing-rows", item, "there are chunks of a step that has no start and no message")
            self._lose(item)
        else:
            self._misnumbered(item)

    def _proves_its_step(self, item: Item) -> bool:
        """Whether the item is reason enough to start the step that it names.

        Chunks with neither a start nor a message are what is left of a lost step, unless the log begins so. An update
        within a step more likely has the wrong numbers.
        """
        if item.kind in UPDATES:
            return not self._in_step
        is_first = self._turn <= 1 and not self._step
        return item.kind != CHUNKS or is_first or item.step in self._answered

    def _advance(self, item: Item) -> bool:
        """Open the step that the item names, if that is the next one."""
        turn, step = item.step
        if self._in_turn and (turn, step) == (self._turn, self._step + 1):
            self._end_forgotten_step(item)
        elif (turn, step) == (self._turn + 1, 1):
            self._end_forgotten_turn(item)
            self._log.report("missing-start", item, f"turn {turn} has no start", "start it")
        else:
            return False
        if item.kind != "step/start":
            self._log.report("missing-start", item, f"step {step} of turn {turn} has no start", "start it")
        self._open(item, start=item if item.kind == "step/start" else None)
        return True

    def _open(self, near: Item, start: Item | None = None) -> None:
        """Open a turn and a step, unless they are open. `start` is the step's stored start, if it has one."""
        if not self._in_turn:
            self._turn, self._step, self._in_turn, self._turn_end = self._turn + 1, 0, True, None
            self._imply("turn/start", {"turn": self._turn}, near)
        if self._in_step:
            return
        self._step, self._in_step, self._step_end = self._step + 1, True, None
        if start:
            self._put(start)
        else:
            self._imply("step/start", {"turn": self._turn, "step": self._step}, near)
        self._has_head = self._has_head or self._log.version < 3  # The step to v3 puts it here.
        self._places[-1] += self._deferred
        self._deferred = []

    def _imply(self, kind: str, data: dict[str, int], near: Item) -> None:
        self._implied[kind] = [self._log.new_item(kind, data, near)]
        self._places += [self._implied[kind], []]

    def _take_over(self, start: Item) -> bool:
        """If the start was needed earlier than it came, it moves to where we supplied one."""
        if place := self._implied.pop(start.kind, None):
            place[0] = start
        return bool(place)

    def _end_forgotten_step(self, near: Item) -> None:
        if self._in_step and "step/start" not in self._implied:
            self._log.report("unclosed-step", near, f"step {self._step} of turn {self._turn} never ends", "end it")
        self._close_step(near)

    def _end_forgotten_turn(self, near: Item) -> None:
        if self._in_turn:
            self._log.report("unclosed-turn", near, f"turn {self._turn} never ends", "end it as interrupted")
        self._close_turn(near)

    def _close_step(self, near: Item, end: Item | None = None) -> None:
        if self._in_step:
            self._in_step, self._step_end = False, self._places[-1]
            self._implied.pop("step/start", None)
            self._places.append([end or self._log.new_item("step/end", {"turn": self._turn, "step": self._step}, near)])

    def _close_turn(self, near: Item, end: Item | None = None) -> None:
        self._close_step(near)
        if self._in_turn:
            self._in_turn, self._turn_end = False, self._places[-1]
            self._implied.clear()
            data = {"turn": self._turn, "reason": {"kind": "interrupted"}}
            self._places.append([end or self._log.new_item("turn/end", data, near)])

    def _put(self, item: Item) -> None:
        if item.kind in MESSAGES or item.kind == "tool/call":
            if any(each.joins_step for each in self._deferred):  # No message may overtake it.
                self._open(item)
            if not self._has_head and item.kind != "system/message":
                self._put_head(item)
            self._has_head, self._step_end = True, None  # No row may go back past a message.
        self._places[-1].append(item)

    def _put_head(self, first: Item) -> None:
        """See to it that a system message comes before the first other message."""
        log = self._log
        self._open(first)
        if log.version < 3:
            log.report("early-message", first, "a message comes before the first step", "start the step ahead of it")
            return
        problem = "the first message is no system message"
        if (head := _overtaken_head(log)) and head.step == (self._turn, self._step):
            self._places[-1].append(head)
            self._dropped.add(head)
            head.is_moved = True
            log.report("no-system-head", first, problem, "move the step's system message ahead of it")
            return
        message = {"id": log.new_id("system", first), "role": "system", "source": log.prompt_source(), "content": []}
        data = {"turn": self._turn, "step": self._step, "message": message}
        self._places[-1].append(log.new_item("system/message", data, first, surfaceOp="append"))
        log.report("no-system-head", first, problem, "put an empty one ahead of it")

    def _misnumbered(self, item: Item) -> None:
        turn, step = item.step
        named = f"step {step} of turn {turn}" if step else f"turn {turn}"
        self._log.decline("turn-numbering", item, f"it names {named}, after step {self._step} of turn {self._turn}")
        self._lose(item)

    def _lose(self, item: Item) -> None:
        """Give up on the rest of the turn."""
        self._put(placeholder(GAP, item.fault_seq))
        self._close_turn(item)
        self._is_lost = True


def _overtaken_head(log: Log) -> Item | None:
    """The first system message, if nothing but input came before it."""
    for item in log.items:
        if item.kind == "system/message" and not item.replaces:
            return item
        if item.kind in _IN_STEP or item.kind == GAP or item.replaces or item.is_cut:
            break
    return None


def _shortened_between_turns(log: Log) -> set[Item]:
    results, in_turn = set[Item](), False
    for item in log.of_kind("turn/start", "turn/end", "tool/result"):
        if item.kind != "tool/result":
            in_turn = item.kind == "turn/start"
        elif not in_turn:
            results.update(item.hides)
    return results
