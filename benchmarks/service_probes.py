"""What is timed of a chat service. As in `probes`, each runs alone in a fresh process."""

import asyncio
import os
import random
from collections.abc import Callable
from typing import Any

import turnlog
from benchmarks import probes, servers
from benchmarks.probes import Clock, Facts

LONG = "long"  # The id of the session that `fill` makes.
REQUESTS = 20  # A sample is the mean over this many.
WINDOW = 20
_WORDS = ["".join(random.Random(number).choices("etaoinshrdlu", k=2 + number % 8)) for number in range(2000)]


def _text(words: int) -> str:
    return " ".join(random.choices(_WORDS, k=words))


def _take_turn(writer: turnlog.Writer) -> None:
    with writer.turn(system="You are a helpful assistant.") as turn:
        turn.user(_text(30))
        turn.assistant(_text(120))


def _fill(store: turnlog.Store, session_id: str | None, turns: int) -> str:
    with store.create(session_id) as writer:
        for _ in range(turns):
            _take_turn(writer)
    return writer.id


def _request(store: turnlog.Store, session_id: str) -> int:
    """Resume, get the last messages, and store one turn."""
    with store.resume(session_id) as writer:
        messages = store.messages(session_id, last=WINDOW)
        _take_turn(writer)
    return len(messages)


def _sessions(store: turnlog.Store, turns: int | None) -> list[str]:
    """An id for each request and one to warm up: the long session each time, or else new ones of that many turns."""
    return [LONG if turns is None else _fill(store, None, turns) for _ in range(REQUESTS + 1)]


def _time(clock: Clock, request: Callable[[str], int], ids: list[str]) -> Facts:
    request(ids[0])
    with clock:
        counts = [request(session_id) for session_id in ids[1:]]
    clock.seconds /= len(counts)
    return {"messages": min(counts)}


def fill(clock: Clock, url: str, turns: int) -> Facts:
    with turnlog.open(url) as store:
        _fill(store, LONG, turns)
    return {}


def request_in_new_store(clock: Clock, url: str, turns: int | None) -> Facts:
    def request(session_id: str) -> int:
        with turnlog.open(url) as store:
            return _request(store, session_id)

    with turnlog.open(url) as store:
        ids = _sessions(store, turns)
    return _time(clock, request, ids)


def request_in_open_store(clock: Clock, url: str, turns: int | None = None) -> Facts:
    with turnlog.open(url) as store:
        return _time(clock, lambda session_id: _request(store, session_id), _sessions(store, turns))


def count_s3_requests(clock: Clock, endpoint: str, source: str, turns: int) -> Facts:
    """The session comes from `source` in one copy, since moto would take many minutes over each of its appends."""
    from aiobotocore.endpoint import AioEndpoint

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(servers.s3_environment(endpoint))
    url, sent, send = servers.new_bucket(endpoint), [], AioEndpoint._send

    def counted(self: Any, request: Any) -> Any:
        sent.append(request.method)
        return send(self, request)

    def request(session_id: str) -> int:
        with turnlog.open(url) as store:
            return _request(store, session_id)

    with turnlog.open(source) as local, turnlog.open(url) as store:
        if not local.exists():
            _fill(local, LONG, turns)
        turnlog.copy(local, store, [LONG])
    AioEndpoint._send = counted
    _time(clock, request, [LONG] * (REQUESTS + 1))
    return {"requests": round(len(sent) / (REQUESTS + 1))}


def request_in_sqlalchemy_session(clock: Clock, url: str, turns_to_add: int) -> Facts:
    """The same work on the OpenAI Agents SDK's own session, with an engine that stays open."""
    from agents.extensions.memory import SQLAlchemySession

    async def request(session: Any) -> int:
        items = await session.get_items(WINDOW)
        await session.add_items([{"role": "user", "content": _text(30)}])
        await session.add_items([{"role": "assistant", "content": _text(120)}])
        return len(items)

    async def measure() -> Facts:
        session = SQLAlchemySession.from_url(LONG, url=url.replace(":", "+asyncpg:", 1), create_tables=True)
        turn = [("user", 30), ("assistant", 120)]
        await session.add_items([{"role": role, "content": _text(words)} for role, words in turn * turns_to_add])
        await request(session)
        with clock:
            counts = [await request(session) for _ in range(REQUESTS)]
        clock.seconds /= REQUESTS
        await session.engine.dispose()
        return {"messages": min(counts)}

    return asyncio.run(measure())


def resume_with_all_messages(clock: Clock, url: str, session_id: str) -> Facts:
    probes.finish_start_up(url)
    with clock, turnlog.open(url) as store, store.resume(session_id):
        messages = store.messages(session_id)
    return {"messages": len(messages)}


def fill_labelled(clock: Clock, url: str, count: int) -> Facts:
    """Sessions of one turn. Each has the label `app`, and 40 of them belong to the user 7."""
    with turnlog.open(url) as store:
        for number in range(count):
            user = 7 if number % max(count // 40, 1) == 0 else 100 + number // 40
            with store.create(labels={"app": "chat", "user": str(user)}) as writer, writer.turn() as turn:
                turn.user(_text(30))
    return {}


def find_page(clock: Clock, url: str, labels: dict[str, str]) -> Facts:
    with turnlog.open(url) as store:
        page = _time(clock, lambda _: len(store.find(turnlog.Filter(labels=labels), limit=WINDOW)), [""] * REQUESTS)
    return {"sessions": page["messages"]}


if __name__ == "__main__":
    probes.main(globals())
