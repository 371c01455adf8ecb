"""An agent that moves to another server starts with empty folders. So that needs a yes, and the old ones are kept."""

from __future__ import annotations

from collections.abc import Collection

from swarmctl.fleet.plan.builder import PlanBuilder
from swarmctl.fleet.plan.steps import SetAside
from swarmctl.fleet.supervisor.folders import MOVED
from swarmctl.model.encoding import wording
from swarmctl.model.swarm.groups import group_of


def moved_from(builder: PlanBuilder, server: str) -> list[str]:
    """The launched agents that the plan so far takes from that server to another."""
    before, elsewhere = builder.survey.deployment, _elsewhere(builder, server)
    launched = {name for name, history in before.histories.items() if history.current}
    members = before.config.by_server.get(server, ()) if before.config else ()
    return [
        agent for member in members for agent in member.agents if agent in elsewhere and group_of(agent) in launched
    ]


def note_moves(builder: PlanBuilder) -> None:
    reason = f"an agent that moves starts with an empty one; its files stay here, in {MOVED} in the data folder"
    for server in builder.survey.servers:
        if agents := moved_from(builder, server):
            subject = f"the folder{'s' * (len(agents) > 1)} of {wording.names(agents)}"
            builder.note(server, "set aside", subject, reason, destructive=True)


def plan_setting_aside(builder: PlanBuilder, servers: Collection[str]) -> None:
    builder.steps.append(SetAside({server: _elsewhere(builder, server) for server in servers}))


def _elsewhere(builder: PlanBuilder, server: str) -> frozenset[str]:
    return frozenset(agent for agent, member in builder.config.by_agent.items() if member.server != server)
