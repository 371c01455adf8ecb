"""`up --skip`: what needs the missing servers is refused, and the others note that they are behind."""

from __future__ import annotations

from swarmctl.fleet.inventory.records import Inventory
from swarmctl.fleet.observe.deployment import SKIPPED_FILE, names_text
from swarmctl.fleet.plan.builder import PlanBuilder
from swarmctl.fleet.plan.deciders import stays
from swarmctl.fleet.plan.steps import WriteConfigFiles
from swarmctl.model.errors import InvalidInput
from swarmctl.model.swarm.config import SwarmConfig


def check_can_skip(builder: PlanBuilder, inventory: Inventory, target: SwarmConfig) -> None:
    config, skipped, listed = builder.config, builder.survey.skipped, {server.name for server in inventory.servers}
    if not skipped:
        return
    without = ", ".join(sorted(skipped))
    if len(answering := config.by_server.keys() & builder.survey.servers) <= len(config.by_server) // 2:
        raise InvalidInput(
            f"Without {without}, only {len(answering)} of the {len(config.by_server)} servers are left, which is no "
            "majority. Bring a server back. If one is gone for good, take it out of the inventory instead."
        )
    roster = {*builder.survey.deployment.roster, *config.by_server}
    refused = [f"add the server {name}" for name in sorted(listed - roster)]
    refused += [f"remove the server {name}" for name in sorted({*roster, *builder.survey.servers} - listed)]
    refused += [f"replace the server {name}" for name in builder.survey.replaced]
    refused += [f"drain the replica {member.name}" for member in config.members if not stays(member, target)]
    refused += [
        f"change the agents of {name}" for name in skipped if config.by_server.get(name) != target.by_server.get(name)
    ]
    if refused:
        raise InvalidInput(
            f"Nothing was changed: it is not safe to {refused[0]} without {without}. Leave that change out of the "
            f"inventory until {without} is back, or take {without} out if it is gone for good."
        )


def plan_marks(builder: PlanBuilder) -> None:
    """Last of all, since it depends on whether the plan changes anything."""
    survey, behind = builder.survey, builder.survey.deployment.skipped
    for server in sorted(behind & survey.servers.keys()):
        builder.note(server, "bring level", server, "it was skipped", kind="server")
    if not builder.changes:
        return
    if survey.skipped.keys() - behind:
        builder.steps.insert(0, _mark(builder, behind | survey.skipped.keys()))
    if behind - survey.skipped.keys():
        builder.steps.append(_mark(builder, frozenset(survey.skipped)))


def _mark(builder: PlanBuilder, names: frozenset[str]) -> WriteConfigFiles:
    servers = [server for server, found in builder.survey.facts.items() if found.files and builder.replicas_on(server)]
    return WriteConfigFiles(tuple(servers), {SKIPPED_FILE: names_text(names)})
