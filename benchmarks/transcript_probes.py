"""The probes for `store.transcript`."""

import asyncio
import uuid
from typing import Any

import turnlog
from benchmarks.probes import Clock, Facts, main
from benchmarks.service_probes import LONG, REQUESTS, WINDOW, _text


def last_page(clock: Clock, url: str) -> Facts:
    """The mean of some calls for the store's longest session, each through a store that has just been opened."""
    with turnlog.open(url) as store:
        session_id = max(store.list(), key=lambda info: info.size).id
        store.transcript(session_id, last=WINDOW)
    with clock:
        for _ in range(REQUESTS):
            with turnlog.open(url) as store:
                page = store.transcript(session_id, last=WINDOW)
    clock.seconds /= REQUESTS
    return {"messages": min(len(page), WINDOW)}


def fill_openai_agents(clock: Clock, url: str, turns: int) -> Facts:
    from turnlog.adapters.openai_agents import TurnlogSession

    async def fill(session: TurnlogSession) -> None:
        for _ in range(turns):
            await session.add_items([{"role": "user", "content": _text(30)}])
            await session.add_items([{"role": "assistant", "content": _text(120)}])

    with turnlog.open(url) as store:
        asyncio.run(fill(TurnlogSession(store, LONG)))
    return {}


def fill_claude(clock: Clock, url: str, turns: int) -> Facts:
    """The adapter's own events, written without the SDK."""
    parent = None
    with turnlog.open(url) as store, store.create(LONG) as writer:
        for _ in range(turns):
            entries: list[dict[str, Any]] = []
            for role, words in (("user", 30), ("assistant", 120)):
                message = {"role": role, "content": [{"type": "text", "text": _text(words)}]}
                entries.append({"type": role, "uuid": str(uuid.uuid4()), "parentUuid": parent, "message": message})
                parent = entries[-1]["uuid"]
            writer.append("claude-agent/entries", {"entries": entries})
    return {}


if __name__ == "__main__":
    main(globals())
