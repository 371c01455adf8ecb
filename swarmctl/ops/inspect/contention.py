"""Collects a contention report from the replicas: a ranking first, and then the details of the keys that stand out."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from swarmctl.contention.findings import ContentionReport, ReplicaCost
from swarmctl.contention.live.replica_cost import ReplicaUsage, replica_cost
from swarmctl.contention.live.report import KeyState, live_report, other_family_members, rank
from swarmctl.contention.live.survey import ContentionSurvey
from swarmctl.fleet.access import SwarmAccess
from swarmctl.fleet.inventory.spelling import suggest
from swarmctl.model.encoding.text import key_command
from swarmctl.model.errors import InvalidInput, SwarmError
from swarmctl.model.slots.kinds import SHARDED_KINDS
from swarmctl.model.swarm.groups import group_of
from swarmctl.ops.inspect.contention_logs import ContentionLogs
from swarmctl.ops.inspect.listing import kind_of
from swarmctl.ops.targets import any_client

DETAILED = 50
"""The most suspect keys, at least, get a full history. The rest are only added up."""
EXAMINED = 5000


def never_shard_glob(swarm: SwarmAccess, key: str) -> str | None:
    """The item of `never_shard` that the key matches. One that `up` has yet to apply counts too."""
    rules = (*swarm.inventory.shards, *swarm.config.shards)
    return next((rule.key for rule in rules if rule.forbids and rule.matches(key)), None)


async def report_on_swarm(
    swarm: SwarmAccess,
    since: float,
    top: int = 10,
    *,
    group: str | None = None,
    inventory: str | None = None,
    with_rivals: bool = False,
) -> ContentionReport:
    """`inventory` is the file that the commands in the advice must name, if any.

    With `group`, it is about the keys that this group tried to write, and counts all who met it there.
    """
    groups = sorted(set(map(group_of, swarm.config.by_agent)))
    if group is not None and group not in groups:
        raise InvalidInput(f"The swarm has no group {group[:80]!r}. {suggest(group, groups)}")
    logs = ContentionLogs(swarm)
    survey = await logs.survey(since)
    if group is not None:
        known = await logs.timelines(survey, list(survey.keys), columns=1)
        survey.keys = {key: survey.keys[key] for key, line in known.items() if group in map(group_of, line.agents)}
    candidates = survey.suspects()
    detailed = candidates[: max(DETAILED, 2 * top)]
    lines = await logs.timelines(survey, detailed)
    rest = [key for key in dict.fromkeys([*survey.busiest(top), *candidates[:EXAMINED]]) if key not in lines]
    lines |= await logs.timelines(survey, rest, columns=1)
    lines |= await logs.timelines(survey, other_family_members(lines, survey.keys)[:EXAMINED], columns=1)
    worst = rank(lines)[: max(DETAILED, 2 * top)]
    lines |= await logs.timelines(survey, [key for key in worst if key not in detailed])
    states = await _states(swarm, worst, logs.causes)
    cores = _cores(swarm, survey)
    report = live_report(
        swarm.config.name,
        survey,
        lines,
        states,
        top=top,
        inventory=inventory,
        with_rivals=with_rivals,
        replicas_per_core=len(survey.cores) / cores,
        ruled_kind=swarm.config.shard_kind_for,
        forbidden_by=partial(never_shard_glob, swarm),
    )
    warnings = list(report.warnings)
    if len(candidates) > EXAMINED:
        warnings.append(f"Only the worst {EXAMINED:,} of {len(candidates):,} keys that may be contended were examined.")
    if group is not None:
        warnings.append(f"Only keys that {group} wrote are listed. The figures count every agent's writes.")
    if logs.causes:
        warnings.append("The writes made through replicas that did not answer are missing, so figures may be too low.")
    warnings += [
        f"{key!r} is sharded, though it matches `never_shard`. To undo that: `{key_command('shard', key, '--undo')}`"
        for key, state in states.items()
        if state.kind in SHARDED_KINDS and lines[key].of_kind("register") and never_shard_glob(swarm, key)
    ]
    cost = await _replica_cost(swarm, survey, cores)
    return replace(report, warnings=warnings, replica_cost=cost, unreachable=list(logs.causes), causes=logs.causes)


def _cores(swarm: SwarmAccess, survey: ContentionSurvey) -> int:
    """A local swarm's servers are all one machine."""
    by_machine = {"" if swarm.is_local else swarm.config.by_name[name].server: n for name, n in survey.cores.items()}
    return sum(by_machine.values()) or 1


async def _replica_cost(swarm: SwarmAccess, survey: ContentionSurvey, cores: int) -> ReplicaCost | None:
    statuses = await swarm.ask_all(lambda admin: admin.status(), list(survey.cores_used))
    usages = [
        ReplicaUsage(status.server, status.disk_bytes, status.disk_free_bytes, survey.cores_used[name])
        for name, status in statuses.answers.items()
    ]
    return replica_cost(usages, cores)


async def _states(swarm: SwarmAccess, keys: Sequence[str], silent: Mapping[str, str]) -> dict[str, KeyState]:
    """From one replica, alone, so that nothing is repaired."""
    states = {}
    with suppress(SwarmError):  # the advice can do without
        client = await any_client(swarm, silent)
        for key in keys:
            kind = await kind_of(client, key)
            states[key] = KeyState(kind, (await client.get(key, r=1)).value if kind == "register" else None)
    return states
