"""What a swarm is doing right now: the figures behind `top`."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from swarmctl.contention.live.timeline import add_up
from swarmctl.fleet.access import SwarmAccess
from swarmctl.fleet.health.agents import AgentState
from swarmctl.fleet.health.looking import count_queues, links_in, verdict_on
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import SwarmError, Unavailable
from swarmctl.model.keys.task_listing import Counts
from swarmctl.model.swarm.config import Member
from swarmctl.model.swarm.reports import LinkQuality
from swarmctl.model.swarm.status import ReplicaStatus
from swarmctl.ops.inspect.contention_logs import ContentionLogs
from swarmctl.ops.targets import require_some

HOT_WINDOW = 10.0
"""Seconds over which keys are ranked."""


@frozen
class ServerActivity:
    name: str
    members: dict[str, int]
    """Its replicas, by the state that most replicas see them in."""
    writes_per_second: float
    pending: int
    lag_seconds: float | None
    """Of the replica that is furthest behind."""
    furthest_behind: str | None


@frozen
class HotKey:
    key: str
    kind: str | None
    writers: int
    writes_per_second: float
    conflicts_per_second: float
    retries_per_second: float


@frozen
class Activity:
    name: str
    time: float
    writes_per_second: float
    servers: list[ServerActivity]
    hot_keys: list[HotKey]
    """The contended first, and then the busy."""
    cut: list[str]
    unreachable: list[str]
    causes: dict[str, str]
    queues: list[Counts]
    agents: list[AgentState]
    links: list[LinkQuality]


class Monitor:
    """A rate needs two looks, so the first has none."""

    def __init__(self, swarm: SwarmAccess) -> None:
        self._swarm = swarm
        self._before: dict[str, ReplicaStatus] = {}

    async def look(self, keys: int) -> Activity:
        swarm = self._swarm
        (statuses, causes), agents = await asyncio.gather(swarm.statuses(), swarm.agent_states())
        rates = {name: _write_rate(self._before.get(name), status) for name, status in statuses.items()}
        self._before = statuses
        servers = [_server(name, members, statuses, rates) for name, members in swarm.config.by_server.items()]
        hot_keys = await self._hot_keys(keys, causes) if statuses and keys else []
        total = sum(rates.values())
        queues = await count_queues(swarm.config, swarm.cut, swarm.admin, statuses) or []
        return Activity(
            swarm.config.name,
            time.time(),
            total,
            servers,
            hot_keys,
            list(swarm.cut),
            list(causes),
            causes,
            queues,
            agents,
            links_in(statuses),
        )

    async def follow(self, seconds: float, keys: Callable[[], int]) -> AsyncIterator[Activity]:
        await self.look(0)
        await asyncio.sleep(min(seconds, 0.5))
        while True:
            yield await self.look(keys())
            await asyncio.sleep(seconds)
            # Members, ports and the secret can change while we watch. If no server answers, the next look shows it.
            with suppress(SwarmError):
                await self._swarm.refresh()

    async def _hot_keys(self, count: int, causes: dict[str, str]) -> list[HotKey]:
        logs = ContentionLogs(self._swarm, causes)
        since = time.time() - HOT_WINDOW
        try:
            survey = await logs.survey(since, limit=200)
            keys = list(dict.fromkeys([*survey.suspects()[:count], *survey.busiest(count)]))
            timelines = await logs.timelines(survey, keys, columns=1)
        except Unavailable:
            return []
        finally:
            causes |= logs.causes
        # From the first write, since whole buckets are counted and the writing may only just have begun.
        seconds = max(1.0, time.time() - (survey.period.start if survey.period else since))
        hot = []
        for key, line in timelines.items():
            figures = add_up(line.cells)
            rates = (figures.writes / seconds, figures.conflicts / seconds, figures.retries / seconds)
            if figures.writes or figures.retries:
                hot.append(HotKey(key, line.latest_kind(), line.writers, *rates))
        hot.sort(key=lambda each: (-each.conflicts_per_second - each.retries_per_second, -each.writes_per_second))
        return hot[:count]


async def look_once(swarm: SwarmAccess, seconds: float, keys: int) -> Activity:
    monitor = Monitor(swarm)
    first = await monitor.look(0)
    require_some(swarm.config.by_name.keys() - first.causes.keys(), first.causes)
    await asyncio.sleep(seconds)
    return await monitor.look(keys)


def _write_rate(before: ReplicaStatus | None, now: ReplicaStatus) -> float:
    if before is None or before.pid != now.pid or now.uptime_seconds <= before.uptime_seconds:
        return 0.0
    written = now.counters.get("writes", 0) - before.counters.get("writes", 0)
    return written / (now.uptime_seconds - before.uptime_seconds)


def _server(
    name: str, members: list[Member], statuses: dict[str, ReplicaStatus], rates: dict[str, float]
) -> ServerActivity:
    answered = [statuses[member.name] for member in members if member.name in statuses]
    slowest = max(answered, key=lambda status: status.lag_seconds, default=None)
    return ServerActivity(
        name=name,
        members=dict(Counter(_state(member.name, statuses) for member in members)),
        writes_per_second=sum(rates[status.name] for status in answered),
        pending=sum(status.pending for status in answered),
        lag_seconds=slowest.lag_seconds if slowest else None,
        furthest_behind=slowest.name if slowest and slowest.lag_seconds >= 0.001 else None,
    )


def _state(name: str, statuses: dict[str, ReplicaStatus]) -> str:
    verdict = verdict_on(name, statuses)
    return "unreachable" if verdict == "alive" and name not in statuses else verdict
