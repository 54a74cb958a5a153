"""Later system messages change the prompt. Neither a summary nor a new prompt may leave the wrong one in force."""

import pytest

import turnlog
from tests.format.logs import Log, call, keep, put, text
from tests.support import harness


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


IN_FORCE = ["Cook.", "Kind.", "Cups."]


def prompts(store):
    messages = store.messages("s")
    assert messages == store.read("s").messages()
    return [[block["text"] for block in each["content"]] for each in messages if each["role"] == "system"]


def roles(store):
    return [message["role"] for message in store.messages("s")]


@pytest.mark.parametrize("padding", [0, 200], ids=["unfolded", "from a checkpoint"])
@pytest.mark.parametrize(("keep_last", "kept"), [(0, []), (2, ["user", "assistant"])])
def test_a_summary_leaves_the_prompt_in_force_as_the_first_message(location, padding, keep_last, kept):
    with turnlog.open(location) as store:
        keep(store, changed(padding))
        store.resume("s").close()
    with turnlog.open(location) as store:
        with store.resume("s") as writer:
            assert writer.compact("So far.", keep_last=keep_last)
        assert (prompts(store), roles(store)) == ([IN_FORCE], ["system", "user", *kept])
        assert store.messages("s")[0]["source"] == {
            "kind": "system-prompt",
            "sections": [active("who", -1, 0), active("tone", 1, 1), active("u", 1, 2)],
            "reset": True,
            "complete": True,
        }
        assert turnlog.verify(store).ok


def test_a_summary_that_hides_no_change_leaves_the_prompt_alone(store):
    keep(store, changed())
    before = prompts(store)
    with store.resume("s") as writer:
        assert writer.compact("So far.", keep_last=5)
    assert prompts(store) == before and len(before) == 3


def test_a_turn_goes_on_after_such_a_summary(store):
    keep(store, changed())
    with store.resume("s") as writer, writer.turn() as turn:
        turn.user("Next")
        call_id = turn.tool_call("ls", {})
        assert writer.compact("So far.")
        turn.tool_result(call_id, "a.txt")
        turn.assistant("Done")
    assert (prompts(store), roles(store)) == ([IN_FORCE], ["system", "user", "assistant", "tool", "assistant"])


@pytest.mark.parametrize("source", [{}, {"sections": [active("a", 0, 0)], "reset": True}])
def test_a_whole_prompt_or_a_reset_voids_what_came_before(store, source):
    log = changed()
    log.start_turn(), log.start_step()
    say(log, ["New."], **source)
    log.assistant([call()])
    keep(store, log)
    with store.resume("s") as writer:
        writer.compact("So far.")
    assert prompts(store) == [["New."]]


@pytest.mark.parametrize("section", [{"name": "u", "state": "paused"}, active("u", 1, 9)])
def test_sections_that_cannot_be_followed_are_not_hidden(store, section):
    log = changed()
    log.start_turn(), log.start_step()
    say(log, ["Later."], sections=[section])
    keep(store, log)
    before = prompts(store)
    with store.resume("s") as writer, pytest.raises(turnlog.InvalidEventError, match="cannot follow"):
        writer.compact("So far.")
    assert prompts(store) == before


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
