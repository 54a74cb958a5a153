import json
import time

import pytest

import turnlog
from tests.cli.running import ALL, EXAMPLES, objects, run, statuses, user_message, write_log

BROKEN = [("turn/start", {"turn": 1}), ("turn/end", {"turn": 1}), ("acme/note", {})]


@pytest.mark.slow
def test_the_reading_verbs_agree_with_the_library(filled, location, tmp_path):
    assert sorted(objects("ls", location)) == ALL
    assert run("verify", location).stdout.splitlines() == [*(f"ok  {each}" for each in ALL), "7 sessions: 7 ok"]

    session = filled.read("hello-v0")
    shown = objects("show", location, "hello-v0", "dinner-fork")
    assert (shown["hello-v0"]["messages"], shown["dinner-fork"]["seed_length"]) == (session.messages(), 13)

    write_log(tmp_path / "again", "hello-v0", cwd=session.header.cwd).write_text(
        run("cat", location, "hello-v0").stdout
    )
    with turnlog.open(tmp_path / "again") as again:
        assert again.read("hello-v0", recovery="strict") == session


@pytest.mark.slow
def test_filters_narrow_by_project_and_age(folder, tmp_path):
    long_ago = time.time() - 3 * 86400
    write_log(folder, "old", cwd=str(tmp_path), createdAt=int(long_ago * 1000))
    write_log(folder, "new", cwd=str(tmp_path), createdAt=int(time.time() * 1000))
    assert list(objects("ls", folder, "--project", ".", cwd=tmp_path)) == ["new", "old"]
    assert list(objects("ls", folder, "--project", tmp_path, "--older-than", "71h")) == ["old"]
    assert list(objects("verify", folder, "--project", tmp_path, "--newer-than", "90m")) == ["new"]
    assert " 3d " in run("ls", folder, "old").stdout


@pytest.mark.slow
def test_a_missing_session_does_not_stop_the_others():
    for verb in ("ls", "show"):
        done = run(verb, EXAMPLES, "nope", "units-v1", status=1)
        assert "units-v1" in done.stdout and "'nope'" in done.stderr


@pytest.mark.slow
def test_a_refused_session_exits_1_with_its_reason(folder):
    write_log(folder, "bad", BROKEN)
    lines = run("verify", folder, status=1).stdout.splitlines()
    assert (lines[0], lines[-3]) == ("refused  bad", "8 sessions: 7 ok, 1 refused")
    assert lines[-1] == f"turnlog repair {folder} --apply --ignore-type acme/note"
    assert "acme/note" in lines[1] and lines[2].startswith("    note: `turnlog repair`")
    assert "acme/note" in run("cat", folder, "bad", status=1).stderr
    assert run("show", folder, "bad", status=1).stdout == ""


@pytest.mark.slow
def test_event_types_of_ones_own_reach_the_workers(folder):
    write_log(folder, "mine", BROKEN)
    assert statuses("verify", folder, "mine", "--event-type", "acme/note", "--jobs", "2") == {"mine": "ok"}


@pytest.mark.slow
def test_show_tells_turns_calls_and_the_fork():
    text = run("show", EXAMPLES, "dinner-fork").stdout
    expected = [
        "forked from dinner-v4",
        "== turn 1, 2026-09-22 07:44:48 UTC ==",
        "#3 user\n    Can I make the lentil soup for ten people?",
        "[reasoning]\n        I need the quantities",
        '[call bash (call_1_1)]\n        {"command"',
        "#7 result of bash (call_1_1)\n    # Lentil soup\n    Serves 4\n",
        "== forked here",
        "Make it six people instead.",
    ]
    places = [text.index(part) for part in expected]
    assert places == sorted(places)


@pytest.mark.slow
def test_show_tells_a_compaction_and_a_torn_tail_and_cuts_nothing(tmp_path):
    long = "word " * 50_000
    span = {"shadowedRange": {"start": 0, "end": 1}, "shadowedSeqs": [0, 1]}
    checkpoint = user_message("So far") | {"source": {"kind": "compact-checkpoint", "compactionId": "c"}}
    replacing = {"surfaceOp": {"op": "replace", "startSeq": 0, "endSeq": 1}, "sourceEventSeqs": [0, 1]}
    events = [
        ("user/message", user_message(long)),
        ("user/message", user_message("== turn 9 ==")),
        ("compaction/start", {"compactionId": "c", "turn": None}),
        ("compaction/summary", {"compactionId": "c", "summary": [{"type": "text", "text": "Words"}], **span}),
        ("user/message", checkpoint, replacing),
        ("compaction/end", {"compactionId": "c", "turn": None}),
    ]
    write_log(tmp_path, "s", events, tail=b'{"type":')
    text = run("show", tmp_path, "s").stdout
    assert long in text and "\n== turn" not in text
    assert "#3 compaction: a summary of 2 messages\n    Words" in text
    assert "#4 user (compact-checkpoint), in place of #0 to #1\n    So far" in text
    assert "== torn tail: 8 bytes" in text


def test_show_tells_the_sessions_of_both_adapters(tmp_path):
    items = [
        {"role": "user", "content": "Weather?"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look it up"}]},
        {"type": "function_call", "call_id": "c1", "name": "forecast", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": "Rain"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "It rains."}]},
    ]
    call = {"type": "tool_use", "id": "t1", "name": "Read", "input": {"path": "a"}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "No file", "is_error": True}
    entries = [
        {"type": "assistant", "message": {"content": [{"type": "thinking", "thinking": "Hm"}, call]}},
        {"type": "user", "message": {"content": [result]}},
        {"type": "summary", "summary": "Reading"},
    ]
    events = [("openai-agents/items", {"items": items}), ("openai-agents/pop", {}), ("openai-agents/clear", {})]
    write_log(tmp_path, "s", [*events, ("claude-agent/entries", {"entries": entries})])
    text = " ".join(run("show", tmp_path, "s").stdout.split())
    assert text.endswith(
        "#0 user Weather? #0 assistant (unknown) [reasoning] Look it up #0 assistant (unknown) [call forecast (c1)] {} "
        "#0 result of forecast (c1) Rain #0 assistant (unknown) It rains. "
        "#1 the latest item was taken back #2 all items were taken back "
        '#3 assistant (unknown) [reasoning] Hm [call Read (t1)] {"path": "a"} #3 error from Read (t1) No file '
        '#3 item: {"type":"summary","summary":"Reading"}'
    )


@pytest.mark.slow
def test_show_names_an_attached_file(tmp_path):
    with turnlog.open(tmp_path / "s.db") as store, store.create("s") as writer, writer.turn() as turn:
        turn.user([writer.attach(b"milk", name="notes.txt")])
    [line] = [line for line in run("show", tmp_path / "s.db", "s").stdout.splitlines() if "notes.txt" in line]
    assert line.startswith("    [file] ") and line.endswith("bytes=4, name=notes.txt")


def test_show_assumes_no_shape_of_an_unchecked_payload(tmp_path):
    odd = [None, 7, "text", [], [[1]], {}, {"type": []}, {"type": "text", "text": 8}, {"role": {}, "content": 9}]
    odd += [{"type": "tool_use", "id": [], "name": {}, "input": None}, {"type": "tool_result", "tool_use_id": []}]
    events = [("turn/start", {"turn": 1}, {"time": 2**53 - 1}), ("user/message", user_message("") | {"content": odd})]
    for value in odd:
        events += [(kind, value) for kind in ("todo/write", "openai-agents/items", "claude-agent/entries")]
        events += [
            ("openai-agents/items", {"items": [value, {"role": "user", "content": value}]}),
            ("claude-agent/entries", {"entries": [value, {"type": "user", "message": {"content": value}}]}),
            ("plugin:acme/x", value, {"ignorable": True, "surfaceOp": value}),
        ]
    write_log(tmp_path, "s", [*events, ("turn/end", {"turn": 1, "reason": [3]})], createdAt=2**53 - 1)
    text = run("show", tmp_path, "s").stdout
    assert all(f"\n#{seq} " in text for seq in range(1, len(events) + 1))


@pytest.mark.slow
def test_cat_leaves_the_bytes_of_a_v4_log_as_they_are(tmp_path):
    path = write_log(tmp_path, "s", [("user/message", user_message("\x9b \u202e \ud83d 汤"))])
    assert run("cat", tmp_path, "s", PYTHONIOENCODING="ascii").stdout == path.read_text()


@pytest.mark.slow
def test_a_store_may_be_named_or_left_to_the_default(tmp_path):
    (tmp_path / "turnlog.toml").write_text(f'default = "a"\n[stores]\na = {json.dumps(str(EXAMPLES))}\nb = "b.db"')
    assert sorted(objects("ls", cwd=tmp_path)) == ALL
    run("copy", "@a", "@b", "units-v1", cwd=tmp_path)
    assert list(objects("verify", cwd=tmp_path, TURNLOG_STORE="@b")) == ["units-v1"]
