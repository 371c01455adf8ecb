"""Builds the agents' programs, and rolls each out behind its probation.

A wave writes a server's launch file, and waits until the supervisor reports just those agents, with the changed ones
proven. Reports are matched by fingerprint, so one about an agent's forerunner never counts for it.

Groups succeed and fail apart. So a wave's launch file is not taken whole from the plan: it is the file that earlier
waves and rollbacks have left there, with only this wave's groups replaced.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import cache

from swarmctl.fleet.apply.rollout import RolledBack, going_back
from swarmctl.fleet.hosts.change import Progress
from swarmctl.fleet.hosts.concurrency import on_each
from swarmctl.fleet.hosts.host import Host
from swarmctl.fleet.machine import builds
from swarmctl.fleet.machine.machine import Machine
from swarmctl.fleet.plan.steps import AgentActions, AgentRollout, Build
from swarmctl.fleet.supervisor.launch import Launch
from swarmctl.model.errors import SwarmError
from swarmctl.model.swarm.groups import DEFAULT_GROUP, group_of
from swarmctl.replica.server_files import LAUNCH_FILE, AgentReport

PATIENCE = 30.0
"""Beyond the stop of the old agents and the probation of the new."""


async def build(hosts: Mapping[str, Host], step: Build, progress: Progress) -> None:
    archive = cache(step.program.archive)

    async def build_on(server: str) -> None:
        host, request = hosts[server], step.requests[server]
        if packages := request.setup.group.packages:
            progress(server, "installing the agents' packages")
            await host.call(Machine.install_packages, packages)
        if await host.call(builds.whole, [request.setup.group.build]):
            return
        progress(server, "uploading the agents' source")
        async with aclosing(host.stream(builds.build, request, archive())) as output:
            async for lines in output:
                for line in lines:
                    progress(server, f"setup: {line}")
        progress(server, "has the agents' source")

    await on_each(step.requests, build_on)


async def roll_out_agents(hosts: Mapping[str, Host], rollout: AgentRollout, progress: Progress) -> dict[str, str]:
    """Returns the agents that crashed where there was nothing to go back to, each with how.

    A group that fails is rolled back on every server, and the other groups go on.
    """
    crashed: dict[str, str] = {}
    current: dict[str, Launch | None] = {}
    done: list[tuple[str, AgentActions]] = []
    failures: dict[str, RolledBack] = {}
    for planned in rollout.waves:
        wave = {
            server: (actions.only(actions.groups - failures.keys()) if actions.groups else actions).starting_from(
                current.get(server, actions.former)
            )
            for server, actions in planned.items()
            if not actions.groups or actions.groups - failures.keys()
        }
        done += wave.items()
        current |= {server: actions.launch for server, actions in wave.items()}
        reversible = any(actions.reversible for actions in wave.values())
        try:
            for crashes in (await _run_wave(hosts, wave, progress)).values():
                if reversible and crashes:
                    raise SwarmError(" ".join(next(iter(crashes.items()))))
                crashed |= crashes
        except SwarmError as failure:
            if not reversible:
                raise SwarmError("\n".join(map(str, [*failures.values(), failure]))) if failures else failure from None
            ((failed_on, failed),) = wave.items()
            group = min(failed.groups or [DEFAULT_GROUP])
            subject = "the agents" if group == DEFAULT_GROUP else f"the group {group}"
            try:
                with going_back(f"{subject} failed on {failed_on}", failure):
                    for server, actions in reversed(done):
                        if actions.groups == failed.groups:
                            current[server] = await _go_back(hosts[server], actions, progress)
            except RolledBack as rolled_back:
                if failed.groups is None:
                    raise
                failures[group] = rolled_back
    if failures:
        changed = {group_of(agent) for _, actions in done for agent in actions.watched} - failures.keys()
        lines = [*map(str, failures.values()), *(f"{agent} {how}" for agent, how in crashed.items())]
        raise RolledBack("\n".join(lines + [f"The change to {name} stays." for name in sorted(changed)]))
    return crashed


async def _run_wave(
    hosts: Mapping[str, Host], wave: Mapping[str, AgentActions], progress: Progress
) -> dict[str, dict[str, str]]:
    return await on_each(wave, lambda server: _act(hosts[server], wave[server], progress))


async def _act(host: Host, actions: AgentActions, progress: Progress) -> dict[str, str]:
    longest_stop = max((launch.longest_stop for launch in (actions.former, actions.launch) if launch), default=0.0)
    if actions.launch is None or actions.former_release:
        progress(host.server.name, "stopping agents")
        await host.call(Machine.stop_agents, longest_stop)
    await host.call(Machine.write_files, {LAUNCH_FILE: actions.launch.to_json() if actions.launch else None})
    if actions.launch is None or not actions.supervised:
        return {}
    progress(host.server.name, "starting agents" if actions.watched else "stopping agents")
    await host.call(Machine.start_agents)
    crashes = await _settle(host, actions.launch, actions.watched, longest_stop)
    if crashes:
        return await _with_last_words(host, crashes)
    progress(host.server.name, "agents are as planned")
    return {}


async def _go_back(host: Host, actions: AgentActions, progress: Progress) -> Launch | None:
    """Go back to the former programs, and return that launch. Agents keep their new replicas and tokens."""
    if not actions.former or not actions.launch:
        return actions.launch
    progress(host.server.name, "rolling back the agents")
    groups = {name: actions.former.groups.get(name, group) for name, group in actions.launch.groups.items()}
    same_program = replace(actions.launch, groups=groups)
    # Unless the program is the same, as in a rotation: then the new token is what failed, and goes back too.
    launch = actions.former if same_program == actions.launch and not actions.former_release else same_program
    active = (await host.observe()).release
    if actions.former_release:
        await host.call(Machine.activate_release, actions.former_release)
    try:
        back = AgentActions(launch, actions.launch, former_release=actions.former_release)
        await _act(host, back, lambda server, activity: None)
    finally:
        if actions.former_release and active:
            await host.call(Machine.activate_release, active)
    return launch


async def _settle(host: Host, launch: Launch, watched: tuple[str, ...], longest_stop: float) -> dict[str, AgentReport]:
    """Wait until just these agents run, and the watched ones are proven. Returns any that crash."""
    probation = max((launch.agents[agent].group.probation for agent in watched), default=0.0)
    deadline = time.monotonic() + longest_stop + probation + PATIENCE
    fingerprints = {agent: launch.fingerprint(agent) for agent in launch.bindings}
    while True:
        whole = await host.call(Machine.agent_report)
        reports = whole.agents if whole else {}
        current = {agent: report for agent, report in reports.items() if report.fingerprint == fingerprints.get(agent)}
        unproven = [agent for agent in watched if agent not in current or not current[agent].proven]
        if crashes := {agent: current[agent] for agent in unproven if agent in current and current[agent].restarts}:
            return crashes
        awaited = sorted({*unproven, *(reports.keys() | fingerprints.keys()) - current.keys()})
        if not awaited:
            return {}
        if time.monotonic() > deadline:
            state = reports[awaited[0]].state if awaited[0] in reports else "not started"
            cause = f"{awaited[0]} is still {state}" if whole else "nothing reports on the agents"
            raise SwarmError(f"On {host.server.name}, {cause}. See `swarmctl logs {awaited[0]}`.")
        await asyncio.sleep(0.1)


async def _with_last_words(host: Host, crashes: Mapping[str, AgentReport]) -> dict[str, str]:
    """How each crashed, with the last output of the first: the others most likely run the same program."""
    described = {agent: f"crashed: {report.last_exit}." for agent, report in crashes.items()}
    first = next(iter(crashes))
    async with aclosing(host.stream(Machine.agent_logs, [first], 200, follow=False)) as log:
        entries = [line.split(" ", 2)[1:] async for batch in log for _, line in batch]
    output: list[str] = []
    last_words: list[str] = []
    for level, text in (entry for entry in entries if len(entry) == 2):
        if level == "ERROR":
            last_words = output[-6:]
        # A program that could not be started is named in an error of its own.
        output = [*output, text[:300]] if level == "OUT" or text.startswith("can't start") else []
    described[first] = "\n  ".join([described[first], *last_words])
    return described
