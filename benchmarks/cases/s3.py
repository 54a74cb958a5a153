"""The HTTP requests that one chat request sends to S3, in a store that stays open."""

import asyncio
import math
import os
from functools import partial

import turnlog
from benchmarks import probes, servers
from benchmarks.probes import Clock, Facts
from benchmarks.proxy import Proxy
from benchmarks.results import Outcome, target
from benchmarks.runner import Bench, Measurement, probe
from turnlog.adapters.openai_agents import TurnlogSession

DELAY_MS = 20
REQUESTS = 40  # Enough to take in the pruning, a checkpoint and a segment.
LIMITS = {"native": 12, "TurnlogSession": 8}


def chat_request(bench: Bench) -> Outcome:
    with servers.s3() as endpoint:
        count = partial(probe, count_requests, endpoint, 2 + bench.scaled(REQUESTS - 2))
        series = bench.alternate({name: Measurement(partial(count, name), 1) for name in LIMITS})
    targets = [
        target(f"HTTP requests, {name}", series[name].fact("requests"), "at most", limit, unit="")
        for name, limit in LIMITS.items()
    ]
    return Outcome(f"A chat request on S3 (moto) at {DELAY_MS} ms", series, targets)


def count_requests(clock: Clock, endpoint: str, requests: int, interface: str) -> Facts:
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    request = _native if interface == "native" else _through_adapter
    with Proxy(endpoint, DELAY_MS) as proxy:
        os.environ.update(servers.s3_environment(proxy.url))
        with turnlog.open(servers.new_bucket(proxy.url)) as store:
            request(store)
            with proxy.counting() as counted, clock:
                for _ in range(requests):
                    request(store)
    clock.seconds /= requests
    return {"requests": math.ceil(counted["requests"] / requests), "in all": counted["requests"]}


def _native(store: turnlog.Store) -> None:
    with store.create("chat", exist_ok=True) as writer, writer.turn(system="You are a helpful assistant.") as turn:
        turn.user(os.urandom(100).hex())
        store.messages("chat", last=20)
        turn.assistant(os.urandom(400).hex())


def _through_adapter(store: turnlog.Store) -> None:
    async def calls(session: TurnlogSession) -> None:
        await session.get_items(20)
        await session.add_items([{"role": "user", "content": os.urandom(100).hex()}])
        await session.add_items([{"role": "assistant", "content": os.urandom(400).hex()}])

    asyncio.run(calls(TurnlogSession(store, "chat")))


if __name__ == "__main__":
    probes.main(globals())
