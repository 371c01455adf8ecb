"""Deleting many keys."""

from collections.abc import Callable, Sequence
from dataclasses import field, replace

from swarmctl.client.asynchronous import AsyncSwarm
from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.limits import BATCH_WRITES
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.ops.inspect.listing import kind_of, list_keys
from swarmctl.ops.keys.writing import WriteOptions


@frozen
class Deletion:
    keys: list[str]
    committed: bool
    pending: list[str]
    """Keys whose delete is durable here, and still lacks its copies."""
    dry_run: bool = False
    missing: list[str] = field(default_factory=list)
    """Those that were named, and are not there."""
    prefix: str | None = None


async def plan_deletion(swarm: SwarmAccess, writer: WriteOptions, named: Sequence[str], prefix: str | None) -> Deletion:
    """Of the keys that are named, or of those with the prefix. Changes nothing."""
    client = await writer.client(swarm)
    if prefix is None:
        keys = [key for key in dict.fromkeys(named) if await kind_of(client, key)]
    else:
        keys = [info.key async for info in list_keys(client, prefix)]
    return Deletion(keys, committed=True, pending=[], dry_run=True, missing=sorted({*named} - {*keys}), prefix=prefix)


async def apply_deletion(
    swarm: SwarmAccess, writer: WriteOptions, plan: Deletion, step: Callable[[str], None]
) -> Deletion:
    if plan.keys:
        which = f"from {plan.keys[0]!r}" if plan.prefix is None else f"--prefix {plan.prefix!r}"
        await swarm.audit(f"delete {which}: {len(plan.keys):,} key{'s' * (len(plan.keys) > 1)}")
    done = await delete_keys(await writer.client(swarm), plan.keys, writer.w, writer.op_id, step)
    return replace(done, missing=plan.missing, prefix=plan.prefix)


async def delete_keys(
    client: AsyncSwarm, keys: Sequence[str], w: QuorumSize | None, op_id: str | None, step: Callable[[str], None]
) -> Deletion:
    """Takes the keys rather than their prefix, so that none is deleted that was made after the user agreed."""
    pending = []
    for start in range(0, len(keys), BATCH_WRITES):
        step(f"Deleting ({start:,} of {len(keys):,})")
        batch = client.batch()
        for key in keys[start : start + BATCH_WRITES]:
            batch.delete(key, w=w, op_id=op_id)
        pending += [receipt.key for receipt in await batch.send() if not receipt.committed]
    return Deletion(list(keys), not pending, pending)
