"""`store.transcript`: what the user saw, in pages, for turns, the harness's logs and two of the SDKs."""

import asyncio
import random

import pytest

import turnlog
import turnlog.aio
from tests.storage.conversation.test_mappings import (
    A2,
    CHAT,
    KEPT,
    PARALLEL,
    SEGMENT,
    compaction,
    entry,
    listing,
    result,
    use,
    uuid_of,
)
from tests.support.reads import counting_rows
from tests.support.transcripts import in_pages, words

ENTRIES, ITEMS = "claude-agent/entries", "openai-agents/items"


def text(words):
    return [{"type": "text", "text": words}]


class Chat:
    """Writes random turns, and keeps beside them what its user has seen."""

    def __init__(self, writer, chance):
        self.writer, self.chance, self.seen, self.count = writer, chance, [], 0
        self.stands_for = {}  # By the seq of each message on the surface: the words of `seen` that it stands for.

    def say(self, record):
        self.count += 1
        self.seen.append(word := f"w{self.count}")
        record(word)
        return word

    def surface(self):
        """The seqs of the visible messages but the system prompt."""
        return list(self.writer._log.validator().surface)[1:]

    def turn(self):
        with self.writer.turn(system=f"Prompt {self.chance.randrange(3)}") as turn:
            self.note(self.say(turn.user))
            if self.chance.random() < 0.3:
                self.stands_for[self.surface()[-1]].append(self.say(lambda word: break_off(turn, word)))
            if self.chance.random() < 0.4:
                self.note(call := self.say(lambda word: turn.tool_call(word, {}, id=word)))
                self.note(self.say(lambda word: turn.tool_result(call, word)))
                if self.chance.random() < 0.5:
                    self.prune()
            self.note(self.say(turn.assistant))
            if self.chance.random() < 0.25:
                self.take_back(turn)
        if self.chance.random() < 0.3:
            before = self.surface()
            if self.writer.compact("Summary", keep_last=self.chance.randrange(6)):
                [summary] = set(self.surface()) - set(before)
                gone = [seq for seq in before if seq not in self.surface()]
                self.stands_for[summary] = [word for seq in gone for word in self.stands_for[seq]]

    def note(self, word):
        self.stands_for[self.surface()[-1]] = [word]

    def prune(self):
        seq = self.surface()[-1]
        data = next(self.writer._log.state.ranges.rows(seq, seq))["data"]
        data["message"]["content"] = text("Shorter")
        self.stands_for[self.replace("tool/result", data, [seq])] = self.stands_for[seq]

    def take_back(self, turn):
        """Rewind over any stretch of messages, or put an edit of the user's in its place."""
        seqs = self.surface()
        first = self.chance.randrange(len(seqs))
        seqs = seqs[first : first + self.chance.randrange(1, 6)]
        gone = [word for seq in seqs for word in self.stands_for[seq]]
        self.count += 1
        edit = [f"w{self.count}"] if gone and self.stands_for[seqs[0]] and self.chance.random() < 0.5 else []
        message = {"id": f"m{self.count}", "content": text(*edit) if edit else []}
        try:
            if edit:
                seq = self.replace("user/message", message | {"role": "user", "source": {"kind": "user"}}, seqs)
            else:
                message |= {"role": "developer", "source": {"kind": "rewind"}}
                step = self.writer._log.validator().turns.step
                seq = self.replace("developer/message", {"turn": turn.number, "step": step, "message": message}, seqs)
        except turnlog.InvalidEventError as error:
            assert "part the tool call" in str(error)
            return
        self.stands_for[seq] = edit
        if gone:
            self.seen[self.seen.index(gone[0]) : self.seen.index(gone[-1]) + 1] = edit

    def replace(self, kind, data, seqs):
        span = {"op": "replace", "startSeq": seqs[0], "endSeq": seqs[-1]}
        return self.writer.append(kind, data, surface_op=span, source_event_seqs=sorted(seqs)).seq


def break_off(turn, word):
    with pytest.raises(TimeoutError), turn.stream() as stream:
        stream.text(word[0])
        stream.text(word[1:])
        raise TimeoutError


def random_turns(writer, chance):
    chat = Chat(writer, chance)
    for _ in range(25):
        chat.turn()
    return chat.seen


def random_items(writer, chance):
    """Items that are added, popped, cleared and compacted."""
    seen, held = [], []  # For each item that the SDK holds, the words that it stands for.
    for number in range(120):
        roll = chance.random()
        if roll < 0.7:
            added = [f"w{number}.{index}" for index in range(chance.randrange(1, 4))]
            writer.append(
                ITEMS, {"items": [{"role": chance.choice(["user", "assistant"]), "content": it} for it in added]}
            )
            seen, held = seen + added, held + [[word] for word in added]
        elif roll < 0.88 and held:
            writer.append("openai-agents/pop", {})
            gone = held.pop()
            seen = [word for word in seen if word not in gone]
        elif roll < 0.99 and held:
            count = chance.choice([None, chance.randrange(1, len(held) + 1)])
            writer.append("openai-agents/replace", {"items": [{"type": "compaction"}], "count": count})
            start = -count if count else 0
            held[start:] = [[word for each in held[start:] for word in each]]
        else:
            writer.append("openai-agents/clear", {})
            seen, held = [], []
    return seen


def random_entries(writer, chance):
    """Turns with parallel calls, rewinds and compactions, in events that end anywhere."""
    entries, seen, last, ends = [], [], None, []
    for number in range(90):
        question, answer = f"q{number}", f"a{number}"
        entries.append(entry(question, last, "user"))
        seen, last = [*seen, question], question
        calls = [f"c{number}.{index}" for index in range(chance.choice([0, 0, 1, 4]))]
        for call in calls:
            entries.append(entry(call, last, "assistant", use(call), answer=f"m{number}"))
            last = call
        for call in calls:
            entries.append(entry(last := f"result {call}", call, "user", result(call)))
        entries += [entry(answer, last, "assistant"), {"type": "custom-title"}]
        seen, last = [*seen, *calls, *map(str.upper, calls), answer], answer
        ends.append((last, seen))
        if chance.random() < 0.1 and number < 89:
            ends = ends[: -chance.randrange(1, 20)] or ends[:1]
            last, seen = ends[-1]
        if chance.random() < 0.1:
            boundary, summary = compaction(f"S{number}")
            entries += [boundary | {"logicalParentUuid": uuid_of(last)}, summary]
            last = f"S{number}"
    while entries:
        count = chance.randrange(1, 12)
        writer.append(ENTRIES, {"entries": entries[:count]})
        entries = entries[count:]
    return seen


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("write", [random_turns, random_items, random_entries])
def test_the_pages_add_up_to_all_that_the_user_saw(tmp_path, write, seed):
    chance = random.Random(seed)
    with turnlog.open(tmp_path / "s.db") as store:
        with store.create("s") as writer:
            seen = write(writer, chance)
        whole = store.transcript("s")
        assert words(whole) == seen
        assert in_pages(store, "s", chance) == whole
        events = store.read("s").events
        assert all(events[it["seq"]].time == it["time"] for it in whole)


def test_every_backend_gives_the_same_blocking_and_with_asyncio(any_store):
    with any_store.create("s") as writer:
        seen = random_turns(writer, random.Random(100))
        assert words(any_store.transcript("s")) == seen
    with turnlog.Store(any_store.settings) as other:
        assert words(in_pages(other, "s", random.Random(0))) == seen
        assert asyncio.run(turnlog.aio.AsyncStore(other).transcript("s", last=1)) == other.transcript("s")[-1:]
    assert words(any_store.transcript(any_store.fork("s").id)) == seen


def test_a_message_is_that_of_messages_with_its_seq_and_time(store):
    with store.create("s") as writer, writer.turn(system="Secret") as turn:
        turn.user("Rain?")
        writer.append("user/message", {"id": "c", "role": "user", "source": {"kind": "hook"}, "content": text("Cwd")})
        turn.tool_result(turn.tool_call("weather", {}), "")
        turn.assistant("Yes.")
    events, (_, question, _, *rest) = store.read("s").events, store.messages("s")
    expected = [
        it | {"seq": seq, "time": events[seq].time} for it, seq in zip([question, *rest], (3, 5, 7, 10), strict=True)
    ]
    assert store.transcript("s") == expected
    assert store.transcript("s", last=2) == expected[1:] and store.transcript("s", last=0) == []
    with pytest.raises(turnlog.SessionNotFoundError, match="no visible message"):
        store.transcript("s", before="c")
    with pytest.raises(ValueError, match="last"):
        store.transcript("s", last=-1)


def test_a_compaction_around_a_change_of_the_prompt_takes_nothing_back(store):
    with store.create("s") as writer:
        for word in ("a", "b"):
            with writer.turn(system="Prompt") as turn:
                turn.user(word)
                message = {
                    "id": f"p{word}",
                    "role": "system",
                    "source": {"kind": "system-prompt"},
                    "content": text("More"),
                }
                turn.assistant(word.upper())
                if word == "b":
                    writer.append("system/message", {"turn": 2, "step": 1, "message": message})
                    turn.user("c")
        writer.compact("Summary")
    assert "developer/message" in [event.type for event in store.events("s")]
    assert words(store.transcript("s")) == ["a", "A", "b", "B", "c"]


def test_an_item_that_a_compaction_kept_can_be_taken_back(store):
    a, b, c = ({"role": "user", "content": word} for word in "abc")
    with store.create("s") as writer:
        writer.append(ITEMS, {"items": [a, b, c]})
        writer.append("openai-agents/replace", {"items": [{"type": "compaction"}, b, c]})
        writer.append("openai-agents/pop", {})
    assert words(store.transcript("s")) == ["a", "b"]


SEEN = {
    "parallel calls": (PARALLEL, "Hello a b A B Done"),
    "preserved": ([*KEPT, A2], "q1 a1 q2 a2"),
    "preserved, and no answer yet": (KEPT, "q1 a1 q2"),
    "preserved, and answered there": ([*KEPT, entry("a2", "q2", "assistant")], "q1 a1 q2 a2"),
    "a preserved segment": ([*CHAT, *compaction("S", preservedSegment=SEGMENT), A2], "q1 a1 q2 a2"),
    "preserved before the summary": ([*CHAT, *compaction("S", **listing("before S", "q1", "a1")), A2], "q1 a1 q2 a2"),
    "a gap": ([*CHAT, entry("q3", "lost", "user")], "q1 a1 q2 q3"),
    "an error": ([*CHAT, entry("e", "q2", "assistant", isApiErrorMessage=True)], "q1 a1 q2 e"),
    "sent again": ([*CHAT, *CHAT[:2]], "q1 a1 q2"),
    "a long side chain": (
        [*CHAT, *(entry(f"s{at}", f"s{at - 1}" if at else None, "user", isSidechain=True) for at in range(100))],
        "q1 a1 q2",
    ),
}


@pytest.mark.parametrize(("entries", "expected"), SEEN.values(), ids=SEEN)
def test_a_claude_transcript_goes_on_across_compactions(folder, entries, expected):
    with folder.create("s") as writer:
        writer.append(ENTRIES, {"entries": entries})
    assert words(folder.transcript("s")) == expected.split()


def test_a_claude_transcript_is_whole_after_an_import_that_was_repeated_in_part(folder):
    names = [f"q{at}" for at in range(200)]
    made = {"timestamp": "2025-01-01T10:00:00.000Z"}
    entries = [entry(name, parent, "user", **made) for name, parent in zip(names, [None, *names], strict=False)]
    with folder.create("s") as writer:
        for batch in (entries, entries[:100], [{"type": "custom-title"}]):
            writer.append(ENTRIES, {"entries": batch})
    assert words(folder.transcript("s")) == names
    assert words(folder.transcript("s", last=2)) == names[-2:]


def a_turn(writer, number):
    with writer.turn(system=f"It is day {number}.") as turn:
        turn.user(f"q{number}")
        turn.assistant(f"a{number}")
    if number % 7 == 0:
        writer.compact("Summary")


def some_items(writer, number):
    writer.append(ITEMS, {"items": [{"role": "user", "content": f"{letter}{number}"} for letter in "qa"]})
    if number % 7 == 0:
        writer.append("openai-agents/replace", {"items": [{"type": "compaction"}]})


def some_entries(writer, number):
    question = entry(f"q{number}", f"a{number - 1}" if number else None, "user")
    writer.append(ENTRIES, {"entries": [question, entry(f"a{number}", f"q{number}", "assistant")]})


@pytest.mark.slow
@pytest.mark.parametrize("write", [a_turn, some_items, some_entries])
def test_a_page_reads_only_the_end_of_the_log(tmp_path, write):
    with turnlog.open(tmp_path / "s.db") as store, store.create("s") as writer:
        for number in range(700):
            write(writer, number)
    with turnlog.open(tmp_path / "s.db") as store, counting_rows(store) as reads:
        assert words(store.transcript("s", last=20))[::19] == ["q690", "a699"]
    assert 0 < reads.rows < 400


@pytest.mark.slow
def test_the_harnesss_logs_of_every_version(corpus):
    incomplete = compacted = 0
    for root in sorted(path for path in (corpus / "recorded").iterdir() if path.is_dir()):
        with turnlog.open(root) as store:
            for info in store.list():
                try:
                    sent = store.messages(info.id)
                except turnlog.CorruptLogError:
                    with pytest.raises(turnlog.CorruptLogError):
                        store.transcript(info.id)
                    continue
                whole = store.transcript(info.id)
                ids = [it["id"] for it in whole]
                said = [
                    it["id"] for it in sent if it["role"] in ("assistant", "tool") or it["source"]["kind"] == "user"
                ]
                assert [each for each in ids if each in said] == said
                assert store.transcript(info.id, last=1, before=ids[-1])[-1:] == whole[-2:-1] if ids else not said
                incomplete += sum("incomplete" in it for it in whole)
                compacted += sum(it["role"] == "user" and it["id"] not in said for it in whole)
    assert incomplete and compacted
