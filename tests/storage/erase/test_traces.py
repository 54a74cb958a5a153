"""No trace of a text stays where no read would show it: in files, in old versions, or in another process."""

import asyncio
import sqlite3
from contextlib import closing
from itertools import count

import pytest

import turnlog
import turnlog.aio
from tests.backends.objects.test_versioning import VersionedBucket
from tests.storage.erase.test_redact import chat, everywhere, words
from tests.support.killing import is_killed_at
from tests.support.logs import note, plant, turn
from tests.support.secrets import MARKER, SECRET, holders, is_gone
from turnlog.adapters.openai_agents import TurnlogSession


@pytest.fixture
def is_traceless(any_location):
    """Whether the text is gone from the store, and from every version in its bucket if it has one."""
    bucket = VersionedBucket(any_location) if any_location.startswith("s3:") else None
    return lambda store: is_gone(store) and not (bucket and bucket.holds(SECRET.encode()))


def test_a_redaction_leaves_none(is_traceless, any_store):
    everywhere(any_store)
    assert turnlog.redact(any_store, SECRET).ok and is_traceless(any_store)


def test_a_removed_label_leaves_none(is_traceless, any_store):
    chat(any_store, says="hi", labels={"email": SECRET, "user": "7"})
    chat(any_store, says="more")
    any_store.label("s", {"email": None})
    assert is_traceless(any_store) and any_store.summary("s").labels == {"user": "7"}


def test_the_earlier_value_of_a_label_is_reached(is_traceless, any_store):
    chat(any_store, says="hi", labels={"title": SECRET})
    any_store.label("s", {"title": "renamed"})
    assert turnlog.redact(any_store, SECRET).ok and is_traceless(any_store)


def test_a_file_that_is_in_no_message_is_found_and_destroyed(is_traceless, any_store):
    chat(any_store, says="hi")
    secret, other = (any_store.attach("s", text.encode(), name="upload") for text in (SECRET, "other"))
    assert holders(any_store) == ["s"]
    assert turnlog.redact(any_store, SECRET)["s"].places == {"files that are in no message": 1}
    assert is_traceless(any_store) and any_store.read_attachment(other) == b"other"
    with pytest.raises(turnlog.AttachmentNotFoundError):
        any_store.read_attachment(secret)


def test_the_name_of_a_file_leaves_none_also_in_a_mirror(is_traceless, any_store, tmp_path_factory):
    with any_store.create("s") as writer, writer.turn() as current:
        current.user([writer.attach(b"harmless", name=name) for name in (f"{SECRET}.txt", "other.txt")])
    any_store.fork("s", child_id="fork")
    home = tmp_path_factory.mktemp("mirror")
    with turnlog.open(home / "sessions") as mirror:
        assert turnlog.copy(any_store, mirror).ok
        assert turnlog.redact(any_store, [SECRET]).totals == {"redacted": 2} and is_traceless(any_store)
        assert turnlog.copy(any_store, mirror).ok
        assert {path.name for path in home.rglob("*.txt")} == {"[redacted].txt", "other.txt"}
        for each in (any_store, mirror):
            assert list(map(each.read_attachment, each.messages("s")[-1]["content"])) == [b"harmless"] * 2


def test_a_project_that_its_sessions_have_left_is_reached(store):
    chat(store, says="hi", cwd=f"/home/{SECRET}")
    chat(store, "other", "hi")
    store.delete("s")
    assert turnlog.redact(store, SECRET).ok and is_gone(store)


def test_a_database_keeps_no_stray_copy_of_a_header(tmp_path):
    with turnlog.open(tmp_path / "sessions.db") as store:
        for number in range(150):  # Enough for rows to be moved between pages.
            store.create(f"s{number}", cwd=f"/home/{SECRET if number % 3 else 'me'}/{'x' * number}").close()
        assert turnlog.redact(store, SECRET).ok and is_gone(store)


def test_a_reader_that_holds_the_text_in_a_database_makes_it_fail(tmp_path, monkeypatch):
    monkeypatch.setattr("turnlog.backends.sql.sqlite_erase._WAIT_FOR_READERS_SECONDS", 0)
    monkeypatch.setattr("turnlog.backends.sql.sqlite_erase._CHECKPOINT_TIMEOUT_MILLISECONDS", 1)
    with turnlog.open(tmp_path / "sessions.db") as store:
        chat(store)
        with closing(sqlite3.connect(tmp_path / "sessions.db")) as reader:
            reader.executescript("BEGIN; SELECT count(*) FROM turnlog_blocks")
            with pytest.raises(turnlog.BackendError, match="still in the database's files"):
                turnlog.redact(store, SECRET)
        assert turnlog.redact(store, SECRET).ok and is_gone(store)


@pytest.mark.slow
def test_what_a_killed_fork_has_left_is_reached(location):
    with turnlog.open(location) as store:
        chat(store)
    for number in count():
        was_killed = is_killed_at(number, lambda each, child=f"fork{number}": each.fork("s", child_id=child), store)
        if not was_killed:
            break
    with turnlog.open(location) as store:
        assert turnlog.redact(store, SECRET).ok and is_gone(store) and number > 1


@pytest.mark.slow
def test_a_kill_at_any_write_leaves_sessions_whole_and_a_second_run_finishes(is_traceless, any_location):
    # Each run on a server takes seconds, so only every few calls are tried there.
    step = {"s3:": 5, "pos": 7}.get(any_location[:3], 1)
    for number in count(0, step):
        # No connection outlasts its step. Reading SQLite's files as bytes would take the locks of one away.
        with turnlog.open(any_location) as store:
            everywhere(store)
            before = str(words(store))
        was_killed = is_killed_at(number, lambda each: turnlog.redact(each, SECRET), store)
        with turnlog.open(any_location) as store:
            assert str(words(store)) in (before, before.replace(SECRET, MARKER))
            assert all(store.read_attachment(store.messages(each)[-2]["content"][0]) for each in ("s", "fork"))
            assert turnlog.redact(store, SECRET).ok and turnlog.verify(store).ok
            assert is_traceless(store) and len(store.backups("s")) == 1, number
            assert turnlog.delete(store, ["s", "fork"]).ok
        if not was_killed:
            break
    assert number > 5


def test_readers_in_another_process_forget_the_text(any_store):
    for _ in range(20):
        chat(any_store)
    with turnlog.Store(any_store.settings) as other:
        assert SECRET in other.summary("s").title and SECRET in str(other.messages("s", last=2))
        chat(other, says="hello")
        assert turnlog.redact(any_store, SECRET).ok
        seen = [other.find(), other.summary("s"), other.messages("s", last=4), other.messages("s")]
        with other.resume("s") as writer, writer.turn() as current:
            current.user("and on")
            seen.append(current.messages())
    assert SECRET not in str(seen) and MARKER in seen[1].title


def test_an_adapter_in_another_process_forgets_the_text(any_location):
    async def main():
        async with turnlog.aio.open(any_location) as store, turnlog.aio.open(any_location) as other:
            session = TurnlogSession(other, "chat")
            await session.add_items([{"role": "user", "content": SECRET}, {"role": "user", "content": SECRET}])
            await session.pop_item()
            assert await session.get_items() == [{"role": "user", "content": SECRET}]
            assert (await asyncio.to_thread(turnlog.redact, store.sync, SECRET)).ok
            await session.add_items([{"role": "user", "content": "more"}])
            assert [item["content"] for item in await session.get_items()] == [MARKER, "more"]
            assert is_gone(store.sync)

    asyncio.run(main())


def test_a_text_is_joined_across_the_events_of_one_stream(store):
    def piece(text):
        return note({"stream": [{"type": "text-chunks", "index": 0, "texts": [text]}]})

    plant(store, "s", 4, [piece(f"a {SECRET[:5]}"), note({}), piece(SECRET[5:9]), piece(f"{SECRET[9:]} b"), *turn(1)])
    assert holders(store) == ["s"] and turnlog.redact(store, SECRET).ok
    streams = [event.data["stream"] for event in store.read("s").events[:4] if event.data]
    assert [stream[0]["texts"] for stream in streams] == [[f"a {MARKER}"], [""], [" b"]]


def test_a_prompt_that_the_claude_sdk_has_cut_within_the_text_loses_its_part(store):
    pytest.importorskip("claude_agent_sdk", reason="the Claude Agent SDK is not installed")
    from turnlog.adapters.claude import TurnlogSessionStore

    async def main():
        adapter, key = TurnlogSessionStore(store), {"project_key": "p", "session_id": "s"}
        for number in range(20):  # Enough for a summary to be stored.
            message = {"role": "user", "content": f"{'x' * 188}{SECRET} and so on"}
            await adapter.append(key, [{"type": "user", "uuid": f"u{number}", "message": message}])
        assert f"{SECRET[:12]}…" in str(await adapter.list_session_summaries("p"))
        assert any(f"{SECRET[:12]}…" in str(event.data) for event in store.events("claude.p.s"))
        assert turnlog.redact(store, SECRET).ok and is_gone(store, SECRET[:8])
        assert SECRET[:8] not in str([await adapter.list_session_summaries("p"), await adapter.load(key)])

    asyncio.run(main())
