"""Copying a live store. It is pulled from as a new peer would pull, so nothing is locked and no write waits.

A pull of many pages sees different slots at different times. So it pulls again for what changed meanwhile, until one
page holds all of that. A page is filled in one step, so the file then amounts to the store at that instant.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import IO

from swarmctl.model.clock import Clock, join
from swarmctl.model.config import SwarmConfig
from swarmctl.model.errors import Unavailable
from swarmctl.model.release import VERSION
from swarmctl.protocol.wire.messages import Dump, Page
from swarmctl.replica.backup.archive import ArchiveReader, ArchiveWriter, Cut, Manifest, Origin, check_archive

Dumper = Callable[[Dump], Awaitable[Page]]
_MOST_ROUNDS = 10


async def write_backup(
    file: IO[bytes],
    path: str,
    config: SwarmConfig,
    replica: str,
    dump: Dumper,
    unreachable: Sequence[str],
    step: Callable[[str], None],
) -> Manifest:
    """Writes the replica's store to the file, and reads it back."""
    writer = ArchiveWriter(file, Origin(config.name, VERSION, {rule.id: rule.log for rule in config.rollups}))
    progress, is_instant = await _copy_store(replica, dump, writer, step)
    if unreachable and not progress:
        raise Unavailable(f"The replicas that answer are empty, and {', '.join(unreachable)} may not be.")
    writer.finish(Cut(time.time(), progress, is_instant, list(unreachable)))
    return await check_archive(ArchiveReader(file, path), step)


async def _copy_store(
    replica: str, dump: Dumper, writer: ArchiveWriter, step: Callable[[str], None]
) -> tuple[Clock, bool]:
    """Returns the progress that the copy covers, and whether it ended at one instant."""
    progress: Clock = {}
    lives, rounds, slots = set(), 0, 0
    collected: Clock | None = None

    async def copy_page(after: Clock, is_first: bool) -> Page:
        nonlocal slots, collected
        page = await dump(Dump(after, is_first))
        lives.add(page.life)
        if not page.sync_state.is_filled:
            raise Unavailable(f"{replica}'s store is new, and no replica that holds the swarm's data answers.")
        if len(lives) > 1 or page.sync_state.is_mending:
            raise Unavailable(f"{replica} restarted, or was refilling damaged rows, while it was being copied.")
        collected = page.collected if collected is None else collected
        if page.collected and page.collected != collected:  # a value may be copied, and its tombstone gone
            raise Unavailable(f"{replica} collected tombstones while it was being copied. Try again.")
        writer.add(page.records)
        step(f"Copying from {replica} ({(slots := slots + len(page.records)):,} slots)")
        return page

    while True:
        page = first = await copy_page(progress, True)
        while page.rest is not None:
            page = await copy_page(page.rest, False)
        progress, rounds = join(progress, first.vector), rounds + 1
        # Entries pruned during a round may be missing, and only the next brings the summaries that stand for them.
        if page is first or (rounds >= _MOST_ROUNDS and page.prune_rounds == first.prune_rounds):
            return progress, page is first
