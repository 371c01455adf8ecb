"""Checkpoints as keys. Under PREFIX/THREAD/:

    values/NS/CHANNEL/VERSION/      a channel's value, which every checkpoint that has this version shares
    checkpoints/NS/ID/              a checkpoint without its values
    latest/NS/                      a copy of the one saved last. Ids come from agents' clocks, and can't tell that
    writes/NS/ID/TASK/INDEX/        what a task wrote after that checkpoint

Values reach a majority before the checkpoint that names them. A fresh read brings the agent's replica level with a
majority, so the reads after it are local.
"""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, cast
from urllib.parse import unquote

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_id,
    get_serializable_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from swarmctl.client.blocking import Swarm
from swarmctl.langgraph.keys import checked, delete_all, folder, put_all
from swarmctl.langgraph.thread import Saved, Thread, Typed
from swarmctl.model.encoding.records import decode_as
from swarmctl.model.errors import InvalidInput


class _Write(NamedTuple):
    path: str
    task: str
    number: int
    channel: str
    value: Typed


class SwarmSaver(BaseCheckpointSaver[str]):
    def __init__(
        self, swarm: Swarm, *, prefix: str = "langgraph/threads/", serde: SerializerProtocol | None = None
    ) -> None:
        super().__init__(serde=serde)
        self._swarm, self._prefix = checked(swarm), prefix

    def setup(self) -> None:
        """There are no tables to make. It is here for programs that were written for a database."""

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        thread, namespace = _place(config)
        wanted = get_checkpoint_id(config)
        key = self._key(thread, "checkpoints", namespace, wanted) if wanted else self._key(thread, "latest", namespace)
        read = self._swarm.get(key, fresh=True)
        return self._load(decode_as(Saved, read.value)) if read.exists else None

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        start = self._prefix
        if config:
            thread, namespace = _place(config)
            start = self._key(thread, "checkpoints", *[namespace] * ("checkpoint_ns" in config["configurable"]))
        wanted, bound = (get_checkpoint_id(each) if each else None for each in (config, before))
        names = {
            each.key: each.key.removeprefix(self._prefix).split("/") for each in self._swarm.keys(start, fresh=True)
        }
        keys = sorted(
            (key for key in names if names[key][1] == "checkpoints"), key=lambda key: names[key][3], reverse=True
        )

        def matches(saved: Saved) -> bool:
            if (wanted and saved.id != wanted) or (bound and saved.id >= bound):
                return False
            metadata = self.serde.loads_typed(saved.metadata)
            return all(metadata.get(name) == value for name, value in (filter or {}).items())

        reads = (self._swarm.get(key, r=1) for key in keys)
        found = (decode_as(Saved, read.value) for read in reads if read.exists)
        yield from map(self._load, islice((saved for saved in found if matches(saved)), limit))

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        (thread, namespace), dump = _place(config), self.serde.dumps_typed
        values = checkpoint["channel_values"]
        changed: dict[str, object] = {
            self._key(thread, "values", namespace, channel, version): dump(values[channel])
            for channel, version in new_versions.items()
            if channel in values
        }
        put_all(self._swarm, changed)
        bare, about = dump({**checkpoint, "channel_values": {}}), get_serializable_checkpoint_metadata(config, metadata)
        saved = Saved(thread, namespace, checkpoint["id"], get_checkpoint_id(config), bare, dump(about))
        keys = (self._key(thread, "checkpoints", namespace, saved.id), self._key(thread, "latest", namespace))
        put_all(self._swarm, dict.fromkeys(keys, saved))
        return _config(saved, saved.id)

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        thread, namespace = _place(config)
        start = self._key(thread, "writes", namespace, get_checkpoint_id(config), task_id)
        there = {each.key for each in self._swarm.keys(start, fresh=True)}
        new: dict[str, object] = {}
        for position, (channel, value) in enumerate(writes):
            # A task's first results stand. Its errors and interrupts, numbered below zero, are replaced.
            number = WRITES_IDX_MAP.get(channel, position)
            if (key := start + folder(number)) not in there or number < 0:
                new[key] = _Write(task_path, task_id, number, channel, self.serde.dumps_typed(value))
        put_all(self._swarm, new)

    def delete_thread(self, thread_id: str) -> None:
        for part in ("latest", "checkpoints", "writes", "values"):
            delete_all(self._swarm, self._key(thread_id, part))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        self._thread(source_thread_id).copy_to(str(target_thread_id))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        if strategy == "delete":
            for name in _names(thread_ids):
                self.delete_thread(name)
        elif strategy == "keep_latest":
            # All are looked at first, so that a refusal deletes nothing.
            for thread, places in [(each, each.superseded()) for each in map(self._thread, _names(thread_ids))]:
                thread.delete(places)
        else:
            raise InvalidInput(f"There is no strategy {strategy!r}. Use 'keep_latest' or 'delete'.")

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        if not (runs := _names(run_ids)):
            return
        keys = self._swarm.keys(self._prefix, fresh=True)
        threads = map(self._thread, {unquote(each.key.removeprefix(self._prefix).partition("/")[0]) for each in keys})
        for thread, places in [(each, places) for each in threads if (places := each.made_by(runs))]:
            thread.delete(places)

    def get_next_version(self, current: str | int | None, channel: None) -> str:
        """With a random end, so that two branches of a thread never share a value by mistake."""
        return f"{int(str(current or 0).partition('.')[0]) + 1:032}.{secrets.token_hex(8)}"

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await asyncio.to_thread(self.get_tuple, config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        found = self.list(config, filter=filter, before=before, limit=limit)
        while each := await asyncio.to_thread(next, found, None):
            yield each

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await asyncio.to_thread(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await asyncio.to_thread(self.put_writes, config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        await asyncio.to_thread(self.delete_thread, thread_id)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await asyncio.to_thread(self.copy_thread, source_thread_id, target_thread_id)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await asyncio.to_thread(self.prune, thread_ids, strategy=strategy)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await asyncio.to_thread(self.delete_for_runs, run_ids)

    def _thread(self, name: str) -> Thread:
        return Thread(self._swarm, self.serde, self._prefix, str(name))

    def _key(self, *parts: object) -> str:
        return self._prefix + folder(*parts)

    def _load(self, saved: Saved) -> CheckpointTuple:
        load = self.serde.loads_typed
        checkpoint = cast(Checkpoint, load(saved.checkpoint))
        for channel, version in checkpoint["channel_versions"].items():
            read = self._swarm.get(self._key(saved.thread, "values", saved.namespace, channel, version), r=1)
            if read.exists:
                checkpoint["channel_values"][channel] = load((read.value[0], read.value[1]))
        reads = self._swarm.scan(self._key(saved.thread, "writes", saved.namespace, saved.id), r=1)
        writes = sorted(decode_as(_Write, read.value) for read in reads)
        parent = saved.parent
        if parent and not self._swarm.get(self._key(saved.thread, "checkpoints", saved.namespace, parent), r=1):
            parent = None  # pruned
        return CheckpointTuple(
            _config(saved, saved.id),
            checkpoint,
            load(saved.metadata),
            _config(saved, parent) if parent else None,
            [(write.task, write.channel, load(write.value)) for write in writes],
        )


def _names(ids: Sequence[str]) -> set[str]:
    if isinstance(ids, str):
        raise InvalidInput(f"Give a list of ids, such as [{ids!r}].")
    return set(map(str, ids))


def _place(config: RunnableConfig) -> tuple[str, str]:
    return str(config["configurable"]["thread_id"]), config["configurable"].get("checkpoint_ns", "")


def _config(saved: Saved, checkpoint_id: str) -> RunnableConfig:
    return {
        "configurable": {"thread_id": saved.thread, "checkpoint_ns": saved.namespace, "checkpoint_id": checkpoint_id}
    }
