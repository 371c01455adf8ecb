"""The sources and builds that servers lack, and those that they no longer need.

A build is never changed in place: the agents that run from it must be able to go on, and to be rolled back to.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from swarmctl.fleet.inventory.records import Group
from swarmctl.fleet.observe.releases import AgentRelease
from swarmctl.fleet.plan.builder import PlanBuilder
from swarmctl.fleet.plan.launches import SECOND_COPY, Launches
from swarmctl.fleet.plan.moved_agents import moved_from, plan_setting_aside
from swarmctl.fleet.plan.steps import Build, PruneBuilds, SendSource, Step
from swarmctl.fleet.programs.source import Program
from swarmctl.fleet.supervisor.launch import AgentLaunch, BuildRequest, GroupLaunch, Launch
from swarmctl.model.errors import Unavailable
from swarmctl.model.swarm.groups import DEFAULT_GROUP


def plan_builds(
    builder: PlanBuilder,
    launches: Launches,
    programs: Mapping[str, Program],
    servers: Collection[str],
    code: str | None,
) -> list[Step]:
    """For these servers. Each gets every source that is remembered, also of groups that don't run there."""
    servers = [server for server in launches.servers if server in servers]
    at_hand = {program.source: program for program in programs.values()}
    remembered = {each.source for history in launches.histories.values() for each in history.releases}
    steps: list[Step] = []
    lost = set()
    for source in sorted(remembered):
        holders = tuple(server for server, faults in launches.faults.items() if source not in faults.sources)
        if not holders and source not in at_hand:
            lost.add(source)
        elif lacking := tuple(server for server in servers if server not in holders):
            steps.append(SendSource(source, at_hand.get(source), holders, lacking))
    planned: set[tuple[str, str]] = set()
    for name, release in launches.releases.items():
        group, requests = Group(None, name), {}
        for server in servers:
            if (wanted := launches.programs_on(server).get(name)) and (server, wanted.build) not in planned:
                planned.add((server, wanted.build))
                if _note_build(builder, launches, server, group, wanted):
                    setup = AgentLaunch(f"{name}-0", server, replace(wanted, command=release.setup), None)
                    requests[server] = BuildRequest(setup, group.field_name("setup"))
        if requests and release.source in lost:
            raise Unavailable(
                f"No server that answers holds the source of release {release.number} of the group {name}. "
                "Run `swarmctl up` where its source is."
            )
        if requests:
            steps.append(Build(requests, code))
    return steps


def plan_build_pruning(builder: PlanBuilder, launches: Launches, formers: Mapping[str, Launch | None]) -> None:
    """The build before stays, so that `rollback` is quick. An older one is made again from its source."""
    histories, before = launches.histories.values(), builder.survey.deployment.histories
    near = {release.build for history in histories for release in (history.current, history.fallback) if release}
    sources = frozenset(release.source for history in histories for release in history.releases)
    servers = {}
    for server in launches.servers:
        former, launch = formers[server], builder.launches[server]
        if former != launch or before != launches.histories or moved_from(builder, server):
            builds = {*near, *(name + SECOND_COPY for name in near), *(launch.builds if launch else ())}
            servers[server] = frozenset(builds), frozenset(launches.agents_on(server))
    if servers:
        plan_setting_aside(builder, servers)
        builder.steps.append(PruneBuilds(sources, servers))


def _note_build(builder: PlanBuilder, launches: Launches, server: str, group: Group, wanted: GroupLaunch) -> bool:
    """Returns whether the server has to build, or to install packages."""
    former, faults = launches.former(server, group.name), launches.faults[server]
    if packages := [name for name in wanted.packages if name in faults.packages]:
        builder.note(server, "install", "packages", f"{', '.join(packages)}, from {group.field_name('packages')}")
    if former and former.build in faults.builds and former.source == wanted.source:
        builder.note(server, "mend", f"source {former.source}", "its copy here was changed")
        return True
    is_lacking, release = wanted.build in faults.builds, launches.releases[group.name]
    if is_lacking and (release.source_time or release.setup):
        builder.note(server, "upload", f"source {wanted.source}", _purpose(launches, release))
    return is_lacking or bool(packages)


def _purpose(launches: Launches, release: AgentRelease) -> str:
    groups = [name for name, each in launches.releases.items() if each.build == release.build]
    parts = [f"for {', '.join(groups)}"] * (groups != [DEFAULT_GROUP]) + ["and run its setup"] * bool(release.setup)
    return ", ".join(parts)
