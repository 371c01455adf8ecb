"""Those who wait for a lease, at the proposer, in the order that their first tries were run.

An agent joins its line in the very job that finds nothing free, and leaves it in the job that grants its lease. So no
release can fall between a try and the joining, for a newcomer to pass the line. The next term forms the lines anew.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from swarmctl.model.slots.leases import Resource
from swarmctl.model.swarm.status import Waiting
from swarmctl.protocol.runtime.scheduler import Promise, Scheduler
from swarmctl.protocol.wire.lease_commands import AcquireLease


@dataclass
class LeaseWaiter:
    asked: AcquireLease
    since: float
    called: Promise[None]
    """To try again."""


class Lines:
    def __init__(self, scheduler: Scheduler, ended: Promise[None]) -> None:
        self._scheduler = scheduler
        self._lines: dict[tuple[str, str], dict[tuple[str, bytes], LeaseWaiter]] = {}
        """By kind and name, and then by agent and lease id. None is empty."""
        ended.then(lambda _: self._call_all())

    def is_next(self, asked: AcquireLease) -> bool:
        line = self._lines.get(asked.resource[:2])
        return not line or next(iter(line)) == (asked.agent, asked.id)

    def join(self, waiter: LeaseWaiter) -> None:
        """One that is in line keeps its place."""
        asked = waiter.asked
        self._lines.setdefault(asked.resource[:2], {})[asked.agent, asked.id] = waiter

    def leave(self, resource: Resource, agent: str, lease_id: bytes) -> None:
        if not (line := self._lines.get(resource[:2])):
            return
        was_first = next(iter(line)) == (agent, lease_id)
        if waiter := line.pop((agent, lease_id), None):
            waiter.called.resolve(None)
            if not line:
                del self._lines[resource[:2]]
            elif was_first:
                self.call_first(resource)

    def call_first(self, resource: Resource) -> None:
        if line := self._lines.get(resource[:2]):
            next(iter(line.values())).called.resolve(None)

    def listed(self, prefix: str) -> Iterator[Waiting]:
        for (_, name), line in sorted(self._lines.items()):
            for each in line.values() if name.startswith(prefix) else ():
                yield Waiting(name, each.asked.agent, self._scheduler.now - each.since, each.asked.size)

    def _call_all(self) -> None:
        for line in self._lines.values():
            for waiter in list(line.values()):
                waiter.called.resolve(None)
