"""A TCP proxy on loopback that stands in for a network: it delays each round trip, and counts what passes."""

import asyncio
import multiprocessing
import re
import selectors
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self, cast
from urllib.parse import urlsplit

# A round trip begins whenever a client speaks after the server has. `requests` counts those of HTTP.
_COUNTS = ("round_trips", "connections", "bytes_sent", "bytes_received", "requests")
_HTTP_REQUEST = re.compile(rb"(GET|PUT|POST|DELETE|HEAD) /\S* HTTP/1\.1\r\n")


class Proxy:
    """Leads to the loopback server in a URL, for a `with` block. It has a process of its own, and so its own CPU time.

    Connect to `url`, or to `reroute(other)` for another database or bucket of the same server.
    """

    def __init__(self, url: str, delay_ms: float = 0) -> None:
        context = multiprocessing.get_context("spawn")
        self._counts, self._delay = context.RawArray("q", len(_COUNTS)), context.RawValue("d", delay_ms / 1000)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self._server_port, self.port = urlsplit(url).port, self._listener.getsockname()[1]
        self._is_serving = context.Event()
        arguments = (self._listener, self._server_port, self._counts, self._delay, self._is_serving)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self.url = self.reroute(url)

    def reroute(self, url: str) -> str:
        """The URL with the proxy's port in place of the server's."""
        return url.replace(f"127.0.0.1:{self._server_port}", f"127.0.0.1:{self.port}", 1)

    def set_delay(self, milliseconds: float) -> None:
        """Add this much to each round trip from now on."""
        self._delay.value = milliseconds / 1000

    def totals(self) -> Counter[str]:
        """What has passed so far."""
        return Counter(dict(zip(_COUNTS, self._counts, strict=True)))

    @contextmanager
    def counting(self) -> Iterator[Counter[str]]:
        """Gives a counter that is filled when the block ends, with what passed meanwhile."""
        before, counted = self.totals(), Counter[str]()
        yield counted
        counted.update(self.totals() - before)

    def __enter__(self) -> Self:
        self._process.start()
        self._listener.close()
        self._is_serving.wait(60)
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.join()


class _Link(asyncio.Protocol):
    """A client's connection. What the client sends is held back by the delay, and the answers are passed at once."""

    def __init__(self, server_port: int, counts: Any, delay: Any) -> None:
        self._server_port, self._counts, self._delay = server_port, counts, delay
        self._loop = asyncio.get_running_loop()
        self._on_the_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()  # Empty bytes end the connection.
        self.has_server_spoken = True

    def count(self, name: str, amount: int = 1) -> None:
        self._counts[_COUNTS.index(name)] += amount

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.client = cast(asyncio.Transport, transport)
        self.client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.count("connections")
        self._task = self._loop.create_task(self._forward())

    def data_received(self, data: bytes) -> None:
        self.count("bytes_sent", len(data))
        self.count("round_trips", self.has_server_spoken)
        self.count("requests", bool(_HTTP_REQUEST.match(data)))
        self.has_server_spoken = False
        self._on_the_way.put_nowait((self._loop.time() + self._delay.value, data))

    def connection_lost(self, error: Exception | None) -> None:
        self._on_the_way.put_nowait((0, b""))

    async def _forward(self) -> None:
        try:
            server, _ = await self._loop.create_connection(lambda: _Answers(self), "127.0.0.1", self._server_port)
        except OSError:
            self.client.close()
            return
        while True:
            due, data = await self._on_the_way.get()
            if not data:
                server.close()
                return
            if due > self._loop.time():
                await asyncio.sleep(due - self._loop.time())
            server.write(data)


class _Answers(asyncio.Protocol):
    """The connection to the server, for one link."""

    def __init__(self, link: _Link) -> None:
        self._link = link

    def data_received(self, data: bytes) -> None:
        self._link.has_server_spoken = True
        self._link.count("bytes_received", len(data))
        self._link.client.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._link.client.close()


def _serve(listener: socket.socket, server_port: int, counts: Any, delay: Any, is_serving: Any) -> None:
    # epoll rounds every wait up to a whole millisecond, which would double the shortest delay.
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    loop.run_until_complete(loop.create_server(lambda: _Link(server_port, counts, delay), sock=listener, backlog=512))
    is_serving.set()
    loop.run_forever()
