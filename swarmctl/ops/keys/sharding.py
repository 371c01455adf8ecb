"""Converts a register into a kind of key that its writers can't collide on, or back, while they write."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import field, replace

from swarmctl.client.admin import ReplicaAdmin
from swarmctl.contention.findings import WEEK
from swarmctl.contention.live.evidence import assumptions, doubt, objection, untranslatable
from swarmctl.contention.live.report import SPREAD_SECONDS
from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.values import check_text
from swarmctl.model.errors import InvalidInput, NotShardable
from swarmctl.model.keys.read import Read, fold, value_once_sharded
from swarmctl.model.recording.contention import combine
from swarmctl.ops.inspect.contention_logs import ContentionLogs
from swarmctl.ops.inspect.key_versions import KeyCopy, merged
from swarmctl.ops.inspect.listing import explain_absence
from swarmctl.ops.targets import any_client, require_some


@frozen
class Sharding:
    """A plan, or what came of it."""

    key: str
    kind: str | None
    """What the key is afterwards, and what it then reads as."""
    value: object
    was: str | None
    siblings: int
    """How many concurrent values the register had. All are kept."""
    changed: bool
    """False if it already was as asked. In a dry run: whether it would change."""
    undo: bool
    dry_run: bool = True
    writes_seen: int = 0
    """To the register, in the period that was checked."""
    untranslatable: dict[str, int] = field(default_factory=dict)
    """Those of them that would now raise NotShardable, by what they did."""
    assumes: tuple[str, ...] = ()
    """What no write can show, and the operator must vouch for."""
    doubt: str | None = None
    """Why the writes on record are no evidence that the result stays the same."""
    committed: bool = True
    behind: list[str] = field(default_factory=list)
    """Replicas that answer but have yet to learn of it. Their agents write as before until they do."""
    unreachable: list[str] = field(default_factory=list)
    causes: dict[str, str] = field(default_factory=dict)


async def plan_sharding(swarm: SwarmAccess, key: str, kind: str | None, since: float | None = None) -> Sharding:
    """Changes nothing. No `kind` means undo. Refuses if the writes of the last week, or since then, forbid it."""
    read, causes = await _read_everywhere(swarm, check_text(key))
    if not read.exists and not read.sharded:
        raise InvalidInput(await explain_absence(swarm, key, causes))
    if kind is None:
        after, changed = "register" if read.sharded else read.kind, bool(read.sharded)
        return Sharding(key, after, read.value, read.kind, 1, changed, True, unreachable=list(causes), causes=causes)
    plan = Sharding(
        key, kind, value_once_sharded(read, kind), read.kind, len(read.siblings), not read.sharded, undo=False
    )
    logs = ContentionLogs(swarm, causes)
    line = await logs.timeline(key, time.time() - WEEK if since is None else since)
    seen = combine(line.of_kind("register") if line else ())
    if plan.changed and (against := objection(seen, kind)):
        raise NotShardable(
            f"Sharding {key!r} as {kind} would not keep the result. Of {sum(seen.writes.values()):,} writes on record, "
            f"{against}. See `swarmctl contention-report`. If the agents no longer write like that, check only their "
            "later writes, as with --since 10m."
        )
    return replace(
        plan,
        assumes=assumptions(seen, kind),
        doubt=doubt(seen, kind),
        writes_seen=sum(seen.writes.values()),
        untranslatable=untranslatable(seen, kind),
        unreachable=list(logs.causes),
        causes=logs.causes,
    )


async def apply_sharding(swarm: SwarmAccess, plan: Sharding) -> Sharding:
    """Returns once every replica that answers has the change, so that no write made afterwards can be lost."""
    if not plan.changed:
        return replace(plan, dry_run=False)
    assert plan.kind is not None
    client = await any_client(swarm, plan.causes)
    receipt = await (client.unshard(plan.key) if plan.undo else client.shard(plan.key, plan.kind))
    behind, causes = await _await_spread(swarm, plan)
    read, causes = await _read_everywhere(swarm, plan.key, causes)
    await swarm.audit(f"shard {plan.key!r} " + ("--undo" if plan.undo else f"--as {plan.kind}"))
    return replace(
        plan,
        dry_run=False,
        value=read.value,
        committed=receipt.committed or await receipt.wait(0.5),
        behind=behind,
        unreachable=list(causes),
        causes=causes,
    )


async def _await_spread(swarm: SwarmAccess, plan: Sharding) -> tuple[list[str], dict[str, str]]:
    async def has_it(admin: ReplicaAdmin) -> bool:
        return fold(plan.key, await admin.slots(plan.key)).sharded == (None if plan.undo else plan.kind)

    causes = dict(plan.causes)
    behind = [name for name in swarm.config.by_name if name not in causes]
    deadline = time.monotonic() + SPREAD_SECONDS
    while behind and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
        asked = await swarm.ask_all(has_it, behind)
        causes |= asked.unreachable
        behind = [name for name, has in asked.answers.items() if not has]
    return behind, causes


async def _read_everywhere(
    swarm: SwarmAccess, key: str, silent: Mapping[str, str] | None = None
) -> tuple[Read, dict[str, str]]:
    """Raw slots, merged here, since a quorum read would repair them."""
    causes = dict(silent or {})
    asked = await swarm.ask_all(lambda admin: admin.slots(key), [n for n in swarm.config.by_name if n not in causes])
    causes |= asked.unreachable
    require_some(asked.answers, causes)
    return fold(key, merged([KeyCopy([name], slots) for name, slots in asked.answers.items()])), causes
