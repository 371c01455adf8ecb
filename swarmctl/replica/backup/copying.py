"""Copying a snapshot of a live store into a backup file, a page at a time."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import IO, Protocol, TypeVar

from swarmctl.model.errors import Unavailable
from swarmctl.model.release import VERSION
from swarmctl.model.swarm.config import SwarmConfig
from swarmctl.protocol.wire.requests import Request
from swarmctl.protocol.wire.snapshots import ReadSnapshot, TakeSnapshot
from swarmctl.replica.backup.archive import ArchiveReader, ArchiveWriter, Cut, Manifest, Origin, check_archive

T = TypeVar("T")


class AskReplica(Protocol):
    def __call__(self, request: Request[T], /) -> Awaitable[T]: ...


async def write_backup(
    file: IO[bytes],
    path: str,
    config: SwarmConfig,
    replica: str,
    ask: AskReplica,
    unreachable: Sequence[str],
    step: Callable[[str], None],
) -> Manifest:
    """Writes the replica's store to the file, and reads it back."""
    writer = ArchiveWriter(file, Origin(config.name, VERSION, {rule.id: rule.log for rule in config.rollups}))
    instant, taken_at, slots = await ask(TakeSnapshot()), time.time(), 0
    while page := await ask(ReadSnapshot(instant.snapshot)):
        writer.add(page)
        step(f"Copying from {replica} ({(slots := slots + len(page)):,} slots)")
    if unreachable and not instant.progress:
        raise Unavailable(f"The replicas that answer are empty, and {', '.join(unreachable)} may not be.")
    writer.finish(Cut(taken_at, instant.progress, True, list(unreachable)))
    return await check_archive(ArchiveReader(file, path), step)
