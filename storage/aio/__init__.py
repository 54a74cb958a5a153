"""The store, the writer and the turn for asyncio. Each method is the blocking one of that name, run in a thread.

A cancelled write is finished before the cancellation is raised, so nothing goes on behind the caller's back.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from contextvars import copy_context
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from turnlog.aio.queue import RetryLater, SerialQueue
from turnlog.aio.threads import executor_of
from turnlog.backends.reader import BLOCK_BYTES
from turnlog.config import Location
from turnlog.conversation.stream import Stream
from turnlog.conversation.turn import Turn
from turnlog.format.errors import TurnlogError
from turnlog.format.event import Event
from turnlog.format.header import Header
from turnlog.store import Store
from turnlog.store import open as open_blocking
from turnlog.writer import Writer

__all__ = ["AsyncStore", "AsyncStream", "AsyncTurn", "AsyncWriter", "RetryLater", "SerialQueue", "open"]

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Closable = TypeVar("_Closable", "AsyncStore", "AsyncWriter")
_Blocking = Callable[Concatenate[Any, _P], _T]
_Awaitable = Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]]


def _reading(method: _Blocking[_P, _T]) -> _Awaitable[_P, _T]:
    @wraps(method)
    async def call(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return await _read(self.sync, partial(method, self.sync, *args, **kwargs))

    return call


async def _read(store: Store, call: Callable[[], _T]) -> _T:
    """A read that is cancelled is abandoned."""
    return await asyncio.get_running_loop().run_in_executor(executor_of(store, reads=True), copy_context().run, call)


def _writing(method: _Blocking[_P, _T]) -> _Awaitable[_P, _T]:
    """Writes through a store may run side by side. Those through one writer keep their order."""

    @wraps(method)
    async def call(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        queue: SerialQueue = SerialQueue(self.sync) if isinstance(self, AsyncStore) else self._queue
        return await queue.run(partial(method, self.sync, *args, **kwargs))

    return call


def _in_memory(method: _Blocking[_P, _T]) -> _Awaitable[_P, _T]:
    """For a method that never blocks. It is awaited all the same, like every other."""

    @wraps(method)
    async def call(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return method(self.sync, *args, **kwargs)

    return call


class Opening(Coroutine[Any, Any, _Closable], Generic[_Closable]):
    """Await it, or use it in `async with`. It is a coroutine, so it can be made a task too."""

    def __init__(self, make: Callable[[], _Closable], queue: SerialQueue) -> None:
        self._coroutine: Coroutine[Any, Any, _Closable] = queue.run(make, undo=lambda made: made.sync.close())

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, _Closable]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> _Closable:
        self._opened: _Closable = await self
        return self._opened

    async def __aexit__(self, *error: object) -> None:
        await self._opened.close()


def _opening_writer(method: _Blocking[_P, Writer]) -> Callable[Concatenate[Any, _P], "Opening[AsyncWriter]"]:
    @wraps(method)
    def call(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> "Opening[AsyncWriter]":
        queue = SerialQueue(self.sync)
        return Opening(lambda: AsyncWriter(method(self.sync, *args, **kwargs), queue), queue)

    return call


def _opening_turn(method: _Blocking[_P, Turn]) -> Callable[Concatenate[Any, _P], "AsyncTurn"]:
    @wraps(method)
    def call(self: Any, /, *args: _P.args, **kwargs: _P.kwargs) -> "AsyncTurn":
        return AsyncTurn(method(self.sync, *args, **kwargs), self._queue)

    return call


def open(location: Location = None, *, event_types: Iterable[str] = ()) -> "Opening[AsyncStore]":
    """As `turnlog.open`, which reads the configuration and imports the backend. Await it, or use `async with`."""
    return Opening(lambda: AsyncStore(open_blocking(location, event_types=event_types)), SerialQueue())


class AsyncStream:
    """From `AsyncTurn.stream`, for an `async with` block. Pieces are gathered in memory, so they need no thread."""

    def __init__(self, stream: Stream, queue: SerialQueue) -> None:
        self.sync, self._queue = stream, queue

    text = _in_memory(Stream.text)
    reasoning = _in_memory(Stream.reasoning)
    tool_call = _in_memory(Stream.tool_call)
    finish = _in_memory(Stream.finish)

    async def __aenter__(self) -> Self:
        await self._queue.run(self.sync.__enter__)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._queue.run(partial(self.sync.__exit__, kind, error, traceback))

    def __repr__(self) -> str:
        return f"Async{self.sync!r}"


class AsyncTurn:
    """From `AsyncWriter.turn`, for an `async with` block."""

    def __init__(self, turn: Turn, queue: SerialQueue) -> None:
        self.sync, self._queue = turn, queue

    @property
    def number(self) -> int | None:
        return self.sync.number

    system = _writing(Turn.system)
    user = _writing(Turn.user)
    assistant = _writing(Turn.assistant)
    tool_call = _writing(Turn.tool_call)
    tool_result = _writing(Turn.tool_result)
    messages = _writing(Turn.messages)
    pending_calls = _writing(Turn.pending_calls)
    pause = _writing(Turn.pause)

    def stream(self, *, provider: str | None = None, model: str | None = None, live: bool = False) -> AsyncStream:
        """As `Turn.stream`, for an `async with` block."""
        return AsyncStream(self.sync.stream(provider=provider, model=model, live=live), self._queue)

    async def __aenter__(self) -> Self:
        await self._queue.run(
            self.sync.__enter__, undo=lambda turn: turn.__exit__(None, asyncio.CancelledError(), None)
        )
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._queue.run(partial(self.sync.__exit__, kind, error, traceback))


class AsyncWriter(AbstractAsyncContextManager["AsyncWriter"]):
    """From `AsyncStore.create` or `AsyncStore.resume`. Calls from several tasks are stored in the order made."""

    def __init__(self, writer: Writer, queue: SerialQueue) -> None:
        self.sync, self._queue = writer, queue

    @property
    def id(self) -> str:
        return self.sync.id

    @property
    def header(self) -> Header:
        return self.sync.header

    @property
    def next_seq(self) -> int:
        return self.sync.next_seq

    @property
    def paused(self) -> AsyncTurn | None:
        """As `Writer.paused`, for an `async with` block."""
        turn = self.sync.paused
        return None if turn is None else AsyncTurn(turn, self._queue)

    turn = _opening_turn(Writer.turn)
    compact = _writing(Writer.compact)
    append = _writing(Writer.append)
    extend = _writing(Writer.extend)
    attach = _writing(Writer.attach)
    close = _writing(Writer.close)

    async def __aexit__(self, *error: object) -> None:
        await self.close()


class AsyncStore(AbstractAsyncContextManager["AsyncStore"]):
    """From `open`, or around a `Store` that threads use too. `sync` is that store."""

    def __init__(self, store: Store) -> None:
        self.sync = store

    def scoped(self, labels: Mapping[str, str]) -> "AsyncStore":
        """As `Store.scoped`. It touches nothing, and so is not awaited."""
        return AsyncStore(self.sync.scoped(labels))

    @property
    def scope(self) -> dict[str, str]:
        return self.sync.scope

    @property
    def location(self) -> str:
        return self.sync.location

    @property
    def is_read_only(self) -> bool:
        """As `Store.is_read_only`."""
        return self.sync.is_read_only

    @property
    def is_sessions_folder(self) -> bool:
        """As `Store.is_sessions_folder`."""
        return self.sync.is_sessions_folder

    exists = _reading(Store.exists)
    list = _reading(Store.list)
    totals = _reading(Store.totals)
    main_session = _reading(Store.main_session)
    stat = _reading(Store.stat)
    subagents = _reading(Store.subagents)
    read = _reading(Store.read)
    messages = _reading(Store.messages)
    transcript = _reading(Store.transcript)
    summary = _reading(Store.summary)
    find = _reading(Store.find)
    backups = _reading(Store.backups)
    create = _opening_writer(Store.create)
    resume = _opening_writer(Store.resume)
    append = _writing(Store.append)
    label = _writing(Store.label)
    attach = _writing(Store.attach)
    read_attachment = _reading(Store.read_attachment)
    fork = _writing(Store.fork)
    upgrade = _writing(Store.upgrade)
    repair = _writing(Store.repair)
    rollback = _writing(Store.rollback)
    move = _writing(Store.move)
    delete = _writing(Store.delete)
    close = _writing(Store.close)

    def events(self, session_id: str, start: int = 0) -> AsyncGenerator[Event, None]:
        """As `Store.events`, for `async for`."""
        return _in_thread(self.sync, lambda: self.sync.events(session_id, start))

    async def watch(self, session_id: str, start: int = 0) -> AsyncGenerator[Event, None]:
        """As `Store.watch`, for `async for`. It holds no thread while it waits."""
        cursor = await _read(self.sync, partial(self.sync.cursor, session_id, start))
        loop, woken, notifier, empty_looks = asyncio.get_running_loop(), asyncio.Event(), self.sync._notifier, 0

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(woken.set)

        with notifier.watching(session_id, wake):
            while True:
                woken.clear()
                async with aclosing(_in_thread(self.sync, cursor.read)) as new_events:
                    async for event in new_events:
                        empty_looks = 0
                        yield event
                with suppress(TimeoutError):
                    async with asyncio.timeout(notifier.patience(empty_looks)):
                        await woken.wait()
                empty_looks += 1

    async def stream_attachment(self, block: Mapping[str, Any]) -> AsyncGenerator[bytes, None]:
        """As `Store.stream_attachment`, for `async for`."""
        queue, chunks = SerialQueue(self.sync), self.sync.stream_attachment(block)
        try:
            while (chunk := await queue.run(lambda: next(chunks, None), reads=True)) is not None:
                yield chunk
        finally:
            await queue.run(chunks.close, reads=True)

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"AsyncStore({self.location!r})"


async def _in_thread(store: Store, read: Callable[[], Iterator[Event]]) -> AsyncGenerator[Event, None]:
    """Go through a blocking iterator of events, many at a time, since a trip to the thread costs more than one."""

    def all_events() -> Generator[Event, None, None]:
        yield from read()

    queue, source, block = SerialQueue(store), all_events(), list[Event]()
    has_more = True
    try:
        while has_more:
            try:
                has_more = await queue.run(partial(_fill, block, source), reads=True)
            except TurnlogError:
                for event in block:  # Those before a refusal are given, as by the blocking iterator.
                    yield event
                raise
            for event in block:
                yield event
    finally:
        if has_more:
            await queue.run(source.close, reads=True)


def _fill(block: list[Event], source: Iterator[Event]) -> bool:
    """Replace the block's events by the next ones. Returns whether more may follow."""
    block.clear()
    size = 0
    for event in source:
        block.append(event)
        size += len(event.line)
        if size >= BLOCK_BYTES:
            return True
    return False
