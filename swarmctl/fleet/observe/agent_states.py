"""How the launched agents are doing, from what their supervisors report."""

from __future__ import annotations

from collections.abc import Mapping

from swarmctl.fleet.machine.facts import Facts
from swarmctl.fleet.supervisor.launch import Launch
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.swarm.config import SwarmConfig
from swarmctl.model.swarm.groups import agent_order, group_of
from swarmctl.replica.server_files import LAUNCH_FILE, AgentReport, SupervisorReport


@frozen
class AgentState:
    name: str
    server: str
    state: str
    """One that the supervisor reports; or stopped, where none runs it; or unreachable."""
    pid: int | None = None
    restarts: int = 0
    since: float | None = None
    last_exit: str | None = None
    source: str = ""
    """The build that it runs."""

    @property
    def healthy(self) -> bool:
        """A single crash is what the supervisor is there for."""
        return self.state in ("running", "restarting", "stopping", "finished")


def reports_in(facts: Facts) -> Mapping[str, AgentReport]:
    """Nothing, unless the supervisor that wrote the report still runs."""
    report = SupervisorReport.from_json(facts.agent_report)
    return report.agents if report and facts.supervisor and report.supervisor_pid == facts.supervisor.pid else {}


def agent_states(config: SwarmConfig, facts: Mapping[str, Facts]) -> list[AgentState]:
    """Of the groups that the swarm launches. Servers missing from `facts` did not answer."""
    launches = filter(None, (Launch.from_json(found.files.get(LAUNCH_FILE)) for found in facts.values()))
    if not (launched := {group for launch in launches for group in launch.groups}):
        return []
    reports = {server: reports_in(found) for server, found in facts.items()}
    states = []
    for agent in sorted(config.by_agent, key=agent_order):
        server = config.by_agent[agent].server
        if group_of(agent) not in launched and server in facts:
            continue
        if report := reports.get(server, {}).get(agent):
            details = report.pid, report.restarts, report.since, report.last_exit, report.build
            states.append(AgentState(agent, server, report.state, *details))
        else:
            states.append(AgentState(agent, server, "stopped" if server in facts else "unreachable"))
    return states
