"""All the servers of a local swarm."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property

from swarmctl.fleet.hosts.change import Progress
from swarmctl.fleet.hosts.code import release_id
from swarmctl.fleet.hosts.home import state_home
from swarmctl.fleet.hosts.host import Locked
from swarmctl.fleet.hosts.site import AbsentServers, Provisioning
from swarmctl.fleet.inventory.records import MAX_AGENTS, Inventory, Server
from swarmctl.fleet.local.host import LocalHost
from swarmctl.fleet.local.machine import LocalMachine
from swarmctl.fleet.local.ports import LOOPBACK, candidate_ports, reserve_ports
from swarmctl.fleet.machine.facts import Facts


class LocalSite:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.folder = state_home() / "swarms" / inventory.name
        # Apart from the data, so that putting back a copy of the swarm's folder leaves the witnesses as they are.
        self._runtime = state_home() / "run" / inventory.name
        self._hosts: dict[str, LocalHost] = {}
        self._lock: int | None = None
        self._reservations = ExitStack()

    @property
    def release(self) -> str:
        return release_id()

    @cached_property
    def ports(self) -> Sequence[int]:
        wanted = 2 * (self._inventory.agents.count or MAX_AGENTS) + 2 * len(self._inventory.servers)
        return reserve_ports(candidate_ports(self.folder), wanted, self._reservations)

    def known_servers(self, roster: Mapping[str, Server]) -> list[Server]:
        """Even if every server has been renamed, the old ones are there to be found."""
        return [Server(path.name) for path in sorted(self.folder.glob("servers/[!.]*")) if path.is_dir()]

    def host(self, server: Server) -> LocalHost:
        if server.name not in self._hosts:
            self._hosts[server.name] = LocalHost(
                server, LocalMachine(server.name, self.folder, self._runtime), self._take_lock
            )
        return self._hosts[server.name]

    def plan_provisioning(
        self, facts: Mapping[Server, Facts], addresses: Mapping[str, str], absent: AbsentServers
    ) -> Provisioning:
        return Provisioning({server.name: LOOPBACK for server in facts}, ())

    async def provision(self, provisioning: Provisioning, progress: Progress) -> None:
        """This machine needs none."""

    def remarks(self, servers: Iterable[Server]) -> list[str]:
        return []

    async def close(self) -> None:
        for host in self._hosts.values():
            host.close()
        self._reservations.close()
        if self._lock is None:
            return
        if not self.known_servers({}):
            shutil.rmtree(self._runtime, ignore_errors=True)
            shutil.rmtree(self.folder, ignore_errors=True)
        os.close(self._lock)
        self._lock = None

    def _take_lock(self) -> None:
        """The kernel lets go of it when we die, so it is never stale."""
        path = self.folder / "lock"
        while self._lock is None:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                holder = os.read(lock, 20).decode(errors="replace") or "unknown"
                os.close(lock)
                raise Locked(
                    f"Another swarmctl (pid {holder}) is changing the swarm {self._inventory.name!r}. "
                    "Run this again when it has finished."
                ) from None
            # A purge may have deleted the file between our opening it and locking it.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(lock), path.stat()):
                    os.ftruncate(lock, 0)
                    os.write(lock, str(os.getpid()).encode())
                    self._lock = lock
                    return
            os.close(lock)
