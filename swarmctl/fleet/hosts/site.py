"""All the servers of one swarm, and what they need before replicas can run. `local/` and `remote/` each provide it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from swarmctl.fleet.hosts.change import PlannedChange, Progress
from swarmctl.fleet.hosts.host import Host
from swarmctl.fleet.inventory.records import Server
from swarmctl.fleet.machine.facts import Facts
from swarmctl.model.encoding.frozen import frozen

Trust = Callable[[str], bool]
"""Shown a server's unknown host key, in words; says whether to pin it. It may block on the user."""


@frozen
class Provisioning:
    """What the servers need before a replica can run: packages, a user, folders, services, the mesh."""

    addresses: Mapping[str, str]
    """For each server, the address on which its replicas listen."""
    changes: tuple[PlannedChange, ...]


@frozen
class AbsentServers:
    """Servers that can't be reached, and stay in the mesh as the others have them."""

    skipped: frozenset[str] = frozenset()
    removed: frozenset[str] = frozenset()
    """Nothing dials these. They may call in, to be told that they were removed."""


class Site(Protocol):
    """All the servers of one swarm."""

    @property
    def release(self) -> str:
        """Names the code that this swarmctl would install."""

    @property
    def ports(self) -> Sequence[int]:
        """The ports that replicas may be given, best first."""

    def host(self, server: Server) -> Host:
        """The same object for the same name and SSH target. A server being removed is not in the inventory."""

    def known_servers(self, roster: Mapping[str, Server]) -> Iterable[Server]:
        """All that the swarm may be on, whatever the inventory says."""

    def plan_provisioning(
        self, facts: Mapping[Server, Facts], addresses: Mapping[str, str], absent: AbsentServers
    ) -> Provisioning:
        """Pure. Mesh these servers and the `absent`, and keep the addresses that the configuration already gives them.

        `addresses` also names dead servers that are about to be removed: give theirs to nobody else.
        Raises if a server is unfit.
        """

    async def provision(self, provisioning: Provisioning, progress: Progress) -> None:
        """Carry it out, and verify that the servers reach each other. Not called when there are no changes."""

    def remarks(self, servers: Iterable[Server]) -> list[str]:
        """What the user should know of these servers, from what has been seen and done on them so far."""

    async def close(self) -> None: ...
