"""The plan of what servers need before replicas can run on them. Pure."""

import difflib
from collections.abc import Iterator, Mapping

from swarmctl.fleet.hosts.change import PlannedChange
from swarmctl.fleet.hosts.site import AbsentServers, Provisioning
from swarmctl.fleet.inventory.records import Mesh, Server
from swarmctl.fleet.machine.facts import Facts, SystemFacts
from swarmctl.fleet.remote.helper.layout import UNITS, Layout
from swarmctl.fleet.remote.mesh.plan import Drift, MeshDesign, design_mesh, find_drift, has_session
from swarmctl.fleet.remote.provisioning.drop_ins import render_drop_ins
from swarmctl.fleet.remote.provisioning.preflight import find_obstacles
from swarmctl.fleet.remote.provisioning.units import render_units
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import SwarmError


@frozen
class ServerTasks:
    """One server's share."""

    server: Server
    system: SystemFacts
    units: Mapping[str, str] | None
    """The files to write. If there are none, systemd still has to reread them."""
    drift: Drift | None
    silent_peers: tuple[str, ...]
    """Those with which it has no session, or has never been seen to work."""


@frozen
class RemoteProvisioning(Provisioning):
    absent: AbsentServers
    design: MeshDesign
    tasks: Mapping[str, ServerTasks]


def plan_provisioning(
    layout: Layout, mesh: Mesh, facts: Mapping[Server, Facts], addresses: Mapping[str, str], absent: AbsentServers
) -> Provisioning:
    systems = {server.name: found.system for server, found in facts.items()}
    if obstacles := find_obstacles(systems, mesh, layout):
        raise SwarmError("\n".join(f"{found.server}: {found.cause} {found.cure}" for found in obstacles))
    design = design_mesh(mesh, systems, addresses, absent)
    tasks = {}
    for server in sorted(facts, key=lambda server: server.name):
        system = systems[server.name]
        units = render_units(layout, mesh.network, system.data_path) | render_drop_ins(layout)
        stale = {name: text for name, text in units.items() if system.units.get(name) != text}
        # Until a server holds the configuration, an earlier `up` may have stopped at this very check.
        proven = bool(facts[server].files)
        silent = (p.server for p in design.peers_of(server.name) if not (proven and has_session(system, p.address)))
        drift = find_drift(design, server.name, system, layout)
        to_write = stale if stale or system.needs_reload else None
        tasks[server.name] = ServerTasks(server, system, to_write, drift, tuple(silent))
    return RemoteProvisioning(
        addresses={name: node.address for name, node in design.nodes.items()},
        changes=tuple(change for share in tasks.values() for change in _changes(share, design, layout)),
        absent=absent,
        design=design,
        tasks=tasks,
    )


def _changes(tasks: ServerTasks, design: MeshDesign, layout: Layout) -> Iterator[PlannedChange]:
    server, system = tasks.server.name, tasks.system
    if system.platform is None:
        yield PlannedChange(server, "install", "packages", "python3, and WireGuard if it is missing")
    elif system.missing_packages:
        yield PlannedChange(server, "install", "packages", ", ".join(system.missing_packages))
    if system.platform is None or list(system.account_faults) == [layout.user]:
        yield PlannedChange(server, "create", f"user {layout.user}", "with its folders")
    elif system.account_faults:
        yield PlannedChange(server, "repair", "folders and permissions", ", ".join(system.account_faults))
    if tasks.units is not None:
        diff = "".join(_diff(str(UNITS / name), system.units.get(name), text) for name, text in tasks.units.items())
        reason = "" if not any(system.units.values()) else "they apply from the next restart"
        yield PlannedChange(server, "configure", "systemd units", reason, diff)
    if gained := [name for name in system.gains_extensions if name != "msgpack"]:
        yield PlannedChange(server, "install", " and ".join(gained), "for `query` and `find`")
    if "msgpack" in system.gains_extensions:
        yield PlannedChange(server, "install", "msgpack's C extension", "replicas use it from their next restart")
    if tasks.drift:
        diff = _diff(str(layout.mesh_config), system.wireguard.config, design.config(server))
        reason = tasks.drift.reason or f"as {design.nodes[server].address}"
        yield PlannedChange(server, "configure", "WireGuard", reason, diff)
    elif tasks.silent_peers and not any(peer.public_key is None for peer in design.peers_of(server)):
        yield PlannedChange(server, "check", "WireGuard", f"the link to {', '.join(tasks.silent_peers)} is unproven")


def _diff(path: str, old: str | None, new: str) -> str:
    before = [line + "\n" for line in (old or "").splitlines()]
    return "".join(difflib.unified_diff(before, new.splitlines(keepends=True), path if old else "/dev/null", path))
