"""Bringing keys in. Each ends up as its line says, so importing a file twice adds nothing to a counter or a log."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Literal, NamedTuple

from swarmctl.client.admin import ReplicaAdmin
from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.json_values import to_json
from swarmctl.model.errors import InvalidInput, SwarmError
from swarmctl.model.keys import tasks
from swarmctl.model.keys.read import fold
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.rows import Bundle, Row, row_of
from swarmctl.model.slots.slot import Slot
from swarmctl.ops.keys.deletion import delete_keys
from swarmctl.ops.loading import Loader
from swarmctl.ops.queues import tasks_of
from swarmctl.ops.sync import Step, filled_pivot, sync_swarm
from swarmctl.ops.targets import any_client
from swarmctl.ops.transfer.lines import Line, Slots, line_of
from swarmctl.ops.transfer.pieces import Head, Mint, plain_value
from swarmctl.ops.transfer.recounting import has_dated_entries, has_entries, heads_for
from swarmctl.ops.transfer.spool import Chunk, Spool
from swarmctl.protocol.keyspace.key_view import PAGE_BYTES
from swarmctl.protocol.wire.queries import ListHeld

OnClash = Literal["refuse", "replace", "skip"]
"""What to do with a key that the swarm has already, with other content."""
_BYTES_PER_ROW = 80
"""Besides its key and its body."""
_BUNDLE_BYTES = 3 * PAGE_BYTES
_ROWS_AT_ONCE = 100
"""The chunk before is being sent meanwhile, and leaves only as the event loop turns."""
_LOGS_AT_ONCE = 16


@frozen
class ImportReport:
    created: int
    replaced: int
    skipped: int
    unchanged: int
    unreachable: list[str]
    causes: dict[str, str]
    dry_run: bool
    tasks: int
    """Those whose ids were new."""


async def import_keys(swarm: SwarmAccess, spool: Spool, on_clash: OnClash, dry_run: bool, step: Step) -> ImportReport:
    pivot = await filled_pivot(swarm, step)
    known, unchanged, clashing = await _compare(pivot.admin, spool, step)
    if clashing and on_clash == "refuse":
        raise _refusal({key: number for key, number in spool.line_numbers.items() if key in clashing})
    left_out = unchanged | clashing if on_clash == "skip" else unchanged
    wanted, causes = len(spool.line_numbers) - len(left_out), pivot.causes
    replaced = len(clashing) if on_clash == "replace" else 0
    if wanted and not dry_run:
        await swarm.audit(f"import: keys created {wanted - replaced:,}, replaced {replaced:,}")
        await _load(pivot.admin, _minted(swarm, pivot.admin, spool, left_out, known, clashing), wanted, step)
    new_tasks = await _import_tasks(swarm, pivot.admin, spool, dry_run, step)
    if (wanted or new_tasks) and not dry_run:
        causes = (await sync_swarm(swarm, step=step)).causes
    created, skipped = wanted - replaced, len(clashing) - replaced
    return ImportReport(created, replaced, skipped, len(unchanged), list(causes), causes, dry_run, new_tasks)


class _Minted(NamedTuple):
    keys: int
    bundles: list[Bundle]
    blocks: list[Bundle]
    progress: Clock


async def _minted(
    swarm: SwarmAccess, admin: ReplicaAdmin, spool: Spool, left_out: set[str], known: set[str], clashing: set[str]
) -> AsyncIterator[_Minted]:
    mint = Mint()
    for chunk in spool.chunks():
        if chunk := {key: pieces for key, pieces in chunk.items() if key not in left_out} if left_out else chunk:
            plain = {key: value for key, pieces in chunk.items() if key not in known and (value := plain_value(pieces))}
            rest = {key: pieces for key, pieces in chunk.items() if key not in plain}
            replaced = await _make_way(swarm, admin, {key: rest[key] for key in rest if key in known}, clashing)
            heads = await _heads(swarm, admin, rest)
            bundles = [bundle async for bundle in _bundles(mint, rest, replaced, heads)]
            blocks = [Bundle.of(await asyncio.to_thread(mint.block, plain))] if plain else []
            yield _Minted(len(chunk), bundles, blocks, dict(mint.progress))


async def _heads(swarm: SwarmAccess, admin: ReplicaAdmin, chunk: Chunk) -> dict[str, list[Head]]:
    async def of(key: str) -> list[Head]:
        heads = heads_for(chunk[key], stored := await admin.slots(key), swarm.config.rules_for(key))
        if heads and has_entries(stored):
            await admin.rollup(key)
        return heads

    logs, heads = [key for key, pieces in chunk.items() if has_dated_entries(pieces)], dict[str, list[Head]]()
    for start in range(0, len(logs), _LOGS_AT_ONCE):
        some = logs[start : start + _LOGS_AT_ONCE]
        heads.update(zip(some, await asyncio.gather(*map(of, some)), strict=True))
    return heads


async def _load(admin: ReplicaAdmin, chunks: AsyncIterator[_Minted], wanted: int, step: Step) -> None:
    """Each chunk is made while the replica stores the one before."""
    loader, done = Loader(admin), 0
    try:
        chunk = await anext(chunks, None)
        while chunk:
            storing = asyncio.ensure_future(loader.complete(chunk.progress, chunk.bundles, chunk.blocks))
            try:
                following = await anext(chunks, None)
                await storing
            finally:
                storing.cancel()
                await asyncio.gather(storing, return_exceptions=True)
            step(f"Importing ({(done := done + chunk.keys):,} of {wanted:,} keys)")
            chunk = following
    except SwarmError as error:
        raise SwarmError(f"The import stopped after {done:,} keys. Run it again.\n  {error}") from None


async def _import_tasks(swarm: SwarmAccess, admin: ReplicaAdmin, spool: Spool, dry_run: bool, step: Step) -> int:
    """As puts are, they come beside whatever the swarm has of their ids by then, and replace nothing."""
    total, mint, loader = 0, Mint(), Loader(admin)
    for queue, pieces in spool.tasks.items():
        async for known in tasks_of(admin, queue, with_done=True):
            for task in known:
                pieces.pop(tasks.slot_of(task.id), None)
        total, key = total + len(pieces), tasks.key_of(queue)
        if pieces and not dry_run:
            await swarm.audit(f"import: tasks put in {queue!r} {len(pieces):,}")
            step(f"Importing ({total:,} tasks)")
            async for bundle in _bundles(mint, {key: list(pieces.values())}, {}, {}):
                await loader.complete({}, [bundle])
            await loader.complete(dict(mint.progress))
    return total


async def _compare(admin: ReplicaAdmin, spool: Spool, step: Step) -> tuple[set[str], set[str], set[str]]:
    """The keys that the swarm has any slot of, those that it has as the file does, and those that it has otherwise."""
    known, unchanged, clashing = set[str](), set[str](), set[str]()
    compared = 0
    for keys, read_chunk in spool.unread_chunks():
        chunk: Chunk = {}
        async for key, slots in admin.read_slots(await admin.call_patiently(ListHeld(1, keys))):
            if slots:
                known.add(key)
                if held := line_of(key, slots):
                    chunk = chunk or read_chunk()
                    offered = line_of(key, Mint().slots(chunk[key], {})) or {}
                    (unchanged if _content(held) == _content(offered) else clashing).add(key)
        step(f"Comparing ({(compared := compared + len(keys)):,} keys)")
    return known, unchanged, clashing


def _content(line: Line) -> str:
    """As JSON, in which 1, 1.0 and true differ. A file need not say who wrote an entry, or when."""
    parts = [line, *line.get("other_kinds", ())]
    fields = ("kind", "sharded", "value", "siblings", "expires")
    return to_json([[*map(part.get, fields), sorted(part.get("rows", {}).items())] for part in parts])


def _refusal(line_numbers: Mapping[str, int]) -> InvalidInput:
    named = ["  " + f"line {number:,}: " * bool(number) + repr(key) for key, number in list(line_numbers.items())[:10]]
    lead = (
        f"Nothing was imported: the swarm has {len(line_numbers):,} of these keys already, with other content. "
        "Pass --replace or --skip-existing."
    )
    return InvalidInput("\n".join([lead, *named]))


async def _make_way(swarm: SwarmAccess, admin: ReplicaAdmin, chunk: Chunk, clashing: set[str]) -> dict[str, Slots]:
    """Returns the slots that each key's new ones are to replace."""
    held = {key: slots async for key, slots in admin.read_slots(list(chunk))}
    if doomed := [key for key in chunk if key in clashing and not _is_one_write(key, held[key], chunk)]:
        client = await any_client(swarm, swarm.config.by_name.keys() - {admin.name})
        await delete_keys(client, doomed, 1, None, lambda text: None)
        await client.close()
        held |= {key: slots async for key, slots in admin.read_slots(doomed)}
    # A key that an agent has made since the comparison is not replaced: the two become siblings.
    return held | {key: {} for key, slots in held.items() if slots and key not in clashing and fold(key, slots).exists}


async def _bundles(
    mint: Mint, chunk: Chunk, replaced: Mapping[str, Slots], heads: Mapping[str, Sequence[Head]]
) -> AsyncIterator[Bundle]:
    rows: list[Row] = []
    size, nothing = 0, dict[bytes, Slot]()
    for key, pieces in chunk.items():
        for slot_id, slot in mint.slots(pieces, replaced.get(key, nothing), heads.get(key, ())).items():
            if size >= _BUNDLE_BYTES:
                yield Bundle.of(rows)
                rows, size = [], 0
            if not len(rows) % _ROWS_AT_ONCE:
                await asyncio.sleep(0)
            rows.append(row := row_of(key, slot_id, slot))
            size += _BYTES_PER_ROW + len(key) + len(row.body)
    if rows:
        yield Bundle.of(rows)


def _is_one_write(key: str, held: Slots, chunk: Chunk) -> bool:
    """A register replaces a register with no delete first, so readers never find it missing."""
    return held.keys() <= {kinds.REGISTER, kinds.LEASE} and all(piece.slot_id == kinds.REGISTER for piece in chunk[key])
