"""The turn layer: what it writes, how it ends, and that the official harness goes on from it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import turnlog
from tests.support import harness


def texts(store, session_id="s"):
    return [
        (message["role"], *(block.get("text", block.get("name")) for block in message["content"]))
        for message in store.read(session_id, recovery="strict").messages()
    ]


def types(store, session_id="s"):
    return [event.type for event in store.events(session_id)]


def endings(store):
    return [event.data["reason"] for event in store.events("s") if event.type == "turn/end"]


def converse(writer):
    with writer.turn(system="Be brief.", provider="acme", model="m1") as turn:
        turn.user("What is here?")
        turn.assistant("I will look.")
        first, second = turn.tool_call("ls", {"path": "."}), turn.tool_call("pwd", "{}", id="mine")
        turn.tool_result(second, "/home")
        turn.tool_result(first, ["a.txt", {"type": "text", "text": "b.txt"}])
        turn.tool_result(turn.tool_call("cat", {"path": "c.txt"}), "No such file", is_error=True)
        turn.assistant("Two files.", model="m2")


def test_a_turn_of_several_steps_with_parallel_calls(store):
    with store.create("s") as writer:
        converse(writer)
    assert texts(store) == [
        ("system", "Be brief."),
        ("user", "What is here?"),
        ("assistant", "I will look."),
        ("assistant", "ls"),
        ("assistant", "pwd"),
        ("tool", "/home"),
        ("tool", "a.txt", "b.txt"),
        ("assistant", "cat"),
        ("tool", "No such file"),
        ("assistant", "Two files."),
    ]
    answers = [event.data for event in store.events("s") if event.type == "assistant/message"]
    assert [(it["step"], it["message"]["source"]["model"]) for it in answers] == [
        *[(1, "m1")] * 3,
        (2, "m1"),
        (3, "m2"),
    ]
    messages = store.read("s").messages()
    assert len({message["id"] for message in messages}) == len(messages)
    assert [message["isError"] for message in messages if message["role"] == "tool"] == [False, False, True]
    assert endings(store) == [{"kind": "completed"}]


def test_calls_given_with_the_answer_are_one_message_and_are_not_recorded_twice(store):
    with store.create("s") as writer, writer.turn() as turn:
        block = {"type": "tool-call", "id": "c1", "name": "ls", "arguments": "{}"}
        ids = turn.assistant(["Both.", block], tool_calls=[{"name": "pwd", "arguments": {}}])
        assert turn.tool_call("ls", {}, id="c1") == ids[0] == "c1"
        for call_id in ids:
            turn.tool_result(call_id, "done")
    assert texts(store) == [("assistant", "Both.", "ls", "pwd"), ("tool", "done"), ("tool", "done")]


def test_each_call_is_readable_when_it_returns_and_the_head_comes_first(store):
    with store.create("s") as writer, writer.turn() as turn:
        turn.user("Hello")
        assert types(store) == ["turn/start", "step/start", "system/message", "user/message"]
        turn.system("Late, yet first.")
        assert texts(store) == [("system", "Late, yet first."), ("user", "Hello")]


def test_turns_go_on_after_resume_and_fork_and_an_unchanged_prompt_is_written_once(store):
    with store.create("s") as writer:
        converse(writer)
        converse(writer)
    store.fork("s", at=6, child_id="branch")  # In mid-step, with a call unanswered.
    for session_id, number in (("s", 3), ("branch", 2)):
        with store.resume(session_id) as writer:
            with writer.turn(system="Be brief.") as turn:
                turn.user("Again")
            assert turn.number == number
            assert types(store, session_id).count("system/message") == 1
            with writer.turn(system="Be thorough."):
                pass
        said = texts(store, session_id)
        assert (said[0], said[-1]) == (("system", "Be thorough."), ("user", "Again"))
        assert ("system", "Be brief.") not in said


def test_a_log_that_began_without_a_head_never_gets_one(store):
    with store.create("s") as writer:
        writer.append("user/message", {"id": "u", "role": "user", "source": {"kind": "user"}, "content": []})
        with pytest.raises(turnlog.InvalidEventError, match="began without a system"), writer.turn(system="No."):
            pass
        with writer.turn() as turn:
            turn.user("Hello")
    assert texts(store) == [("user",), ("user", "Hello")]
    assert turn.number == 1


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (ValueError("key sk-secret"), {"kind": "error", "error": {"message": "ValueError", "code": "UNKNOWN"}}),
        (KeyboardInterrupt(), {"kind": "aborted", "reason": {"kind": "user"}}),
    ],
)
def test_an_exception_closes_the_turn_and_passes_through(store, error, reason):
    with store.create("s") as writer:
        with pytest.raises(type(error)) as caught, writer.turn() as turn:
            turn.tool_call("rm", {})
            writer.append("compaction/start", {"compactionId": "k", "turn": 1})
            raise error
        converse(writer)
    assert caught.value is error
    assert endings(store) == [reason, {"kind": "completed"}]
    assert "outcome is unknown" in texts(store)[2][1]


def test_leaving_with_a_call_unanswered_interrupts_the_turn(store):
    with store.create("s") as writer, writer.turn() as turn:
        turn.tool_call("rm", {})
    assert types(store)[-3:] == ["tool/result", "step/end", "turn/end"]
    assert endings(store) == [{"kind": "interrupted"}]


def test_a_failure_to_close_never_hides_the_callers_exception(store):
    with store.create("s") as writer, pytest.raises(ZeroDivisionError) as caught, writer.turn():
        writer.close()
        raise ZeroDivisionError
    assert "left open" in caught.value.__notes__[0]
    with store.resume("s") as writer, pytest.raises(turnlog.BackendError, match="closed"), writer.turn():
        writer.close()


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("write", [1, 2])
def test_ctrl_c_inside_a_write_closes_the_turn_and_leaves_the_writer_usable(store, monkeypatch, write, is_stored):
    with store.create("s") as writer:
        append, calls = type(writer._log.claim).append, iter(range(1, 100))

        def interrupted(*arguments):
            if next(calls) != write:
                return append(*arguments)
            if is_stored:
                append(*arguments)
            raise KeyboardInterrupt

        monkeypatch.setattr(type(writer._log.claim), "append", interrupted)
        with pytest.raises(KeyboardInterrupt), writer.turn() as turn:
            turn.user("Hello")
            turn.tool_call("rm", {})
        converse(writer)
    assert [reason["kind"] for reason in endings(store)] == ["aborted", "completed"]
    assert texts(store).count(("user", "Hello")) == (write == 2 or is_stored)
    assert (("assistant", "rm") in texts(store)) == (write == 2 and is_stored)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda turn, writer: turn.tool_result("nobody", "x"), "no tool call with the id 'nobody'"),
        (lambda turn, writer: turn.tool_result("b", {"rows": 3}), "json.dumps"),
        (lambda turn, writer: turn.tool_result("b", [{"type": "text", "text": b"x"}]), "text is b'x', not a string"),
        (lambda turn, writer: turn.tool_call("late", {}), "before their first result"),
        (lambda turn, writer: turn.tool_call("f", {"x": float("nan")}), "not JSON"),
        (lambda turn, writer: turn.tool_call("", {}), "needs a name"),
        (lambda turn, writer: turn.user("Hurry"), "'b' has no result yet"),
        (lambda turn, writer: turn.assistant("Done"), "'b' has no result yet"),
        (lambda turn, writer: writer.turn().__enter__(), "do not nest"),
        (lambda turn, writer: writer.turn().user("Hello"), "not open"),
    ],
)
def test_misuse_is_refused_and_the_turn_goes_on(tmp_path, misuse, message):
    with turnlog.open(tmp_path / "sessions") as store, store.create("s") as writer:
        with writer.turn() as turn:
            turn.assistant(tool_calls=[{"id": "a", "name": "f"}, {"id": "b", "name": "f"}])
            turn.tool_result("a", "A")
            before = types(store)
            with pytest.raises(turnlog.InvalidEventError, match=message):
                misuse(turn, writer)
            assert types(store) == before
            turn.tool_result("b", "B")
        assert endings(store) == [{"kind": "completed"}]
        with pytest.raises(turnlog.InvalidEventError, match="not open"):
            turn.user("Too late")


def test_threads_share_a_turn(store):
    with store.create("s") as writer, writer.turn() as turn, ThreadPoolExecutor(8) as pool:
        ids = list(pool.map(lambda n: turn.tool_call("f", {"n": n}), range(16)))
        list(pool.map(lambda call_id: turn.tool_result(call_id, call_id), ids))
    assert sorted(said[1] for said in texts(store) if said[0] == "tool") == sorted(ids)


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(st.lists(st.sampled_from(["system", "user", "assistant", "call", "result"]), max_size=9), max_size=3))
def test_in_any_order_of_calls_nothing_comes_between_calls_and_their_results(tmp_path_factory, turns):
    with turnlog.open(tmp_path_factory.mktemp("turns") / "sessions") as store:
        with store.create("s") as writer:
            for actions in turns:
                with writer.turn() as turn:
                    pending = []
                    for number, action in enumerate(actions):
                        try:
                            if action == "call":
                                pending.append(turn.tool_call("f", {}))
                            elif action != "result":
                                getattr(turn, action)(str(number))
                            elif pending:
                                turn.tool_result(pending.pop(), "done")
                        except turnlog.InvalidEventError:
                            assert pending
        awaited, previous = 0, None
        for role, *blocks in texts(store):
            assert not awaited or role == "tool" or (blocks, previous) == (["f"], "assistant")
            awaited, previous = awaited + (blocks == ["f"]) - (role == "tool"), role
        assert not awaited
        assert len(endings(store)) == len(turns)


@pytest.mark.slow
@harness.needs_harness
def test_the_official_harness_resumes_it_and_sends_its_model_the_history(tmp_path):
    root = tmp_path / "sessions"
    with turnlog.open(root) as store:
        with store.create("s", cwd=tmp_path) as writer:
            converse(writer)
            with pytest.raises(KeyboardInterrupt), writer.turn(system="Be bold.") as turn:
                turn.user("Delete them.")
                turn.tool_call("rm", {})
                raise KeyboardInterrupt
            with pytest.raises(OSError), writer.turn() as turn:
                raise OSError
        sent = harness.resume(root, "s", "Go on.", replies=["From the harness."])["messages"]
        blocks = [block for message in sent for block in message["content"]]
        calls = {block["id"]: (block["name"], block["input"]) for block in blocks if block["type"] == "tool_use"}
        results = [(calls[it["tool_use_id"]], it["content"][0]["text"]) for it in blocks if "tool_use_id" in it]
        assert results[:3] == [
            (("pwd", {}), "/home"),
            (("ls", {"path": "."}), "a.txt"),
            (("cat", {"path": "c.txt"}), "No such file"),
        ]
        assert results[3][0] == ("rm", {})
        said = [block["text"] for block in blocks if block["type"] == "text"]
        assert said[:5] == ["What is here?", "I will look.", "Two files.", "Delete them.", "Go on."]

        with store.resume("s") as writer:
            converse(writer)
        assert ("assistant", "From the harness.") in texts(store)
        assert harness.read(root, "s")["s"]["messages"] == store.read("s").messages()
