"""Later system messages change the prompt. Neither a summary nor a new prompt may leave the wrong one in force."""

import pytest

import turnlog
from tests.format.logs import Log, keep, put, text
from tests.support import harness
from turnlog.format.repairs.log import Options
from turnlog.format.repairs.mending import mend


def active(name, order, index, **more):
    return {"name": name, "state": "active", "order": order, "contentIndex": index, **more}


def say(log, texts, **source):
    log.system([text(each) for each in texts])
    log.rows[-1]["data"]["message"]["source"] |= source


def changed(padding=0, **header):
    """Three turns. The second changes one section and retires another, and the third adds one."""
    log = Log(**header)
    log.start_turn(), log.start_step()
    say(log, ["Cook.", "Grams.", "Brief."], sections=[active("who", -1, 0), active("u", 1, 1), active("len", 5, 2)])
    log.user(), log.assistant(), log.next_turn()
    retired = {"name": "len", "state": "retired", "noticeIndex": [2]}
    say(log, ["Now:", "Cups.", "Void."], sections=[active("u", 1, 1, noticeIndex=[0]), retired])
    log.user(), log.assistant(), log.next_turn()
    log.user()
    say(log, ["Kind."], sections=[active("tone", 1, 0)], complete=True)
    log.assistant(), log.end_step(), log.end_turn()
    for _ in range(padding):
        log.add("plan/mode", {})
    return log


PROMPTS = [["Cook.", "Grams.", "Brief."], ["Now:", "Cups.", "Void."], ["Kind."]]


def prompts(store):
    messages = store.messages("s")
    assert messages == store.read("s").messages()
    return [[block["text"] for block in each["content"]] for each in messages if each["role"] == "system"]


def roles(store):
    return [message["role"] for message in store.messages("s")]


@pytest.mark.parametrize("padding", [0, 200], ids=["unfolded", "from a checkpoint"])
@pytest.mark.parametrize(
    ("keep_last", "expected"),
    [
        (0, "system system system user"),
        (2, "system system user user system assistant"),
        (4, "system user system user assistant user system assistant"),
    ],
)
def test_a_summary_leaves_the_changes_visible(location, padding, keep_last, expected):
    with turnlog.open(location) as store:
        keep(store, changed(padding))
        store.resume("s").close()
    with turnlog.open(location) as store:
        with store.resume("s") as writer:
            assert writer.compact("So far.", keep_last=keep_last)
        assert (prompts(store), roles(store)) == (PROMPTS, expected.split())
        assert turnlog.verify(store).ok
        mended = mend(store.stat("s").header, [b"".join(event.line for event in store.events("s"))], Options())
        assert mended.faults == []


def test_a_later_summary_needs_no_turn_of_its_own(store):
    keep(store, changed())
    with store.resume("s") as writer:
        writer.compact("So far.")
        with writer.turn() as turn:
            turn.user("Next")
        writer.compact("Further.")
        assert not writer.compact("Nothing.", keep_last=1)
    assert [event.type for event in store.events("s")].count("turn/start") == turn.number == 5
    assert (prompts(store), roles(store)) == (PROMPTS, ["system"] * 3 + ["user"])


@pytest.mark.parametrize("in_step", [True, False])
def test_a_turn_goes_on_after_such_a_summary(store, in_step):
    keep(store, changed())
    with store.resume("s") as writer, writer.turn() as turn:
        assert in_step or writer.compact("So far.")
        call_id = turn.tool_call("ls", {})
        assert not in_step or writer.compact("So far.")
        turn.tool_result(call_id, "a.txt")
        turn.assistant("Done")
    assert (prompts(store), roles(store)[3:]) == (PROMPTS, ["user", "assistant", "tool", "assistant"])


@pytest.mark.parametrize("padding", [0, 200], ids=["unfolded", "from a checkpoint"])
@pytest.mark.parametrize("prompt", [["Poet."], ["Cook.", "Grams.", "Brief."]], ids=["new", "as the first was"])
def test_a_new_prompt_replaces_the_changes_too_and_is_written_once(location, padding, prompt):
    with turnlog.open(location) as store:
        keep(store, changed(padding))
        store.resume("s").close()
    for _ in range(2):
        with turnlog.open(location) as store, store.resume("s") as writer:
            with writer.turn(system=[text(each) for each in prompt]) as turn:
                turn.user("Hello")
            assert prompts(store) == [prompt]
            written = [event.data["message"] for event in store.events("s") if event.type == "system/message"]
            assert [len(message["content"]) for message in written[3:]] == [0, 0, len(prompt)]


def test_a_checkpoint_from_before_changes_were_noted_still_finds_them(location, monkeypatch):
    with turnlog.open(location) as store, monkeypatch.context() as earlier:
        earlier.setattr("turnlog.format.v4.surface.Surface.fold_prompt_changes", lambda surface: None)
        keep(store, changed(200))
        with store.resume("s") as writer:
            writer.append("plan/mode", {})
    with turnlog.open(location) as store:
        with store.resume("s") as writer, writer.turn(system="Poet.") as turn:
            turn.user("Hello")
        assert prompts(store) == [["Poet."]]


@pytest.mark.slow
@harness.needs_harness
@pytest.mark.parametrize("write", ["summary", "prompt"])
def test_the_harness_reads_the_same_and_goes_on(tmp_path, write):
    root = tmp_path / "sessions"
    put(root, changed(cwd=str(tmp_path)))
    with turnlog.open(root) as store:
        with store.resume("s") as writer:
            if write == "summary":
                writer.compact("So far.", keep_last=2)
            else:
                with writer.turn(system="Poet.") as turn:
                    turn.user("Hello")
        assert harness.read(root)["s"]["messages"] == store.messages("s")
        harness.resume(root, "s")
        assert roles(store)[-1] == "assistant"
