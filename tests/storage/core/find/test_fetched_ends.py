"""A page of `find` takes its titles from one fetch of the logs' ends, and they are those of each session by itself."""

import random
from contextlib import closing

import pytest

import turnlog
from tests.support.sql import connection_class, run_sql
from turnlog.backends.registry import open_backend


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.server)])
def url(request, tmp_path):
    return f"sqlite:///{tmp_path}/store.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


def chat(store, session_id, turns, *, answer_bytes=400, title_after=None, compact_after=None):
    noise = random.Random(session_id)
    with store.create(session_id, labels={"user": "7", "app": "chat"}) as writer:
        for number in range(turns):
            with writer.turn() as turn:
                turn.user(f"{session_id} asks {number}")
                turn.assistant(noise.randbytes(answer_bytes).hex())
            if number == title_after:
                writer.append("session/title", {"title": "Named", "source": {"kind": "user"}, "messageSeqs": []})
            if number == compact_after:
                writer.compact("Summary")


@pytest.mark.parametrize("scope", [None, {"user": "7"}])
def test_a_page_of_short_and_long_chats_takes_two_statements(url, monkeypatch, scope):
    with turnlog.open(url) as store:
        for turns in (0, 1, 9, 30, 70):
            chat(store, f"s{turns}", turns)
    kind, sent = connection_class(url), []
    with turnlog.open(url) as whole:
        store = whole.scoped(scope) if scope else whole
        store.exists()
        monkeypatch.setattr(kind, "send", lambda *given, send=kind.send: sent.append(given[1]) or send(*given))
        page = store.find(turnlog.Filter(labels={"app": "chat"}), limit=20)
        assert len(sent) == 2
    assert {each.title for each in page} == {None, *(f"s{turns} asks 0" for turns in (1, 9, 30, 70))}


def test_what_lies_between_the_ends_is_read_from_the_store(url):
    with turnlog.open(url) as store:
        chat(store, "named", 70, title_after=30)
        chat(store, "compacted", 70, compact_after=30)
        chat(store, "bulky", 3, answer_bytes=200_000, title_after=1)
        store.fork("named", child_id="fork")
    with turnlog.open(url) as store, turnlog.open(url) as other:
        titles = {each.id: each.title for each in store.find()}
        assert titles == {session_id: other.summary(session_id).title for session_id in titles}
    assert [titles[each] for each in ("named", "bulky", "fork")] == ["Named"] * 3
    assert "asks 0" not in titles["compacted"]


def test_reading_from_any_position_gives_what_the_store_gives(url):
    def rows(source, after):
        with source.read("s", after=after) as reader:
            return b"".join(reader.blocks())

    with turnlog.open(url) as store:
        chat(store, "s", 50)
    ends = run_sql(url, "SELECT log_id, plain_end, checksum FROM turnlog_blocks")
    with closing(open_backend(url)) as backend:
        fetched = backend.batches.fetch_ends([backend.stat("s")])
        for after in (None, *(f"{log:016x}-{end}-{checksum:08x}" for log, end, checksum in ends)):
            assert rows(fetched, after) == rows(backend, after)
