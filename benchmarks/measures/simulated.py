"""Fifty replicas and five hundred, in the simulator. It counts messages, so the machine's speed plays no part."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack

from benchmarks.failures import Failed, check_totals
from benchmarks.results import Row
from benchmarks.session import Sample, Session
from benchmarks.usage import QUIET_BEFORE_IDLE
from swarmctl.protocol.replication.gossip import GOSSIP_EVERY
from tests.sim.cluster import Cluster, swarm_config

_USUAL = 50
_WRITES = 20
"""In one simulated second, each from a random replica."""
_STEP = 0.001
_PATIENCE = 120

_FIGURES = {
    "idle_messages": ("idle, each sends", "messages/s"),
    "idle_bytes": ("idle, each sends", "bytes/s"),
    "busy_messages": (f"at {_WRITES} writes/s, each sends", "messages/s"),
    "busy_bytes": (f"at {_WRITES} writes/s, each sends", "bytes/s"),
    "pushed_rounds": ("a write reaches all", "rounds"),
    "gossiped_rounds": ("a write reaches all by gossip alone", "rounds"),
}


async def replicas(session: Session) -> list[Row]:
    usual = max(5, session.scaled(_USUAL))
    with ExitStack() as exits:
        contenders = {}
        for size in (usual, 10 * usual):
            cluster = Cluster(swarm_config(size), seed=1)
            exits.callback(cluster.close)
            simulation = Simulation(cluster)
            await simulation.start()
            contenders[f"{size} replicas"] = simulation.sample
        series = await session.interleave(contenders)
    fewer, more = series
    return [
        Row(f"{more}: {label}", unit, series[more][figure], fewer, series[fewer][figure])
        for figure, (label, unit) in _FIGURES.items()
    ]


class Simulation:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._written = 0

    async def start(self) -> None:
        for replica in self._cluster:
            replica.start()
        await self._until(lambda: all(replica.store.state.synced for replica in self._cluster), "all to sync")

    async def sample(self) -> Sample:
        await self._run_to(self._cluster.now + QUIET_BEFORE_IDLE)
        figures = await self._traffic("idle", 0)
        figures["pushed_rounds"] = await self._spread()
        await self._run_to(self._cluster.now + 0.5)
        # With one copy asked for and every push lost, only gossip can carry the write.
        self._cluster.intercept = lambda sender, receiver, message: message.tag == "span"
        figures["gossiped_rounds"] = await self._spread(w=1)
        self._cluster.intercept = None
        figures |= await self._traffic("busy", _WRITES)
        await self._until(self._has_reached_all, "the last write to spread")
        totals = {name: self._cluster.client(name).get("counter", r=1).value for name in self._cluster.replicas}
        check_totals("the counter", self._written, totals)
        return figures

    async def _traffic(self, name: str, writes: int) -> Sample:
        cluster, began = self._cluster, self._cluster.now
        cluster.messages.clear()
        cluster.bytes.clear()
        for number in range(writes):
            await self._run_to(began + number / writes)
            self._write()
        await self._run_to(began + 1)
        share = len(cluster.replicas) * (cluster.now - began)
        return {f"{name}_messages": cluster.messages.total() / share, f"{name}_bytes": cluster.bytes.total() / share}

    async def _spread(self, w: int | None = None) -> float:
        began = self._cluster.now
        self._write(w)
        await self._until(self._has_reached_all, "a write to spread")
        return (self._cluster.now - began) / GOSSIP_EVERY

    def _write(self, w: int | None = None) -> None:
        self._cluster.client(self._cluster.random.choice(list(self._cluster.replicas))).incr("counter", w=w)
        self._written += 1

    def _has_reached_all(self) -> bool:
        return all(sum(replica.store.progress.values()) >= self._written for replica in self._cluster)

    async def _run_to(self, moment: float) -> None:
        await self._until(lambda: self._cluster.now >= moment, "time to pass")

    async def _until(self, condition: Callable[[], bool], what: str) -> None:
        """In steps, between which Ctrl-C is heard."""
        deadline = self._cluster.now + _PATIENCE
        while not condition():
            if self._cluster.now > deadline:
                raise Failed(f"Waited {_PATIENCE} simulated seconds for {what}.")
            self._cluster.run(_STEP)
            await asyncio.sleep(0)
