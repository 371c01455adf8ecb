"""The plan of `swarmctl up`, phase by phase.

The order of the phases is what makes it safe to stop after any step:

1. All that can fail and harm nothing: install the release, run each `setup`, and provision.
2. Switch formats. Every later step talks to replicas, which must understand it.
3. Get the present members running, and salvage servers that have come back. Handovers need every store.
4. Add members, then change settings, then remove members. A larger quorum so finds its replicas there already, and a
   smaller one is in force before they go.
5. Erase the stores of those that left, after one more handover.
6. Change the agents, whose replicas are now where they will stay.
7. Purge servers that left, and prune old code.

A swarm that matches its inventory gets a plan with no changes, and `up` then applies nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import field, replace

from swarmctl.fleet import migrations
from swarmctl.fleet.alerts.settings import AlertSettings
from swarmctl.fleet.hosts.site import AbsentServers, Provisioning
from swarmctl.fleet.inventory.records import Inventory
from swarmctl.fleet.observe.agent_faults import AgentFaults
from swarmctl.fleet.observe.deployment import roster_text
from swarmctl.fleet.observe.releases import Histories
from swarmctl.fleet.observe.survey import FleetSurvey
from swarmctl.fleet.plan.agents import AgentPlanner
from swarmctl.fleet.plan.alerts import plan_alerts
from swarmctl.fleet.plan.builder import PlanBuilder
from swarmctl.fleet.plan.builds import plan_build_pruning, plan_builds
from swarmctl.fleet.plan.deciders import force_if_no_majority, note_lost_stores, note_weakening
from swarmctl.fleet.plan.launches import Launches
from swarmctl.fleet.plan.membership import plan_arrivals, plan_departures
from swarmctl.fleet.plan.moved_agents import note_moves, plan_setting_aside
from swarmctl.fleet.plan.placement import Ports, config_for, place_agents, place_replicas
from swarmctl.fleet.plan.processes import plan_processes, strays_on
from swarmctl.fleet.plan.releases import note_steps_back
from swarmctl.fleet.plan.returns import plan_salvage, returning
from swarmctl.fleet.plan.rotation import replace_exposed_secret
from swarmctl.fleet.plan.settings import plan_settings
from swarmctl.fleet.plan.skipping import check_can_skip, plan_marks
from swarmctl.fleet.plan.steps import (
    Erase,
    Halt,
    Handover,
    Install,
    Plan,
    Provision,
    Prune,
    PurgeServers,
    Reprovision,
    SendSource,
    Step,
)
from swarmctl.fleet.plan.switch import plan_switch
from swarmctl.fleet.programs.source import Program
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import SwarmError
from swarmctl.model.swarm.config import Member, SwarmConfig
from swarmctl.model.swarm.removal import Removal
from swarmctl.replica.server_files import LAUNCH_FILE


@frozen
class PlanInputs:
    """What the plan draws on, besides the inventory and the facts."""

    release: str
    ports: Sequence[int]
    provisioning: Provisioning
    programs: Mapping[str, Program]
    """By group: those that are at hand."""
    histories: Histories
    """With what each group is to run."""
    swarm_id: str
    secret: str = field(repr=False)
    """These two are used only if the swarm needs new ones."""
    removed: Mapping[str, Removal] = field(default_factory=dict)
    rebalance: bool = False
    faults: Mapping[str, AgentFaults] = field(default_factory=dict)
    alerts: AlertSettings | None = None


def plan_up(inventory: Inventory, survey: FleetSurvey, inputs: PlanInputs) -> Plan:
    current, addresses = survey.deployment.config, inputs.provisioning.addresses
    _check_not_orphaned(survey)
    taken = [(addresses[server], port) for server, found in survey.facts.items() for port in found.busy_ports]
    taken += [(addresses.get(m.server, m.host), m.port) for m in (current.members if current else ())]
    ports = Ports(inputs.ports, taken)
    builder = PlanBuilder(
        survey,
        current or _target(inventory, None, (), inputs, ports),
        survey.deployment.secrets or (inputs.secret,),
    )
    builder.removed = inputs.removed
    builder.changes += inputs.provisioning.changes
    returned = returning(builder)
    halting = builder.halt(returned)
    plan_switch(builder, inputs.release)
    usable = tuple(_with_usable_address(builder, member, addresses, ports) for member in builder.config.members)
    builder.revise(replace(builder.config, members=usable))
    target = _target(inventory, builder.config, survey.skipped, inputs, ports)
    check_can_skip(builder, inventory, target)
    strays = _note_strays(builder, target, returned)
    leaving = _note_servers(builder, inventory)
    note_weakening(builder, target)
    note_lost_stores(builder)
    force_if_no_majority(builder)

    reached = [server.name for server in inventory.servers if server.name not in survey.skipped]
    launches = Launches(builder, reached, inputs.histories, inputs.faults, target)
    note_steps_back(builder, inputs.histories, inputs.programs)
    builder.steps[:0] = _preparation(builder, survey, launches, inputs, halting)
    plan_processes(builder, inputs.release, [server for server in survey.servers if server not in returned])
    for server in returned:
        plan_salvage(builder, server, addresses[server], ports, inputs.release)
    plan_alerts(builder, reached, inputs.alerts, inputs.release)
    former_launches = dict(builder.launches)
    plan_arrivals(builder, target)
    plan_settings(builder, target)
    left = plan_departures(builder, target)
    if stores := {s: names for s in survey.servers if (names := (*strays.get(s, ()), *left.get(s, ())))}:
        # Until it stopped, a leaver still took copies of the others' writes, and counted towards their quorum.
        # So those that stay are brought level once more before its copies go.
        undrained = frozenset((server, name) for server, names in strays.items() for name in names)
        builder.steps += [Handover(builder.expected), Erase(stores, undrained)]
    # Once any server has a launch file of today's, the secret has been replaced, and agents may be using the new one.
    launch_files = (found.files.get(LAUNCH_FILE) for found in survey.facts.values())
    if not any(builder.launches.values()) and any(map(migrations.agents_could_read_the_secret, launch_files)):
        replace_exposed_secret(builder, inputs.secret)
    AgentPlanner(builder, launches).plan_agents(inputs.release)
    note_moves(builder)
    if leaving:
        plan_setting_aside(builder, [server for server in leaving if survey.facts[server].release])
        builder.steps += [PurgeServers(leaving, roster_text(inventory.servers)), Reprovision()]
    _plan_pruning(builder, survey, reached, inputs.release)
    plan_build_pruning(builder, launches, former_launches)
    if not builder.changes and any(isinstance(step, SendSource) for step in builder.steps):
        builder.note(None, "copy", "the agents' sources", "a server lacks one")
    plan_marks(builder)
    taken_addresses = {**{name: gone.host for name, gone in inputs.removed.items()}, **addresses}
    return replace(
        builder.finish(),
        addresses=taken_addresses,
        absent=AbsentServers(frozenset(survey.skipped), frozenset(inputs.removed)),
    )


def _preparation(
    builder: PlanBuilder, survey: FleetSurvey, launches: Launches, inputs: PlanInputs, halting: Halt
) -> list[Step]:
    """A server that can build does so before it is provisioned, since an older version may not run from new units."""

    def build_on(servers: Collection[str]) -> list[Step]:
        lacking = tuple(server for server in servers if inputs.release not in survey.facts[server].releases)
        return [
            *[Install(lacking)] * bool(lacking),
            *plan_builds(builder, launches, inputs.programs, servers, inputs.release),
        ]

    provisioning = [Provision(inputs.provisioning)] * bool(inputs.provisioning.changes)
    unready = [
        server
        for server, found in survey.facts.items()
        if provisioning and (not found.release or found.system.account_faults)
    ]
    ready = [server for server in survey.facts if server not in unready]
    # Stop them before they are in the mesh again, where they could pass for the replicas that now have their names.
    return [*build_on(ready), *[halting] * bool(halting.replicas), *provisioning, *build_on(unready)]


def _target(
    inventory: Inventory, current: SwarmConfig | None, skipped: Collection[str], inputs: PlanInputs, ports: Ports
) -> SwarmConfig:
    homes = place_agents(inventory, current, skipped, inputs.rebalance)
    members = place_replicas(inventory, current, homes, inputs.provisioning.addresses, ports)
    swarm_id = current.swarm_id if current else inputs.swarm_id
    return config_for(inventory, swarm_id, members)


def _check_not_orphaned(survey: FleetSurvey) -> None:
    holders = [server for server, found in survey.facts.items() if found.replicas]
    if holders and survey.deployment.config is None:
        raise SwarmError(
            f"{holders[0]} holds stores, but no server has a readable config.json, and a new one would not match them. "
            "Put a copy of it back, or delete the swarm with `swarmctl down --purge`."
        )


def _with_usable_address(builder: PlanBuilder, member: Member, addresses: Mapping[str, str], ports: Ports) -> Member:
    if (found := builder.survey.facts.get(member.server)) is None:
        return member
    host = addresses[member.server]
    lost_port = member.name not in builder.running and member.port in found.busy_ports
    return replace(member, host=host, port=ports.take(host) if lost_port else member.port)


def _note_strays(builder: PlanBuilder, target: SwarmConfig, returned: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Stores that belong to no member, on servers that have members. A removal that was cut short leaves them."""
    strays = {}
    for server in (server for server in builder.survey.servers if server not in returned):
        wanted = {member.name for member in target.by_server.get(server, ())}
        strays[server] = tuple(name for name in strays_on(builder, server) if name not in wanted)
        for name in strays[server]:
            reason = "it is no member here, so it can't be drained: writes that only it holds leave the swarm"
            builder.note(server, "delete", name, reason, destructive=True, kind="replica")
    return strays


def _note_servers(builder: PlanBuilder, inventory: Inventory) -> tuple[str, ...]:
    """Returns those to purge."""
    survey, listed = builder.survey, {server.name for server in inventory.servers}
    leaving = tuple(name for name in survey.servers if name not in listed)
    for name in leaving:
        reason = "not in the inventory; it is drained, then cleaned"
        builder.note(name, "remove", name, reason, destructive=True, kind="server")
    dead = sorted(survey.gone)
    replaced = survey.replaced
    loss = f"it can't be drained: {_loss(builder.config, {*dead, *replaced})}"
    for name in dead:
        cause = f" ({survey.failures[name]})" if name in survey.failures else ""
        builder.note(name, "remove", name, f"not in the inventory, and {loss}{cause}", destructive=True, kind="server")
    for name in replaced:
        reason = f"it was at {survey.deployment.roster[name].ssh}, where {loss}"
        builder.note(name, "replace", name, reason, destructive=True, kind="server")
    for name in sorted(survey.deployment.removed.keys() - builder.removed.keys() - listed):
        builder.note(
            name, "abandon", name, "it is cut out of the mesh, and so is not told of its removal", kind="server"
        )
    if replaced:
        builder.config = replace(builder.config, number=builder.config.number + 1, epoch=builder.config.epoch + 1)
    if survey.deployment.config:
        for name in sorted(listed - survey.deployment.roster.keys() - builder.config.by_server.keys()):
            builder.note(name, "add", name, kind="server")
    return leaving


def _loss(config: SwarmConfig, gone: set[str]) -> str:
    if config.by_server.keys() <= gone:
        return "no other server has a replica, so ALL DATA is lost"
    if config.replicas_for(config.quorum.write) < 2 or len(gone & config.by_server.keys()) > 1:
        return "writes, even committed ones, that no other server holds are lost"
    return "pending writes that no other server holds are lost"


def _plan_pruning(builder: PlanBuilder, survey: FleetSurvey, servers: Sequence[str], release: str) -> None:
    """One older release stays, so that going back to it is quick."""
    active = {server: survey.facts[server].release for server in servers}
    if kept := {server: frozenset({old, release}) for server, old in active.items() if old and old != release}:
        builder.steps.append(Prune(kept))
