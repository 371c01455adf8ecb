"""What a swarm needs of the machines that it runs on. `local/` and `remote/` each provide it.

Every method can be repeated, and interrupted, without harm. Failures are SwarmErrors that name the server:
`Unavailable` if it can't be reached, and `Locked` if another command is changing it.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Protocol

from swarmctl.client.transport.endpoint import Connect
from swarmctl.fleet.hosts.change import PlannedChange, Progress
from swarmctl.fleet.inventory.records import Server
from swarmctl.fleet.machine.facts import Facts
from swarmctl.fleet.supervisor.launch import Launch
from swarmctl.model.config import Member
from swarmctl.model.errors import SwarmError
from swarmctl.model.frozen import frozen
from swarmctl.replica.server_files import SupervisorReport

if TYPE_CHECKING:  # every command loads this module, and few build anything
    from swarmctl.fleet.supervisor.build import BuildRequest

Trust = Callable[[str], bool]
"""Shown a server's unknown host key, in words; says whether to pin it. It may block on the user."""


class Locked(SwarmError):
    """Another command is changing this swarm."""


@frozen
class AgentFaults:
    """Where a server differs from its launch file, and the inventory's packages that it lacks."""

    builds: frozenset[str] = frozenset()
    agents: frozenset[str] = frozenset()
    packages: frozenset[str] = frozenset()


class AgentHost(Protocol):
    """What runs one server's agents."""

    async def start(self) -> None:
        """Have just the agents of the launch file run, from the active release. Call it after each change to that."""

    async def stop(self, grace: float) -> None:
        """Stop every agent, which takes up to `grace` seconds. They stay stopped, also after a reboot."""

    async def report(self) -> SupervisorReport | None:
        """Cheap enough to poll. None unless its writer still runs."""

    async def amiss(self, launch: Launch) -> Sequence[str]:
        """The agents whose unit, user or folder is not as `start` would leave it."""

    async def missing_packages(self, names: Sequence[str]) -> Sequence[str]: ...

    async def install_packages(self, names: Sequence[str]) -> None: ...

    async def whole_builds(self, names: Sequence[str]) -> Sequence[str]:
        """Those that are here, and as they were built."""

    def build(self, request: BuildRequest, archive: bytes) -> AsyncGenerator[str, None]:
        """Yields what `setup` prints."""

    async def prune(self, builds: Collection[str]) -> None:
        """Delete every other build, and the folders and users of agents that the launch file no longer has."""

    def logs(self, agents: Sequence[str], lines: int, follow: bool) -> AsyncGenerator[tuple[str, str], None]:
        """As `Host.replica_logs`."""


class Host(Protocol):
    """One server. It connects when first used, and keeps that one connection."""

    @property
    def server(self) -> Server: ...

    @property
    def agents(self) -> AgentHost: ...

    async def observe(self, *, lock: bool = False) -> Facts:
        """One round trip that changes nothing. `lock` first takes the swarm's lock here, until the site closes."""

    async def read_files(self) -> Mapping[str, str]:
        """`Facts.files` alone, for the commands that only talk to replicas."""

    async def write_files(self, files: Mapping[str, str | None]) -> None:
        """Replace files in the configuration folder, each atomically, in order; None deletes one.

        The swarm's own user can read them, and nobody else.
        """

    async def install_release(self) -> None:
        """Put the site's release beside the others, without activating it."""

    async def activate_release(self, release: str) -> None:
        """Make an installed release the one that later starts use. Running processes keep their own."""

    async def prune_releases(self, keep: frozenset[str]) -> None: ...

    async def start_replicas(self, names: Sequence[str]) -> None:
        """Start them from the active release. They need not be listening yet, but a known failure raises."""

    async def stop_replicas(self, names: Sequence[str]) -> None:
        """SIGTERM, then wait until they are gone. They stay stopped, also after a reboot."""

    async def erase_replicas(self, names: Sequence[str]) -> None:
        """Delete the data, witness and service of stopped replicas."""

    def run_command(self, *arguments: str, stdin: bytes = b"") -> AsyncGenerator[str, None]:
        """Run `python -m swarmctl.fleet.supervisor --config C --data D --runtime R ARGUMENTS` and yield its lines.

        It runs from the active release, as the swarm's user. A failure raises with its stderr; closing the
        generator ends the process.
        """

    async def run_module(self, module: str, *arguments: str) -> list[str]:
        """As `run_command`, but any module of the site's own release, which is installed and need not be active."""

    def replica_logs(self, names: Sequence[str], lines: int, follow: bool) -> AsyncGenerator[tuple[str, str], None]:
        """Yield (replica, line as it wrote it): the last `lines` of each, then, if following, those to come."""

    async def reach(self, member: Member) -> tuple[str, int]:
        """An address on this machine that leads to a replica of that server. Asked again at each reconnection."""

    def socket_of(self, member: Member) -> str | None:
        """The replica's Unix socket, if that server is this machine."""

    async def route_to(self, member: Member) -> Connect | None:
        """For the operator's own connections, which need no address here. None if the member's own will do."""

    async def purge(self) -> None:
        """Remove all that the swarm put here. Its processes have been stopped."""


async def command_lines(host: Host, *arguments: str, stdin: bytes = b"") -> list[str]:
    async with aclosing(host.run_command(*arguments, stdin=stdin)) as lines:
        return [line async for line in lines]


@frozen
class Provisioning:
    """What the servers need before a replica can run: packages, a user, folders, services, the mesh."""

    addresses: Mapping[str, str]
    """For each server, the address on which its replicas listen."""
    changes: tuple[PlannedChange, ...]

    def sparing(self, servers: Collection[str]) -> Provisioning:
        """Without what could keep the release that these servers have now from running there again."""
        return self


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
