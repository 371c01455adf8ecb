"""Asking a swarm all that its health is judged by."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import field
from typing import TypeVar

from swarmctl.client.admin import ReplicaAdmin
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import SwarmError, Unavailable
from swarmctl.model.keys.task_listing import Counts
from swarmctl.model.swarm.config import SwarmConfig
from swarmctl.model.swarm.reports import LinkQuality, ServerReport
from swarmctl.model.swarm.status import ReplicaStatus
from swarmctl.protocol.wire.queues import CountTasks

STALL_SECONDS = 5.0
"""Fifty rounds of gossip. A replica that lacks writes and takes in nothing for so long is stuck, not lagging."""
_LEAST_PATIENCE = 1.0

T = TypeVar("T")
Statuses = Mapping[str, ReplicaStatus]
AdminOf = Callable[[str], Awaitable[ReplicaAdmin]]
Reports = tuple[dict[str, ServerReport], dict[str, SwarmError]]
"""Of the servers that gave one, and why the others did not."""


@frozen
class Observation:
    config: SwarmConfig
    statuses: Statuses
    reports: Mapping[str, ServerReport]
    silent_replicas: Mapping[str, SwarmError] = field(default_factory=dict)
    silent_servers: Mapping[str, SwarmError] = field(default_factory=dict)
    cut: Collection[str] = ()
    stuck: Collection[str] = ()
    queues: list[Counts] | None = None
    """None if no decider could count them."""


async def observe_health(
    config: SwarmConfig, cut: Collection[str], admin_of: AdminOf, reports: Awaitable[Reports]
) -> Observation:
    async def of_replicas() -> tuple[Statuses, dict[str, SwarmError], set[str], list[Counts] | None]:
        statuses, silent = await ask_statuses(admin_of, config.by_name, cut)
        stalled, queues = _stalled(admin_of, cut, statuses), count_queues(config, cut, admin_of, statuses)
        return statuses, silent, *await asyncio.gather(stalled, queues)

    (statuses, silent, stuck, queues), (heard, unheard) = await asyncio.gather(of_replicas(), reports)
    return Observation(config, statuses, heard, silent, unheard, cut, stuck, queues)


async def ask_statuses(
    admin_of: AdminOf, names: Iterable[str], cut: Collection[str] = ()
) -> tuple[dict[str, ReplicaStatus], dict[str, SwarmError]]:
    """A replica that its peers have given up on gets only a few times as long as the others took.

    That counts from when there is a way to its server, which may only be cut off, and slow to log in to.
    """
    statuses: dict[str, ReplicaStatus] = {}
    asked_at: dict[str, float] = {}
    patience = _LEAST_PATIENCE

    async def ask(name: str) -> None:
        nonlocal patience
        admin = await admin_of(name)
        asked_at[name] = time.monotonic()
        statuses[name] = await admin.status()
        patience = max(patience, 3 * (time.monotonic() - asked_at[name]))

    def is_hopeless(name: str) -> bool:
        is_late = name in asked_at and time.monotonic() > asked_at[name] + patience
        return is_late and not cut and verdict_on(name, statuses) != "alive"

    asked = {name: asyncio.ensure_future(outcome_of(ask(name))) for name in names}
    silent: dict[str, SwarmError] = {}
    try:
        while not all(task.done() or is_hopeless(name) for name, task in asked.items()):
            await asyncio.wait(asked.values(), timeout=0.1)
        for name in (name for name in asked if name not in statuses):
            failure = asked[name].result() if asked[name].done() else None
            silent[name] = failure or Unavailable(f"{name} does not answer, and its peers hear nothing from it either.")
    finally:
        for task in asked.values():
            task.cancel()
    return {name: statuses[name] for name in asked if name in statuses}, silent


async def outcome_of(work: Awaitable[T]) -> T | SwarmError:
    try:
        return await work
    except SwarmError as error:
        return error
    except OSError as error:
        return Unavailable(str(error) or "There was no answer in time.")


def verdict_on(name: str, statuses: Statuses) -> str:
    """The state in which most replicas see it."""
    views = Counter(peer.state for status in statuses.values() for peer in status.members if peer.name == name)
    return views.most_common(1)[0][0] if views else "alive"


def links_in(statuses: Statuses) -> list[LinkQuality]:
    """One for each two servers. Both ends measure the way there and back, so it is the one that has lost more."""
    links = sorted((link for status in statuses.values() for link in status.links), key=lambda link: link.loss)
    worst = {(min(link.server, link.peer), max(link.server, link.peer)): link for link in links}
    return [LinkQuality(*pair, it.loss, it.round_trip_seconds, it.probes) for pair, it in sorted(worst.items())]


async def count_queues(
    config: SwarmConfig, cut: Collection[str], admin_of: AdminOf, statuses: Statuses
) -> list[Counts] | None:
    """As the best connected decider holds them: to ask a majority would stall in a partition."""

    def isolation(name: str) -> tuple[bool, bool, int]:
        status = statuses[name]
        return status.server in cut, not status.synced, sum(peer.state != "alive" for peer in status.members)

    for name in sorted((name for name in config.deciders if name in statuses), key=isolation):
        with suppress(SwarmError, OSError):
            return await (await admin_of(name)).call(CountTasks(None, fresh=False))
    return None


async def _stalled(admin_of: AdminOf, cut: Collection[str], statuses: Statuses) -> set[str]:
    """Watch those that are behind until each takes something in. A stuck replica may not know that it is behind."""
    behind = {name for name, status in statuses.items() if _lacks_writes(cut, status, statuses)}
    deadline = time.monotonic() + STALL_SECONDS
    while behind and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
        for name, now in (await ask_statuses(admin_of, sorted(behind)))[0].items():
            before = statuses[name]
            if now.applied > before.applied or _gained(before, now) or not _lacks_writes(cut, now, statuses):
                behind.remove(name)
    return behind


def _gained(before: ReplicaStatus, now: ReplicaStatus) -> bool:
    """Its own writes don't count: a stuck replica may go on accepting them."""
    return any(counter > before.progress.get(actor, 0) for actor, counter in now.progress.items() if actor != now.actor)


def _lacks_writes(cut: Collection[str], status: ReplicaStatus, statuses: Statuses) -> bool:
    """Only writes that it could have fetched: those of peers that it hears, on its side of any drill."""
    return any(
        counter > status.progress.get(actor, 0)
        for peer in status.members
        if peer.state == "alive" and peer.name in statuses and (peer.server in cut) == (status.server in cut)
        for actor, counter in statuses[peer.name].progress.items()
        if actor != status.actor
    )
