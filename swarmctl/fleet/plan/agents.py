"""The agents' programs: what each server must build, and in what order its agents restart.

An agent is restarted when its fingerprint changes, or the release that gives it its client library. Where that would
restart healthy agents, the change goes a group and a server at a time, each wave with a way back, so that a bad program
stops at the first server. Where no healthy agent is at stake, there is nothing to protect, and all go at once.

A build is never changed in place: the agents that run from it must be able to go on, and to be rolled back to.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from swarmctl.fleet.inventory.records import Group, Inventory, Server
from swarmctl.fleet.observe.agent_faults import AgentFaults
from swarmctl.fleet.observe.agent_states import reports_in
from swarmctl.fleet.plan.builder import PlanBuilder
from swarmctl.fleet.plan.steps import AgentActions, AgentRollout, Build
from swarmctl.fleet.programs.source import Program
from swarmctl.fleet.supervisor.launch import AgentLaunch, BuildRequest, GroupLaunch, Launch, ReplicaBinding
from swarmctl.model.swarm.config import SwarmConfig
from swarmctl.model.swarm.groups import DEFAULT_GROUP, agent_order, group_of
from swarmctl.protocol.wire.handshake import http_token
from swarmctl.replica.server_files import LAUNCH_FILE

_SECOND_COPY = ".2"
"""A build that was changed is made again under its other name, so that agents run on until that is ready."""


class AgentPlanner:
    def __init__(
        self,
        builder: PlanBuilder,
        inventory: Inventory,
        programs: Mapping[str, Program],
        faults: Mapping[str, AgentFaults],
        target: SwarmConfig,
    ) -> None:
        self._builder, self._programs, self._target = builder, programs, target
        self._servers = inventory.servers
        self._groups = {group.name: group for group in inventory.agents.groups}
        self._faults = {server: faults.get(server, AgentFaults()) for server in builder.survey.facts}

    def plan_builds(self) -> None:
        """Before members change, so that a `setup` that fails leaves the swarm as it was."""
        launches = self._launches()
        for name, program in self._programs.items():
            group, requests = self._groups[name], {}
            for server, launch in launches.items():
                if name in launch.groups and self._note_build(server, group, launch.groups[name]):
                    setup = AgentLaunch(f"{name}-0", server, replace(launch.groups[name], command=group.setup), None)
                    requests[server] = BuildRequest(setup, group.field_name("setup"))
            if requests:
                self._builder.steps.append(Build(program, requests))

    def plan_agents(self, release: str) -> None:
        builder, launches = self._builder, self._launches()
        whole: dict[str, AgentActions] = {}
        apart: dict[str, dict[str, AgentActions]] = {}
        together: dict[str, AgentActions] = {}
        for server, found in builder.survey.facts.items():
            former, launch = builder.launches[server], launches.get(server)
            for agent in former.bindings if former else ():
                if group_of(agent) not in self._programs:
                    reason = f"there is no {self._groups[group_of(agent)].field_name('command')}"
                    builder.note(server, "stop", agent, reason, destructive=True, kind="agent")
            if launch is None:
                if LAUNCH_FILE in found.files or found.supervisor:
                    whole[server] = AgentActions(None, former)
                continue
            old_code = found.supervisor is not None and found.supervisor.release != release
            watched = tuple(agent for agent in launch.bindings if self._note_start(server, launch, agent, old_code))
            if not watched and launch == former:
                continue
            if not watched and former and former.bindings == launch.bindings:
                builder.note(server, "write", LAUNCH_FILE, "no agent restarts for it")
            healthy = {
                group_of(agent)
                for agent, report in reports_in(found).items()
                if agent in watched and former and agent in former.bindings
                if report.proven and report.state not in ("crash-loop", "stopped")
            }
            if old_code or not former:
                former_release = (found.supervisor.release or release) if old_code and found.supervisor else None
                whole[server] = AgentActions(launch, former, watched, True, former_release, bool(healthy))
                continue
            actions = AgentActions(launch, former, watched)
            for name in healthy:
                apart.setdefault(name, {})[server] = replace(actions.only({name}), reversible=True)
            rest = {*former.groups, *launch.groups} - healthy
            if not healthy or former.taking(healthy, launch) != launch or actions.only(rest).watched:
                together[server] = actions.only(rest)
        waves = [{server: whole[server]} for server in sorted(whole) if whole[server].reversible]
        waves += [{server: apart[name][server]} for name in sorted(apart) for server in sorted(apart[name])]
        if rest_wave := together | {server: actions for server, actions in whole.items() if not actions.reversible}:
            waves.append(rest_wave)
        if waves:
            builder.steps.append(AgentRollout(tuple(waves)))
        builder.launches |= {server: actions.launch for wave in waves for server, actions in wave.items()}

    def _launches(self) -> dict[str, Launch]:
        return {server.name: launch for server in self._servers if (launch := self._launch(server)).bindings}

    def _launch(self, server: Server) -> Launch:
        former, bindings = self._builder.launches[server.name], {}
        for member in self._target.by_server.get(server.name, ()):
            for agent in (agent for agent in member.agents if group_of(agent) in self._programs):
                restarted = former.bindings[agent].restarted if former and agent in former.bindings else ""
                if former and agent in former.bindings and self._is_amiss(server.name, agent):
                    restarted = former.fingerprint(agent)
                token = http_token(self._builder.secrets[0], agent)
                bindings[agent] = ReplicaBinding(member.name, member.host, member.port, token, restarted)
        groups = {name: self._group_launch(server, self._groups[name]) for name in sorted(set(map(group_of, bindings)))}
        return Launch(server.name, groups, {agent: bindings[agent] for agent in sorted(bindings, key=agent_order)})

    def _group_launch(self, server: Server, group: Group) -> GroupLaunch:
        program, overrides = self._programs[group.name], {**group.env, **server.env}
        build, former = program.build, self._former(server.name, group.name)
        if former and former.build.removesuffix(_SECOND_COPY) == build:
            changed = former.build in self._faults[server.name].builds
            build += _SECOND_COPY if (former.build == build) == changed else ""
        return GroupLaunch(
            build,
            group.command,
            {**program.secrets, **overrides},
            tuple(sorted(program.secrets.keys() - overrides.keys())),
            group.grace,
            group.probation,
            group.limits,
            group.packages,
            group.drain,
        )

    def _former(self, server: str, group: str) -> GroupLaunch | None:
        return launch.groups.get(group) if (launch := self._builder.launches[server]) else None

    def _is_amiss(self, server: str, agent: str) -> bool:
        report = reports_in(self._builder.survey.facts[server]).get(agent)
        return agent in self._faults[server].agents or (report is not None and report.state == "stopped")

    def _note_build(self, server: str, group: Group, wanted: GroupLaunch) -> bool:
        """Returns whether the server has to build, or to make sure that it has."""
        former, faults, note = self._former(server, group.name), self._faults[server], self._builder.note
        if packages := [name for name in wanted.packages if name in faults.packages]:
            note(server, "install", "packages", f"{', '.join(packages)}, from {group.field_name('packages')}")
        if former is None or former.build != wanted.build:
            if former and former.source == wanted.source:
                note(server, "mend", f"source {former.source}", "its copy here was changed")
            elif self._programs[group.name].files or group.setup:
                note(server, "upload", f"source {wanted.source}", _purpose(group))
            return True
        return bool(packages) or not reports_in(self._builder.survey.facts[server])

    def _note_start(self, server: str, launch: Launch, agent: str, old_code: bool) -> bool:
        former, note = self._builder.launches[server], self._builder.note
        if not self._builder.survey.facts[server].supervisor or not former or agent not in former.bindings:
            note(server, "start", agent, kind="agent")
        elif self._is_amiss(server, agent):
            note(server, "restart", agent, "it was stopped, or its unit was changed", kind="agent")
        elif old_code or launch.fingerprint(agent) != former.fingerprint(agent):
            note(server, "restart", agent, _difference(former.agents[agent], launch.agents[agent]), kind="agent")
        else:
            return False
        return True


def plan_dismissal(builder: PlanBuilder, agents: Collection[str]) -> None:
    """Agents stop before their replicas do, so that they can still write while they finish."""
    planned = {
        server: AgentActions(former.without(agents), former, supervised=bool(builder.survey.facts[server].supervisor))
        for server, former in builder.launches.items()
        if former and former.bindings.keys() & agents
    }
    plan_agent_waves(builder, planned)


def plan_agent_waves(builder: PlanBuilder, planned: Mapping[str, AgentActions]) -> None:
    waves = [{server: planned[server]} for server in sorted(planned) if planned[server].reversible]
    if rest := {server: actions for server, actions in planned.items() if not actions.reversible}:
        waves.append(rest)
    if waves:
        builder.steps.append(AgentRollout(tuple(waves)))
    builder.launches |= {server: actions.launch for server, actions in planned.items()}


def _purpose(group: Group) -> str:
    parts = [f"for {group.name}"] * (group.name != DEFAULT_GROUP) + ["and run its setup"] * bool(group.setup)
    return ", ".join(parts)


def _difference(former: AgentLaunch, wanted: AgentLaunch) -> str:
    old, new = former.group, wanted.group
    variables = sorted(name for name in {*old.env, *new.env} if old.env.get(name) != new.env.get(name))
    differences = {
        "the source or setup": old.build != new.build,
        "the command": old.command != new.command,
        ", ".join(variables): bool(variables),
        "the limits": old.limits != new.limits,
        "its replica": former.binding != wanted.binding,
    }
    changed = [what for what, differs in differences.items() if differs]
    return f"{' and '.join(changed)} changed" if changed else "new client library"
