"""`swarmctl status`."""

import re
import time
from typing import Annotated

import typer

from swarmctl.cli.options import InventoryOption, JsonOption
from swarmctl.cli.terminal import output
from swarmctl.cli.terminal.completion import complete_agents_and_servers
from swarmctl.cli.terminal.running import run_on_swarm
from swarmctl.cli.terminal.wording import count, duration, grouped, names, size, some
from swarmctl.model.encoding.records import fields_of
from swarmctl.model.encoding.text import spelt
from swarmctl.model.swarm.groups import DEFAULT_GROUP, group_of
from swarmctl.ops.inspect.health import ReplicaHealth
from swarmctl.ops.inspect.problems import Problem
from swarmctl.ops.inspect.status import SwarmHealth, swarm_status

SHORT_LIST = 12
"""Up to so many replicas or agents are all listed; of more, only those in trouble."""

SENTENCES = {
    "no-majority": "Claims and conditional writes fail: too few servers can vote together.",
    "server-down": "No answer from {names}. Meanwhile `swarmctl up --skip {first}` changes the other servers.",
    "drill": "A drill has cut off {names}.",
    "replica-down": "Down: the replica of {names}.",
    "replica-hung": "Running, but not answering: the replica of {names}.",
    "cut-off": "Out of reach of {names}: {peers}.",
    "cannot-store": "{names} cannot store writes: {detail}",
    "replica-crash-loop": "Crashing again and again: the replica of {names}.",
    "stuck": "Stuck, answering but not catching up: {names}.",
    "lagging": "Taking in writes, but far behind: {names}.",
    "syncing": "Still fetching the swarm's data: {names}.",
    "draining": "Draining for a removal, and refusing writes: {names}.",
    "not-voting": "No vote from {names} until it has compared notes with the other servers.",
    "pending": "Writes lack their copies on {names}.",
    "agent-crash-loop": "Crashing again and again: {names}.",
    "agent-stopped": "Not running: {names}.",
    "clock-off": "The clock of {names} is {offset}. The swarm goes by the others.",
    "clocks-disagree": "No majority of the clocks agree, so `keep` and `ttl` delete nothing: {names}.",
    "agent-refused": "Requests outside their scope were refused to {detail}.",
    "unfinished": "A change was cut short, or is still under way, on {names}.",
    "behind": "Not level with the other servers: {names} ({detail}).",
    "backup-failed": "The last scheduled backup failed on {names}: {detail}",
    "several-kinds": "Made as several kinds at once, of which reads give only one: {keys}.",
    "low-disk": "The disk is nearly full on {names}. A replica that can't store a write refuses it.",
    "restarted": "Started again after a crash in the last ten minutes: the replica of {names}.",
    "not-added": "In the inventory, but not in the swarm: {names}.",
}


def status(
    chosen: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME]...",
            autocompletion=complete_agents_and_servers,
            help="Groups, agents or servers. Default: all.",
        ),
    ] = None,
    everything: Annotated[
        bool,
        typer.Option("--all", "-a", help="List every replica and agent of a large swarm, not only those in trouble."),
    ] = False,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """It also says how many more servers the swarm can lose. Exit status 3 means that it has a problem. The ordinary
    lag of a busy swarm is none.

    Examples:
        swarmctl status
        swarmctl status --all
        swarmctl status worker
        swarmctl status -i prod.yaml --json
    """
    with output.progress("Asking the replicas"):
        health = run_on_swarm(inventory, lambda swarm: swarm_status(swarm, chosen or ()))
    if as_json:
        worded = {
            name: [fields_of(problem) | {"text": _sentence(problem, health)} for problem in problems]
            for name, problems in (("problems", health.problems), ("warnings", health.warnings))
        }
        output.print_json(fields_of(health) | worded)
    else:
        show_status(health, everything)
    output.warn_unreachable(health.causes)
    output.exit_if_unsettled(not health.healthy)


def show_status(health: SwarmHealth, everything: bool = False) -> None:
    up = f"{len(health.replicas) - len(health.unreachable)} of {count(len(health.replicas), 'replica')} up"
    if health.agents:
        up += f", {sum(a.state == 'running' for a in health.agents)} of {count(len(health.agents), 'agent')} running"
    if finished := sum(agent.state == "finished" for agent in health.agents):
        up += f", {finished} finished"
    verdict, colour = ("healthy", "green") if health.healthy else ("not healthy", "red")
    output.say(f"{health.name} is {verdict}: {up}.", f"bold {colour}")
    if health.tolerates >= 0:
        spare = (
            f"{count(health.tolerates, 'more server')} can be lost"
            if health.tolerates
            else "No more servers can be lost"
        )
        output.say(f"{spare} with claims and conditional writes still working.")
    if waiting := health.collection.waiting:
        holders = health.collection.held_up_by
        why = f", held up by {some(holders, 4)}" if holders else ""
        output.say(f"Waiting to be collected: {count(waiting, 'tombstone')}{why}.")
    for problems, style in ((health.problems, "red"), (health.warnings, "yellow")):
        for problem in problems:
            output.say(f"\n{_sentence(problem, health)}", style)
            output.say(f"  Run `{problem.cure}`" + " there" * (not problem.cure.startswith("swarmctl ")))
    if len(health.unreachable) < len(health.replicas):
        _show_servers(health)
        short = everything or len(health.replicas) <= SHORT_LIST
        restarted = [r for r in health.replicas if r.recent_restarts]
        named = restarted if len(restarted) <= SHORT_LIST else []  # the warning sums up more
        _show_replicas(
            [r for r in health.replicas if short or r.state != "alive" or r.pending or r.storage_error or r in named]
        )
        _show_groups(health)
        _show_agents(health, everything or len(health.agents) <= SHORT_LIST)


def _sentence(problem: Problem, health: SwarmHealth) -> str:
    placement = {server: [r.name for r in on] for server, on in grouped(health.replicas, lambda r: r.server).items()}
    offset = next((server.clock_offset for server in health.servers if server.name in problem.names), None) or 0
    return SENTENCES[problem.kind].format(
        names=names(problem.names, placement),
        first="".join(problem.names[:1]),
        keys=some(list(map(spelt, problem.names)), 3),
        peers=names(problem.detail.split(), placement),
        detail=problem.detail,
        offset=f"{duration(abs(offset))} {'fast' if offset > 0 else 'slow'}",
    )


def _show_servers(health: SwarmHealth) -> None:
    rows = []
    for server in health.servers:
        replicas = [replica for replica in health.replicas if replica.server == server.name]
        if not replicas:
            continue
        up = [replica for replica in replicas if replica.pid is not None]
        row: dict[str, object] = {
            "server": server.name,
            ">replicas": output.styled(f"{len(up)}/{len(replicas)}", "" if up == replicas else "red"),
        }
        if up:
            row |= {
                ">restarts": sum(replica.restarts for replica in up),
                ">lag": duration(max(replica.lag_seconds or 0 for replica in up)),
                ">disk": size(sum(replica.disk_bytes or 0 for replica in up)),
                ">free": size(min(replica.disk_free_bytes or 0 for replica in up)),
                "code": ", ".join(re.sub(r"(-[0-9a-f]{6}).*", r"\1", release) for release in server.code),
            }
        if server.source and all(group_of(agent.name) == DEFAULT_GROUP for agent in health.agents):
            row["source"] = ", ".join(build[:6] for build in server.source)
        if server.backup_age_seconds is not None:
            row[">backup"] = duration(server.backup_age_seconds)
        rows.append(row)
    headers = list(dict.fromkeys(header for row in rows for header in row))
    output.say()
    output.show(output.table(headers, [[row.get(header) for header in headers] for row in rows]))


def _show_replicas(replicas: list[ReplicaHealth]) -> None:
    rows = []
    for replica in replicas:
        row: list[object] = [replica.name, replica.server]
        row.append(output.styled(replica.state, "green" if replica.state == "alive" else "red"))
        if replica.pid is not None:
            row += [replica.pending, duration(replica.lag_seconds or 0), size(replica.disk_bytes or 0)]
            row += [duration(replica.uptime_seconds or 0), replica.restarts, str(replica.pid)]
        rows.append(row)
    if rows:
        output.say()
        output.show(
            output.table(
                ["replica", "server", "state", ">pending", ">lag", ">disk", ">uptime", ">restarts", ">pid"], rows
            )
        )


def _show_groups(health: SwarmHealth) -> None:
    groups = grouped(health.agents, lambda agent: group_of(agent.name))
    if groups.keys() - {DEFAULT_GROUP}:
        rows = [
            (
                name,
                f"{sum(agent.state == 'running' for agent in agents)}/{len(agents)}",
                sum(agent.restarts for agent in agents),
                ", ".join(sorted({agent.source[:8] for agent in agents if agent.source})),
            )
            for name, agents in groups.items()
        ]
        output.say()
        output.show(output.table(["group", ">running", ">restarts", "source"], rows))


def _show_agents(health: SwarmHealth, everything: bool) -> None:
    rows = [
        (
            agent.name,
            agent.server,
            output.styled(agent.state, "green" if agent.healthy else "red"),
            duration(time.time() - agent.since) if agent.since else None,
            agent.restarts,
            str(agent.pid) if agent.pid else None,
            agent.last_exit,
        )
        for agent in health.agents
        if everything or not agent.healthy or agent.restarts
    ]
    if rows:
        output.say()
        output.show(output.table(["agent", "server", "state", ">for", ">restarts", ">pid", "last exit"], rows))
