"""Runs a plan's steps in order.

Most of what an interrupted plan leaves undone shows in the facts, and the next plan sees to it. Two things do not: a
replica that has not reloaded its files, and one that is still draining. So the `unfinished` file is on every server
from before the first step that could leave those, until after the last. A plan that finds it reloads and undrains all.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import assert_never

from swarmctl.fleet.apply.agents import roll_out_agents
from swarmctl.fleet.apply.builds import build, send_source
from swarmctl.fleet.apply.handover import hand_over, move_agents, salvage, undrain
from swarmctl.fleet.apply.health import await_votes
from swarmctl.fleet.apply.rollout import RolledBack, roll_out
from swarmctl.fleet.apply.switch import TakeBackup, commit, halt, switch
from swarmctl.fleet.hosts.change import Progress
from swarmctl.fleet.hosts.concurrency import attempt_each, on_each
from swarmctl.fleet.hosts.host import Host
from swarmctl.fleet.hosts.site import Site
from swarmctl.fleet.machine import alerting, builds, moved_agents, stores
from swarmctl.fleet.machine.machine import Machine
from swarmctl.fleet.observe.deployment import ROSTER_FILE
from swarmctl.fleet.observe.survey import FleetSurvey
from swarmctl.fleet.plan import steps
from swarmctl.model.errors import SwarmError
from swarmctl.replica.server_files import UNFINISHED_FILE


async def apply_plan(
    site: Site, survey: FleetSurvey, plan: steps.Plan, progress: Progress, back_up: TakeBackup | None = None
) -> dict[str, str]:
    """Returns the agents that crashed and were not rolled back, each with how."""
    hosts = {name: site.host(server) for name, server in survey.servers.items()}
    crashed: dict[str, str] = {}
    delicate = (steps.Rollout, steps.Handover, steps.MoveAgents, steps.Undrain, steps.CommitSwitch, steps.AgentRollout)
    marked = False
    try:
        for index, step in enumerate(plan.steps):
            if isinstance(step, delicate) and not marked:
                marked = True
                await on_each(hosts, lambda name: hosts[name].call(Machine.write_files, {UNFINISHED_FILE: ""}))
            crashed |= await _run_step(site, hosts, plan, step, progress, back_up)
            if marked and not any(isinstance(later, delicate) for later in plan.steps[index + 1 :]):
                marked = False
                await _unmark(hosts, survey, plan, index)
    except SwarmError as failure:
        if marked and isinstance(failure, RolledBack):
            await _unmark(hosts, survey, plan, index)
        failure.args = (f"{failure}{_account(plan.steps, index, isinstance(failure, RolledBack))}",)
        raise
    return crashed


def _account(planned: Sequence[steps.Step], failed: int, undone: bool) -> str:
    """What was done, what was undone, and what was not begun."""
    parts = {
        "Done": planned[:failed],
        "Undone" if undone else "Left unfinished": planned[failed : failed + 1],
        "Not begun": planned[failed + 1 :],
    }
    named = {label: dict.fromkeys(filter(None, map(_title, part))) for label, part in parts.items()}
    return "".join(f"\n{label}: {'; '.join(titles)}." for label, titles in named.items() if titles)


def _title(step: steps.Step) -> str | None:
    match step:
        case steps.Provision():
            return "preparing the servers"
        case steps.Install(servers):
            return f"sending the code to {', '.join(servers)}"
        case steps.Switch(release):
            return f"switching to swarmctl {release}"
        case steps.Rollout(subject):
            return f"rolling out {subject}"
        case steps.SetAlerts():
            return "setting the alerts"
        case steps.Salvage(server):
            return f"salvaging {server}"
        case steps.Handover(_, leavers) if leavers:
            return f"draining {len(leavers)} of the replicas"
        case steps.MoveAgents():
            return "moving agents to other replicas"
        case steps.Erase():
            return "deleting drained stores"
        case steps.PurgeServers(servers):
            return f"cleaning {', '.join(servers)}"
        case steps.BackUp():
            return "taking a backup"
        case steps.Build():
            return "building the agents"
        case steps.AgentRollout(waves) if waves:
            return "changing the agents"
    return None


async def _unmark(hosts: Mapping[str, Host], survey: FleetSurvey, plan: steps.Plan, done: int) -> None:
    """Delete the `unfinished` files. One that an earlier command left stays, unless this plan has undrained."""
    seen_to = any(isinstance(step, steps.Undrain) for step in plan.steps[: done + 1])
    ours = [name for name in hosts if seen_to or UNFINISHED_FILE not in survey.facts[name].files]
    await attempt_each(ours, lambda name: hosts[name].call(Machine.write_files, {UNFINISHED_FILE: None}))


async def _run_step(
    site: Site,
    hosts: dict[str, Host],
    plan: steps.Plan,
    step: steps.Step,
    progress: Progress,
    back_up: TakeBackup | None,
) -> dict[str, str]:
    match step:
        case steps.Provision(provisioning):
            await site.provision(provisioning, progress)
        case steps.Reprovision():
            facts = await on_each(hosts, lambda name: hosts[name].observe())
            again = site.plan_provisioning(
                {hosts[name].server: facts[name] for name in facts}, plan.addresses, plan.absent
            )
            if again.changes:
                await site.provision(again, progress)
        case steps.WriteConfigFiles(servers, files):
            await on_each(servers, lambda name: hosts[name].call(Machine.write_files, files))
        case steps.Halt():
            await halt(hosts, step, progress)
        case steps.Switch():
            await switch(hosts, step, progress, back_up)
        case steps.CommitSwitch():
            await commit(hosts, step, progress)
        case steps.AwaitVotes(expected):
            await await_votes(hosts, expected, progress)
        case steps.Salvage():
            await salvage(hosts, step, progress)
        case steps.Install(servers):
            for server in servers:
                progress(server, "installing swarmctl")
            await on_each(servers, lambda name: hosts[name].install_release())
        case steps.Rollout():
            await roll_out(hosts, step, progress)
        case steps.SetAlerts(servers, text):
            await on_each(servers, lambda name: hosts[name].call(alerting.set_alerts, text))
        case steps.Undrain(expected):
            await undrain(hosts, expected)
        case steps.Handover():
            await hand_over(hosts, step, progress)
        case steps.MoveAgents():
            await move_agents(hosts, step, progress)
        case steps.Erase(replicas, undrained):
            for server, name in sorted(undrained):
                await hosts[server].call(stores.keep_stray, name)
            await on_each(replicas, lambda name: hosts[name].call(Machine.erase_replicas, replicas[name]))
        case steps.SetAside(agents):
            await on_each(agents, lambda name: hosts[name].call(moved_agents.set_aside, agents[name]))
        case steps.PurgeServers(servers, roster):
            for server in servers:
                progress(server, "removing the swarm's files")
            await on_each(servers, lambda name: hosts.pop(name).purge(keep_moved=True))
            await on_each(hosts, lambda name: hosts[name].call(Machine.write_files, {ROSTER_FILE: roster}))
        case steps.BackUp(expected):
            if back_up:
                await back_up(expected)
        case steps.SendSource():
            await send_source(hosts, step, progress)
        case steps.Build():
            await build(hosts, step, progress)
        case steps.AgentRollout():
            return await roll_out_agents(hosts, step, progress)
        case steps.Prune(releases):
            await on_each(releases, lambda name: hosts[name].call(Machine.prune_releases, releases[name]))
        case steps.PruneBuilds(sources, kept):
            await on_each(kept, lambda name: hosts[name].call(builds.prune, sources, *kept[name]))
        case _:
            assert_never(step)
    return {}
