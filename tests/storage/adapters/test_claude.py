"""`TurnlogSessionStore` against the Claude Agent SDK's own conformance suite, and what that leaves out."""

import asyncio
import errno
import json
import shutil
import subprocess
import sys
import threading
from asyncio import run
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import turnlog
from tests.storage.adapters.values import UNUSUAL
from tests.support.meanwhile import just_before
from turnlog import aio
from turnlog.adapters import id_parts
from turnlog.backends import osfiles

sdk = pytest.importorskip("claude_agent_sdk", reason="the Claude Agent SDK is not installed")

from claude_agent_sdk.testing import run_session_store_conformance  # noqa: E402

from turnlog.adapters import claude  # noqa: E402
from turnlog.adapters.claude import TurnlogSessionStore  # noqa: E402

KEY = {"project_key": "project", "session_id": "s"}
SUB = KEY | {"subpath": "subagents/agent-1"}


def entries(*uuids):
    return [{"type": "user", "uuid": uuid} for uuid in uuids]


def listed(adapter, project_key="project"):
    return sorted(session["session_id"] for session in run(adapter.list_sessions(project_key)))


@pytest.mark.slow
def test_the_sdks_conformance_suite_passes_with_nothing_skipped(location):
    # The suite passes over an optional method that is missing.
    assert {name for name in vars(sdk.SessionStore) if not name.startswith("_")} <= set(vars(TurnlogSessionStore))
    numbers = count()
    with ExitStack() as stores:

        def fresh():
            start, _, end = location.rpartition("/")
            return TurnlogSessionStore(stores.enter_context(turnlog.open(f"{start}/{next(numbers)}{end}")))

        run(run_session_store_conformance(fresh))


def test_nothing_but_a_valid_entry_creates_anything(store, tmp_path):
    adapter = TurnlogSessionStore(aio.AsyncStore(store))
    calls = [adapter.load(KEY), adapter.delete(KEY), adapter.append(KEY, []), adapter.list_subkeys(KEY)]
    calls += [adapter.list_sessions("project"), adapter.list_session_summaries("project")]
    assert list(map(run, calls)) == [None, None, None, [], [], []]
    for bad, message in ((entries(b"x"), "bytes"), ([{(1, 2): 3}], "keys must be"), ([3], "list of dicts")):
        with pytest.raises(turnlog.InvalidEventError, match=message):
            run(adapter.append(KEY, bad))
    assert not list(tmp_path.iterdir())


def test_repeats_are_dropped_across_stores_and_the_log_is_read_once(any_store, any_location, whole_reads):
    plain = [{"type": "tag"}, {"type": "x", "uuid": ["not text"]}]
    with turnlog.open(any_location) as elsewhere:
        ours, theirs = TurnlogSessionStore(any_store), TurnlogSessionStore(elsewhere)
        run(theirs.append(KEY, entries("a", "a", "b") + plain))
        reads = whole_reads(any_store)
        run(ours.append(KEY, entries("b", "c") + plain))
        with pytest.raises(turnlog.WriteConflictError, match="added 2 entries"):
            run(theirs.append(KEY, entries("c", "d")))
        run(theirs.append(KEY, entries("c", "d")))
        run(TurnlogSessionStore(any_store).append(KEY, entries("d", "a")))
        run(ours.append(KEY, entries("d", "e")))  # What it brings along, it has not missed.
        assert reads == [ours.id_of(KEY)]
        assert run(ours.load(KEY)) == entries("a", "b") + plain + entries("c") + plain + entries("d", "e")

        run(theirs.delete(KEY))
        run(ours.append(KEY, entries("a")))
        assert run(theirs.load(KEY)) == entries("a")


@pytest.mark.slow
def test_writers_racing_with_the_same_entries_store_each_once(location):
    def mirror(_):
        with turnlog.open(location) as own_store:
            for number in range(15):
                run(TurnlogSessionStore(own_store).append(KEY, entries(str(number))))
            return run(TurnlogSessionStore(own_store).load(KEY))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(mirror, range(4))) == [entries(*map(str, range(15)))] * 4


def test_an_entry_is_no_repeat_of_one_whose_writer_then_fails_to_sync_it(tmp_path, monkeypatch):
    monkeypatch.setattr(claude, "OUTAGE_SECONDS", 0)
    with turnlog.open(tmp_path) as one, turnlog.open(tmp_path) as other, ThreadPoolExecutor(1) as pool:
        failing, second = TurnlogSessionStore(one), TurnlogSessionStore(other)
        run(failing.append(KEY, entries("a")))
        has_looked, appends = threading.Event(), []

        def let_the_second_look_and_fail():
            appends.append(pool.submit(run, second.append(KEY, entries("b"))))
            appends[0].add_done_callback(lambda _: has_looked.set())
            has_looked.wait()
            raise OSError(errno.EIO, "Input/output error")

        with (
            just_before(osfiles, "sync", let_the_second_look_and_fail),
            just_before(other, "append", has_looked.set),
        ):
            with pytest.raises(turnlog.BackendError):
                run(failing.append(KEY, entries("b")))
            appends[0].result()
        assert run(second.load(KEY)) == entries("a", "b")


def test_concurrent_calls_keep_their_order(store):
    async def main():
        adapter = TurnlogSessionStore(store)
        appends = [adapter.append(KEY, entries(str(number))) for number in range(20)]
        return (await asyncio.gather(*appends, adapter.list_sessions("project"), adapter.load(KEY)))[-2:]

    sessions, loaded = run(main())
    assert (len(sessions), loaded) == (1, entries(*map(str, range(20))))


@pytest.mark.slow
def test_keys_of_any_text(store, location):
    names = ["", "_", "..", "a.b", "a/b", "A", "a", "*", "\0", "\ud83d", "文" * 300, "x" * 80, "x" * 81, "x" * 82]
    adapter, project = TurnlogSessionStore(store), "-very-long" * 30
    keys = [{"project_key": project, "session_id": name} for name in names]
    keys += [keys[-1] | {"subpath": name} for name in names]
    for number, key in enumerate(keys):
        run(adapter.append(key, entries(str(number))))
    with turnlog.open(location) as elsewhere:
        adapter = TurnlogSessionStore(elsewhere)
        assert listed(adapter, project) == sorted(run(adapter.list_subkeys(keys[len(names) - 1]))) == sorted(names)
        assert [run(adapter.load(key)) for key in keys] == [entries(str(number)) for number in range(len(keys))]


@given(st.text(st.characters() | st.sampled_from("_.-aA0\ud83d\ude00"), max_size=100))
def test_a_part_of_an_id_is_short_plain_and_stands_for_one_text(text):
    part = id_parts.encode(text)
    assert 0 < len(part) <= 80 and set(part) <= set("abcdefghijklmnopqrstuvwxyz0123456789-_")
    assert id_parts.decode(part) == (None if id_parts.is_digest(part) else text)


def test_ids_never_change():
    assert TurnlogSessionStore.id_of(SUB | {"project_key": "-home-Ann"}) == "claude.-home-_41nn.s.subagents_2fagent-1"
    assert id_parts.encode("a" * 1_000_000) == "__cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"


@pytest.mark.slow
def test_copy_and_delete_take_subpaths_along_and_a_fork_goes_on_alone(store, tmp_path):
    adapter, branch = TurnlogSessionStore(store), KEY | {"session_id": "branch"}
    run(adapter.append(KEY, entries("a")))
    run(adapter.append(SUB, entries("sub")))
    store.fork(adapter.id_of(KEY), child_id=adapter.id_of(branch))
    run(adapter.append(branch, entries("a", "b")))
    assert listed(adapter) == ["branch", "s"]
    with turnlog.open(tmp_path / "copy.db") as copy:
        assert turnlog.copy(store, copy, [adapter.id_of(KEY)]).ok
        copied = TurnlogSessionStore(copy)
        run(copied.append(SUB, entries("sub", "more")))
        assert (run(copied.load(KEY)), run(copied.load(SUB))) == (entries("a"), entries("sub", "more"))
        assert turnlog.verify(copy).ok
    store.delete(adapter.id_of(KEY))
    assert [run(adapter.load(key)) for key in (KEY, SUB, branch)] == [None, None, entries("a", "b")]


def test_a_subpath_written_before_its_main_transcript(store):
    adapter = TurnlogSessionStore(store)
    run(adapter.append(SUB, entries("a")))
    assert (run(adapter.load(KEY)), listed(adapter), run(adapter.list_subkeys(KEY))) == (None, [], [SUB["subpath"]])
    run(adapter.delete(KEY))
    assert store.list() == []


def test_the_sdk_lists_titles_and_no_log_is_read_twice_for_it(store, location, tmp_path, whole_reads):
    key = {"project_key": sdk.project_key_for_directory(tmp_path), "session_id": "s"}
    with turnlog.open(location) as elsewhere:
        writer, reader, reads = TurnlogSessionStore(elsewhere), TurnlogSessionStore(store), whole_reads(store)
        run(writer.append(key, entries("a")))
        assert (listed(reader, key["project_key"]), reads) == (["s"], [])
        for title in ("First", "Second"):
            run(writer.append(key, [{"type": "custom-title", "customTitle": title}]))
            [info] = run(sdk.list_sessions_from_store(reader, str(tmp_path)))
            assert (info.session_id, info.summary) == ("s", title)
    assert reads == [reader.id_of(key)]


def test_some_other_conversation_is_refused_and_never_deleted(store):
    adapter = TurnlogSessionStore(store)
    with store.create(adapter.id_of(KEY)) as writer:
        writer.append("openai-agents/items", {"items": []})
    for call in (adapter.load(KEY), adapter.append(KEY, entries("a")), adapter.delete(KEY)):
        with pytest.raises(turnlog.SessionExistsError, match="some other conversation"):
            run(call)
    assert len(store.read(adapter.id_of(KEY)).events) == 1


def test_a_damaged_transcript_hides_no_other_and_can_be_deleted(tmp_path):
    with turnlog.open(f"jsonl://{tmp_path}") as store:
        adapter = TurnlogSessionStore(store)
        for name in ("s", "sound"):
            run(adapter.append(KEY | {"session_id": name}, entries("a")))
        log = Path(store.stat(adapter.id_of(KEY)).location)
        log.write_bytes(log.read_bytes().replace(b'"seq":0', b'"seq":7'))
        assert [summary["session_id"] for summary in run(adapter.list_session_summaries("project"))] == ["sound"]
        with pytest.raises(turnlog.CorruptLogError):
            run(adapter.load(KEY))
        run(adapter.delete(KEY))
        assert listed(adapter) == ["sound"]


@pytest.mark.slow
def test_without_the_sdk_the_error_names_the_extra():
    code = "import sys; sys.modules['claude_agent_sdk'] = None; import turnlog.adapters.claude"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert error.startswith("ImportError") and "turnlog[claude]" in error


def test_entries_of_a_transcript_begun_again_are_all_missed(store):
    ours, theirs = TurnlogSessionStore(store), TurnlogSessionStore(store)
    run(ours.append(KEY, entries("a", "b", "c")))
    run(theirs.delete(KEY))
    run(theirs.append(KEY, entries("x", "y")))
    with pytest.raises(turnlog.WriteConflictError, match="added 2 entries"):
        run(ours.append(KEY, entries("d")))
    assert run(ours.load(KEY)) == entries("x", "y")


def test_a_batch_whose_answer_was_lost_is_not_another_writers(store, monkeypatch):
    monkeypatch.setattr(claude, "OUTAGE_SECONDS", 0)
    adapter, append = TurnlogSessionStore(store), store.append

    def unanswered(*arguments, at):
        append(*arguments, at=at)
        raise turnlog.BackendError("no answer")

    run(adapter.append(KEY, entries("a")))
    with monkeypatch.context() as patch, pytest.raises(turnlog.BackendError):
        patch.setattr(store, "append", unanswered)
        run(adapter.append(KEY, entries("b")))
    run(adapter.append(KEY, entries("b")))
    run(adapter.append(KEY, entries("c")))
    assert run(adapter.load(KEY)) == entries("a", "b", "c")


@pytest.mark.parametrize("value", UNUSUAL.values(), ids=UNUSUAL)
def test_whatever_json_holds_is_stored_once(any_store, value):
    adapter, entry = TurnlogSessionStore(any_store), {"type": "user", "uuid": "b", "value": value}
    for _ in range(2):
        run(adapter.append(KEY, [*entries("a"), entry]))
    assert json.dumps(run(adapter.load(KEY))) == json.dumps([*entries("a"), entry])
    assert turnlog.verify(any_store).ok


def test_only_an_equal_entry_is_a_repeat(any_store):
    first, moved = {"type": "user", "uuid": "a", "parentUuid": "x"}, {"type": "user", "uuid": "a", "parentUuid": "y"}

    def after(*batch):
        run(TurnlogSessionStore(any_store).append(KEY, list(batch)))
        return run(TurnlogSessionStore(any_store).load(KEY))

    assert after(first, first, moved) == [first, moved]
    assert after(first, moved) == after(dict(reversed(moved.items()))) == [first, moved]
    assert after(first) == [first, moved, first]  # Readers take the last, so changing back is a change.


def test_a_title_leaves_the_transcript_usable(any_store):
    adapter = TurnlogSessionStore(any_store)
    run(adapter.append(KEY, entries("a")))
    with any_store.resume(adapter.id_of(KEY)) as writer:
        writer.append("session/title", {"title": "T", "source": {"kind": "user"}, "messageSeqs": []})
    run(adapter.append(KEY, entries("b")))
    assert run(adapter.load(KEY)) == entries("a", "b")


def test_the_stored_forms_never_change(tmp_path):
    shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "sessions")
    with turnlog.open(tmp_path / "sessions") as store:
        adapter, key = TurnlogSessionStore(store), {"project_key": "p", "session_id": "c"}
        assert run(adapter.load(key)) == [*entries("u"), {"type": "tag", "tag": "later"}]
        [summary] = run(adapter.list_session_summaries("p"))
    assert summary["data"] == {"is_sidechain": False, "custom_title": "Stored", "tag": "later"}


@pytest.mark.parametrize("is_stored", [False, True])
def test_an_outage_is_waited_out_and_the_batch_is_stored_once(store, monkeypatch, is_stored):
    adapter, append, calls = TurnlogSessionStore(store), store.append, count()

    def failing(*arguments, at):
        if (number := next(calls)) > 2:
            return append(*arguments, at=at)
        if is_stored and number == 0:
            append(*arguments, at=at)
        raise turnlog.BackendError("no answer")

    run(adapter.append(KEY, entries("a")))
    monkeypatch.setattr(store, "append", failing)
    run(adapter.append(KEY, [{"type": "tag"}]))  # Without a uuid, a repeat would stay.
    run(adapter.append(KEY, entries("b")))
    assert run(adapter.load(KEY)) == [*entries("a"), {"type": "tag"}, *entries("b")]


def owned_by(store, user, **more):
    return TurnlogSessionStore(store, labels={"user": user, **more})


def test_an_adapter_sees_only_the_transcripts_with_its_labels(any_store):
    seven, eight = owned_by(any_store, "7", title="Plans"), owned_by(any_store, "8")
    for key in (SUB, KEY):
        run(seven.append(key, entries("a")))
        assert any_store.summary(seven.id_of(key)).labels["user"] == "7"
        assert run(seven.load(key)) == entries("a")
    assert (listed(eight), run(eight.list_session_summaries("project")), run(eight.list_subkeys(KEY))) == ([], [], [])
    for key in (KEY, SUB, KEY | {"subpath": "new"}):
        assert (run(eight.load(key)), run(eight.delete(key))) == (None, None)
        with pytest.raises((turnlog.SessionExistsError, turnlog.SessionNotFoundError)):
            run(eight.append(key, entries("b")))
    again = owned_by(any_store, "7", title="Another")
    assert (listed(again), run(again.list_subkeys(KEY))) == (["s"], [SUB["subpath"]])
    assert [run(again.load(key)) for key in (KEY, SUB)] == [entries("a")] * 2


def test_subagents_that_were_stored_without_labels_go_with_their_main_transcript(any_store):
    seven, eight, other = owned_by(any_store, "7"), owned_by(any_store, "8"), KEY | {"subpath": "x" * 99}

    def unlabel():
        for key in (SUB, other):
            any_store.label(seven.id_of(key), {"user": None})

    for key in (KEY, SUB, other):
        run(seven.append(key, entries("a")))
    unlabel()
    assert (run(eight.load(SUB)), run(eight.list_subkeys(KEY))) == (None, [])
    assert sorted(run(seven.list_subkeys(KEY))) == [SUB["subpath"], other["subpath"]]
    assert run(seven.load(SUB)) == entries("a")
    run(seven.append(SUB, entries("b")))
    assert run(seven.load(SUB)) == entries("a", "b")
    unlabel()
    run(seven.delete(KEY))
    assert any_store.list() == []


@pytest.mark.parametrize("scope", [None, {"team": "a"}])
def test_redacted_text_is_neither_loaded_nor_listed_from_memory(any_store, any_location, scope):
    adapter = owned_by(any_store.scoped(scope) if scope else any_store, "7")
    for number in range(claude.SUMMARY_INTERVAL):  # The last event repeats the first prompt in its summary.
        run(adapter.append(KEY, [{"type": "user", "uuid": str(number), "message": {"content": "key sk-1234567"}}]))

    def shown():
        return [str(run(call)) for call in (adapter.list_session_summaries("project"), adapter.load(KEY))]

    assert all("sk-1234567" in text for text in shown())
    with turnlog.open(any_location) as elsewhere:
        assert turnlog.redact(elsewhere, ["sk-1234567"]).ok
    assert all("key [redacted]" in text and "sk-1234567" not in text for text in shown())
    assert any_store.summary(adapter.id_of(KEY)).title == "key [redacted]"


@pytest.mark.parametrize("name", ["s.db", "sessions"])
def test_listing_a_project_does_not_list_the_store(tmp_path, monkeypatch, name):
    with turnlog.open(tmp_path / name) as store:
        adapter = TurnlogSessionStore(store)
        for project in ("project", "project-2"):
            run(adapter.append({"project_key": project, "session_id": project}, entries("a")))
        monkeypatch.setattr(store._backend, "list", lambda: pytest.fail("the store was listed"))
        assert listed(adapter) == ["project"]
