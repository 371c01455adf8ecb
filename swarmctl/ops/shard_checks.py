"""What must hold before keys are sharded, whether by `shard` or by a rule that `up` applies."""

import time
from dataclasses import replace

from swarmctl.contention.findings import WEEK
from swarmctl.contention.live.evidence import objection
from swarmctl.fleet.access import SwarmAccess
from swarmctl.fleet.hosts.site import Site
from swarmctl.fleet.inventory.records import Inventory
from swarmctl.fleet.observe.config_snapshot import take_snapshot
from swarmctl.model.errors import NewerFormat, NotShardable, Unavailable
from swarmctl.model.recording.contention import combine
from swarmctl.model.swarm.config import SwarmConfig
from swarmctl.ops.inspect.contention import never_shard_glob
from swarmctl.ops.inspect.contention_logs import ContentionLogs

_KEYS_NAMED = 5


def check_not_forbidden(swarm: SwarmAccess, key: str) -> None:
    if glob := never_shard_glob(swarm, key):
        raise NotShardable(
            f"{key!r} matches {glob!r} under `never_shard` in the inventory. To shard it all the same, take that out "
            "and run `swarmctl up` first."
        )


async def check_new_rules(site: Site, inventory: Inventory, current: SwarmConfig | None) -> None:
    """Refuse rules that would newly shard a key whose writes of the last week would not keep their result."""
    if current is None or not _may_shard_more(current, wanted := replace(current, shards=inventory.shards)):
        return
    try:
        async with SwarmAccess(inventory, site, await take_snapshot(site, inventory)) as swarm:
            logs = ContentionLogs(swarm)
            survey = await logs.survey(time.time() - WEEK)
            kinds = {key: wanted.shard_kind_for(key) for key in survey.keys}
            taken = {key: kind for key, kind in kinds.items() if kind and kind != current.shard_kind_for(key)}
            timelines = await logs.timelines(survey, sorted(taken), columns=1)
    except (Unavailable, NewerFormat) as error:
        raise Unavailable(
            "New rules under `shards:` are checked against the recorded writes, which can't be read now. Nothing was "
            f"changed. Run `swarmctl up` with the rules as they were, and then again with the new ones.\n  {error}"
        ) from error
    problems = [
        f"  {key!r} as {taken[key]}: of its writes, {against}."
        for key, line in sorted(timelines.items())
        if line.latest_kind() == "register" and (against := objection(combine(line.of_kind("register")), taken[key]))
    ]
    if problems:
        more = [f"  and {len(problems) - _KEYS_NAMED:,} more."] * (len(problems) > _KEYS_NAMED)
        raise NotShardable(
            "\n".join(
                [
                    "The rules under `shards:` would shard keys that would not keep their result:",
                    *problems[:_KEYS_NAMED],
                    *more,
                    "Nothing was changed. Narrow the glob, or list those keys under `never_shard`.",
                ]
            )
        )


def _may_shard_more(current: SwarmConfig, wanted: SwarmConfig) -> bool:
    """Adding to `never_shard` and dropping the last rules must work even while the swarm is down."""
    old, new = ([rule for rule in config.shards if not rule.forbids] for config in (current, wanted))
    lifted = any(rule.forbids and rule not in wanted.shards for rule in current.shards)
    return bool(new) and (lifted or new != old[: len(new)])
