"""All the servers of one swarm: the `Site` of `hosts/site.py`."""

import asyncio
from collections.abc import Iterable, Mapping

from swarmctl.fleet.hosts.change import Progress
from swarmctl.fleet.hosts.code import release_id
from swarmctl.fleet.hosts.concurrency import attempt_each, on_each
from swarmctl.fleet.hosts.home import pinned_keys
from swarmctl.fleet.hosts.site import AbsentServers, Provisioning, Trust
from swarmctl.fleet.inventory.records import Inventory, Server, SshAddress
from swarmctl.fleet.machine.facts import Facts
from swarmctl.fleet.remote.connection.dialer import Dialer
from swarmctl.fleet.remote.connection.login import Login
from swarmctl.fleet.remote.helper import account, packages, services, wireguard
from swarmctl.fleet.remote.helper.layout import Layout
from swarmctl.fleet.remote.host import RemoteHost, SwarmLock
from swarmctl.fleet.remote.mesh.links import REPLICA_PORTS, link_fault, try_links
from swarmctl.fleet.remote.mesh.plan import MeshDesign, had_another_working_config
from swarmctl.fleet.remote.provisioning.plan import RemoteProvisioning, ServerTasks, plan_provisioning
from swarmctl.fleet.remote.release.bundle import Bundles
from swarmctl.fleet.remote.witnesses import is_called_dead
from swarmctl.model.errors import SwarmError, Unavailable

HANDSHAKE_SECONDS = 12.0
"""WireGuard repeats a lost handshake after five, and replaces a session that carries nothing after fifteen."""
PURE_PYTHON_NOTE = (
    "replicas use the much slower pure-Python msgpack: pip got no wheel for that Python and processor. "
    "Run `swarmctl up`, then `swarmctl restart`, from a machine on which pip reaches a package index."
)

_NO_QUERIES_NOTE = (
    "`query` and `find` won't work: pip could not get apsw and sqlite-vec for its Python. "
    "Run `swarmctl up` again where pip reaches a package index."
)


class RemoteSite:
    ports = REPLICA_PORTS

    def __init__(self, inventory: Inventory, trust: Trust | None = None) -> None:
        self.layout, self._mesh = Layout(inventory.name), inventory.mesh
        self._dialer = Dialer(inventory.name, pinned_keys(), trust)
        self._lock, self._bundles = SwarmLock(), Bundles()
        self._hosts: dict[tuple[str, SshAddress | None], RemoteHost] = {}

    async def __aenter__(self) -> "RemoteSite":
        return self

    async def __aexit__(self, *failure: object) -> None:
        await self.close()

    @property
    def release(self) -> str:
        return release_id()

    def host(self, server: Server) -> RemoteHost:
        if (key := (server.name, server.ssh)) not in self._hosts:
            login = Login(server, self._dialer, lambda: is_called_dead(server.name, self._connected()))
            self._hosts[key] = RemoteHost(server, login, self._lock, self._bundles)
        return self._hosts[key]

    def known_servers(self, roster: Mapping[str, Server]) -> Iterable[Server]:
        return roster.values()

    def plan_provisioning(
        self, facts: Mapping[Server, Facts], addresses: Mapping[str, str], absent: AbsentServers
    ) -> Provisioning:
        return plan_provisioning(self.layout, self._mesh, facts, addresses, absent)

    async def provision(self, provisioning: Provisioning, progress: Progress) -> None:
        assert isinstance(provisioning, RemoteProvisioning)
        tasks = provisioning.tasks
        hosts = {name: self.host(share.server) for name, share in tasks.items()}
        if blind := [name for name in tasks if tasks[name].system.platform is None]:
            # Nothing could be checked there, so the plan is made again once Python is in.
            for name in blind:
                progress(name, "installing Python")
            await on_each(blind, lambda name: hosts[name].install_python())
            facts = await on_each(hosts, lambda name: hosts[name].observe())
            again = self.plan_provisioning(
                {hosts[name].server: facts[name] for name in facts}, provisioning.addresses, provisioning.absent
            )
            return await self.provision(again, progress)
        keys = await on_each(tasks, lambda name: self._prepare(tasks[name], provisioning.design, progress))
        design = provisioning.design.with_keys(keys)
        # A session that was lost may come back once the peer's configured endpoint is set again.
        if joining := [name for name, share in tasks.items() if share.drift or share.silent_peers]:
            try:
                # All at once: a server that changed its port alone would be cut off until the others had.
                await on_each(joining, lambda name: self._join(tasks[name], design, progress))
                await self.verify_mesh(hosts, design, progress)
            except SwarmError as failure:
                working = [name for name in joining if had_another_working_config(design, name, tasks[name].system)]
                restored, _ = await attempt_each(working, lambda name: self._go_back(tasks[name], progress))
                if restored:
                    failure.args = (f"{failure}\nThe former WireGuard config is back on {', '.join(restored)}.",)
                raise

    async def verify_mesh(self, hosts: Mapping[str, RemoteHost], design: MeshDesign, progress: Progress) -> None:
        trials = await try_links(hosts, design, HANDSHAKE_SECONDS)
        if stalled := {trial.source for trial in trials if trial.has_session and not trial.carries_tcp}:
            for name in stalled:
                progress(name, "waiting for WireGuard to replace a dead session")
            trials = await try_links(hosts, design, HANDSHAKE_SECONDS)
        if faults := [fault for trial in trials if (fault := link_fault(trial, design, self.layout))]:
            raise Unavailable("\n".join(dict.fromkeys(f"{fault.cause} {fault.cure}" for fault in faults)))

    def remarks(self, servers: Iterable[Server]) -> list[str]:
        lacking = {server.name: set(self.host(server).lacks_extensions) for server in servers}
        notes = {
            PURE_PYTHON_NOTE: [name for name in lacking if "msgpack" in lacking[name]],
            _NO_QUERIES_NOTE: [name for name in lacking if lacking[name] - {"msgpack"}],
        }
        return [f"On {', '.join(names)}, {note}" for note, names in notes.items() if names]

    async def close(self) -> None:
        await asyncio.gather(*(host.close() for host in self._hosts.values()))
        await self._dialer.close()

    def _connected(self) -> dict[str, RemoteHost]:
        return {host.server.name: host for host in self._hosts.values() if host.is_connected}

    async def _prepare(self, tasks: ServerTasks, design: MeshDesign, progress: Progress) -> str:
        """All that a server can do without the others. Returns its public key."""
        host, name, system = self.host(tasks.server), tasks.server.name, tasks.system
        if system.missing_packages:
            progress(name, "installing packages")
            await host.call(packages.install, ())
        if system.account_faults:
            await host.call(account.establish)
        if tasks.units is not None:
            progress(name, "writing systemd units")
            await host.call(services.install, tasks.units)
        if system.gains_extensions:
            await host.install_release()
        config = design.config(name, with_peers=False)
        return system.wireguard.public_key or await host.call(wireguard.keep_key, config)

    async def _join(self, tasks: ServerTasks, design: MeshDesign, progress: Progress) -> None:
        progress(tasks.server.name, "configuring WireGuard")
        restart = bool(tasks.drift and tasks.drift.needs_restart)
        await self.host(tasks.server).call(wireguard.configure, design.config(tasks.server.name), restart)
        progress(tasks.server.name, "checking its links")

    async def _go_back(self, tasks: ServerTasks, progress: Progress) -> None:
        progress(tasks.server.name, "putting WireGuard back")
        await self.host(tasks.server).call(wireguard.configure, tasks.system.wireguard.config or "", restart=True)
