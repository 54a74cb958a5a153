"""`ItemLog`, as the author of another adapter would use it."""

import asyncio
import gc
import weakref
from asyncio import run

import pytest

import turnlog
from turnlog.adapters import lru
from turnlog.adapters.item_log import ItemLog
from turnlog.adapters.openai_agents import TurnlogSession
from turnlog.conversation import OpenAIItems

MAPPING = OpenAIItems()


def adding(text):
    return lambda end: [(MAPPING.ITEMS, {"items": [{"role": "user", "content": text}]})]


def texts(end):
    return [item.value["content"] for item in MAPPING.newest_items(end.newest_first())][::-1]


def quoting(end):
    """An event that depends on what the log holds."""
    return adding("+".join(texts(end)))(end)


def test_a_write_is_decided_again_if_the_log_has_grown(any_store, any_location):
    log = ItemLog(any_store, MAPPING, "s")
    assert [event.seq for event in log.write(adding("a"))] == [0]
    generation = log.read(lambda end: end.generation)
    with turnlog.open(any_location) as elsewhere:
        ItemLog(elsewhere, MAPPING, "s").write(adding("b"))
    log.write(quoting)
    assert log.read(lambda end: (texts(end), end.generation)) == (["a", "b", "a+b"], generation)
    assert [event.seq for event in log.read(log.unseen)] == [2, 1]


def test_a_rewritten_log_of_the_same_length_is_noticed(any_store, any_location):
    log = ItemLog(any_store, MAPPING, "s")
    for text in ("secret", "last"):
        log.write(adding(text))
    generation = log.read(lambda end: end.generation)
    with turnlog.open(any_location) as elsewhere:
        assert turnlog.redact(elsewhere, ["secret"]).ok
    any_store.messages("s")
    log.write(quoting)
    assert log.read(texts) == ["[redacted]", "last", "[redacted]+last"]
    assert log.read(lambda end: end.generation) != generation


def test_what_is_in_memory_is_shared_within_a_scope_only(any_store, whole_reads):
    def log_of(user):
        return ItemLog(any_store.scoped({"user": user}), MAPPING, "s")

    log_of("7").write(adding("private"))
    assert log_of("7").read(lambda end: end.generation) == log_of("7").read(lambda end: end.generation)
    shown = []
    with pytest.raises(turnlog.SessionExistsError):
        log_of("8").write(lambda end: shown.extend(texts(end)) or adding("mine")(end))
    assert (shown, log_of("8").read(texts), log_of("7").read(texts)) == ([], [], ["private"])
    any_store.label("s", {"user": "8"})
    with pytest.raises(turnlog.SessionExistsError):
        log_of("7").write(adding("late"))
    assert (log_of("7").read(texts), log_of("8").read(texts)) == ([], ["private"])


def test_memory_is_bounded_over_all_scopes_and_keeps_no_store_alive(monkeypatch):
    monkeypatch.setattr(lru, "REMEMBERED_SESSIONS", 3)
    store, ends = turnlog.open("memory://"), []
    for user in "abcdef":
        log = ItemLog(store.scoped({"user": user}), MAPPING, user)
        log.write(adding(user))
        ends.append(log.read(weakref.ref))
    assert [end() is not None for end in ends] == [False] * 3 + [True] * 3
    del store, log
    gc.collect()
    assert not any(end() for end in ends)


@pytest.fixture
def out_of_reach(store, monkeypatch):
    def fail(*arguments, **options):
        raise turnlog.BackendError("no answer")

    monkeypatch.setattr(store, "cursor", fail)
    return store


def test_an_outage_that_lasts_is_reported(out_of_reach):
    with pytest.raises(turnlog.BackendError, match="no answer"):
        ItemLog(out_of_reach, MAPPING, "s", outage_seconds=0.1).write(adding("a"))


def test_cancelling_or_closing_ends_the_wait_for_an_outage(out_of_reach):
    log = ItemLog(out_of_reach, MAPPING, "s", outage_seconds=3600)
    with pytest.raises(TimeoutError):
        run(asyncio.wait_for(log.awrite(adding("a")), 0.05))
    out_of_reach.close()
    with pytest.raises(turnlog.BackendError, match="closed"):
        log.read(texts)


@pytest.mark.slow
@pytest.mark.server
@pytest.mark.parametrize("scope", [None, {"user": "7"}])
def test_the_round_trips_of_a_request(postgres_url, scope):
    from benchmarks.proxy import Proxy

    async def request(store, session_id):
        session = TurnlogSession(store.scoped(scope) if scope else store, session_id, labels={"user": "7"})
        await session.add_items([{"role": "user", "content": "Hello"}])
        await session.get_items(20)
        await session.add_items([{"role": "assistant", "content": "Hi"}])

    with Proxy(postgres_url) as proxy, turnlog.open(proxy.url) as store:
        for number in range(8):  # Connections are made, and statements prepared.
            run(request(store, f"earlier {number}"))
        trips = []
        for _ in range(2):
            with proxy.counting() as counts:
                run(request(store, "s"))
            trips.append(counts["round_trips"])
    assert trips[0] <= 8 and trips[1] <= 5, trips
