"""The checkpointer."""

import asyncio
import builtins
import heapq
import random
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from turnlog import ConfigError, SessionNotFoundError, Store
from turnlog.adapters.item_log import Batch, blocking
from turnlog.adapters.langgraph import steps, transcripts
from turnlog.adapters.langgraph.private import DeltaChannelHistory, Transcript, TranscriptRef
from turnlog.adapters.langgraph.pruning import remove_steps
from turnlog.adapters.langgraph.threads import ThreadLog, Threads, session_id_of
from turnlog.adapters.langgraph.values import Values
from turnlog.adapters.retry import Retrying
from turnlog.aio import AsyncStore
from turnlog.conversation.mappings.langgraph.patches import VALUES, tree_key
from turnlog.conversation.mappings.langgraph.thread import Key, Step


class TurnlogSaver(BaseCheckpointSaver[Any]):
    """Keeps each thread of a graph as one session, in which a step stores only what it changed.

    It serves blocking and async graphs alike, and needs no closing. The sessions that it creates get `labels`.
    """

    def __init__(
        self,
        store: Store | AsyncStore,
        *,
        labels: Mapping[str, str] | None = None,
        serde: SerializerProtocol | None = None,
    ) -> None:
        super().__init__(serde=serde)
        self.store = blocking(store)
        self._known_threads = Threads(self.store, labels, self.serde)

    @staticmethod
    def id_of(thread_id: object) -> str:
        """The id of a thread's session."""
        return session_id_of(thread_id)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._log(config).read(partial(_tuple_at, config))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self._log(config).aread(partial(_tuple_at, config))

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        wanted = (config or {}).get("configurable", {})
        before_id = (before or {}).get("configurable", {}).get("checkpoint_id")

        def keys_in(thread_id: str) -> builtins.list[tuple[str, str, str]]:
            look = partial(_keys, wanted.get("checkpoint_ns"), wanted.get("checkpoint_id"), before_id, filter, limit)
            return [(key[1], key[0], thread_id) for key in self._threads.get(thread_id).read(look)]

        thread_ids = [str(wanted["thread_id"])] if "thread_id" in wanted else self._threads.ids()
        found = heapq.merge(*map(keys_in, thread_ids), reverse=True)
        for checkpoint_id, ns, thread_id in islice(found, None if limit is None else max(limit, 0)):
            if stored := self.get_tuple(steps.config_of(thread_id, ns, checkpoint_id)):  # Unless it was just pruned.
                yield stored

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        found = self.list(config, filter=filter, before=before, limit=limit)
        while stored := await asyncio.to_thread(next, found, None):
            yield stored

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        self._log(config).write(partial(_step_events, config, checkpoint, metadata, new_versions))
        return steps.config_of(config["configurable"]["thread_id"], _key_in(config)[0], checkpoint["id"])

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        await self._log(config).awrite(partial(_step_events, config, checkpoint, metadata, new_versions))
        return steps.config_of(config["configurable"]["thread_id"], _key_in(config)[0], checkpoint["id"])

    # The engine passes `task_path` only if these two signatures name it.
    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        if writes := [*writes]:
            self._log(config).write(
                lambda values: steps.task_events(values, _key_in(config), task_id, task_path, writes)
            )

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        if writes := [*writes]:
            log = self._log(config)
            await log.awrite(lambda values: steps.task_events(values, _key_in(config), task_id, task_path, writes))

    def get_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        return self._log(config).read(lambda values: transcripts.read(values, _key_in(config)[0], ref))

    async def aget_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        return await self._log(config).aread(lambda values: transcripts.read(values, _key_in(config)[0], ref))

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return self._log(config).read(partial(_histories, config, channels))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await self._log(config).aread(partial(_histories, config, channels))

    def get_next_version(self, current: Any, channel: None) -> Any:
        """The versions of a thread that was imported are text."""
        if isinstance(current, str):
            return f"{int(current.split('.')[0]) + 1:032}.{random.random():016}"
        return (current or 0) + 1

    def delete_thread(self, thread_id: str) -> None:
        """Destroy the thread's session."""
        with suppress(SessionNotFoundError):
            if self.store.exists():
                Retrying(self.store, lambda: self.store.delete(self.id_of(thread_id)), 0).run()
        self._threads.get(thread_id).read(lambda values: None)  # This drops its text from memory too.

    async def adelete_thread(self, thread_id: str) -> None:
        await asyncio.to_thread(self.delete_thread, thread_id)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Fork the thread's session. A target that exists is a `SessionExistsError`."""
        if self._threads.get(source_thread_id).read(lambda values: values.thread.length):
            self.store.fork(self.id_of(source_thread_id), child_id=self.id_of(target_thread_id))
            self._threads.get(target_thread_id).record_name()

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await asyncio.to_thread(self.copy_thread, source_thread_id, target_thread_id)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Destroy all but the latest checkpoint of each namespace or, with the strategy `delete`, the threads."""
        if strategy not in ("keep_latest", "delete"):
            raise ConfigError(f"the strategy for pruning is 'keep_latest' or 'delete', not {strategy!r}")
        for thread_id in _several(thread_ids, "thread_ids"):
            if strategy == "delete":
                self.delete_thread(thread_id)
            else:
                self._remove(thread_id, lambda values, step: values.thread.latest(step.key[0]) is not step)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await asyncio.to_thread(self.prune, thread_ids, strategy=strategy)

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Destroy the checkpoints of these runs. It looks through every thread."""
        runs = set(_several(run_ids, "run_ids"))

        def is_unwanted(values: Values, step: Step) -> bool:
            run_id = steps.metadata_of(values, step).get("run_id")
            return run_id is not None and str(run_id) in runs

        for thread_id in self._threads.ids() if runs else ():
            self._remove(thread_id, is_unwanted)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await asyncio.to_thread(self.delete_for_runs, run_ids)

    @property
    def _threads(self) -> Threads:
        # `with_allowlist` copies a saver and gives it another serializer, which may not build the same classes.
        if self._known_threads.serde is not self.serde:
            self._known_threads = Threads(self.store, self._known_threads.labels, self.serde)
        return self._known_threads

    def _log(self, config: RunnableConfig) -> ThreadLog:
        return self._threads.get(config["configurable"]["thread_id"])

    def _remove(self, thread_id: str, is_unwanted: Callable[[Values, Step], bool]) -> None:
        log, session_id = self._threads.get(thread_id), self.id_of(thread_id)
        log.read(lambda values: remove_steps(self.store, session_id, values, partial(is_unwanted, values)))
        log.read(lambda values: None)  # This drops the text from memory too.


def _several(ids: Sequence[str], name: str) -> list[str]:
    if isinstance(ids, str):
        raise ConfigError(f"{name} is a list of ids, not one id")
    return [str(each) for each in ids]


def _key_in(config: RunnableConfig) -> Key:
    """The namespace, and the checkpoint's id if there is one."""
    named = config["configurable"]
    return named.get("checkpoint_ns") or "", str(named.get("checkpoint_id") or "")


def _step_at(values: Values, key: Key) -> Step | None:
    step = values.thread.step(key) if key[1] else values.thread.latest(key[0])
    return None if step and step.is_hidden else step


def _tuple_at(config: RunnableConfig, values: Values) -> CheckpointTuple | None:
    step = _step_at(values, _key_in(config))
    return steps.tuple_of(values, str(config["configurable"]["thread_id"]), step) if step else None


def _keys(
    ns: str | None,
    only_id: str | None,
    before_id: str | None,
    wanted: dict[str, Any] | None,
    limit: int | None,
    values: Values,
) -> list[Key]:
    """The checkpoints of one thread that `list` gives, by falling id."""

    def matches(step: Step) -> bool:
        metadata = steps.metadata_of(values, step) if wanted else {}
        return all(metadata.get(name) == each for name, each in (wanted or {}).items())

    found = values.thread.steps(ns, before_id, None if wanted or only_id else limit)
    chosen = (step.key for step in found if (not only_id or step.key[1] == only_id) and matches(step))
    return list(islice(chosen, None if limit is None else max(limit, 0)))


def _step_events(
    config: RunnableConfig,
    checkpoint: Checkpoint,
    metadata: CheckpointMetadata,
    new_versions: ChannelVersions,
    values: Values,
) -> Batch:
    ns, parent_id = _key_in(config)
    metadata = get_checkpoint_metadata(config, metadata)
    return steps.step_events(values, ns, parent_id or None, checkpoint, metadata, new_versions)


def _histories(config: RunnableConfig, channels: Sequence[str], values: Values) -> dict[str, DeltaChannelHistory]:
    thread, step = values.thread, _step_at(values, _key_in(config))
    histories: dict[str, DeltaChannelHistory] = {}
    for channel in channels:
        seed, writes = thread.history(step, channel) if step else (None, [])
        histories[channel] = {"writes": steps.pending_writes(values, writes)}
        if seed:
            histories[channel]["seed"] = values.value_of(thread.tree(seed)[VALUES][tree_key(channel)])
    return histories
