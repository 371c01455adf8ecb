"""Servers that are removed while unreachable, and that come back with writes which no member holds.

Such a server still has the secret, and its replicas' names may have been given to others. So its stores never rejoin.
They are stopped before the mesh takes the server back, and then run once more, held and under a configuration of their
own, only to be read. That configuration has the number 0, so it is never taken for the swarm's.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from swarmctl.fleet.inventory.records import Inventory
from swarmctl.fleet.observe.deployment import CONFIG_FILE, HOLD_FILE, SECRET_FILE, secret_text
from swarmctl.fleet.observe.survey import FleetSurvey
from swarmctl.fleet.plan.builder import PlanBuilder
from swarmctl.fleet.plan.placement import Ports
from swarmctl.fleet.plan.steps import Erase, ExpectedState, Handover, Rollout, Salvage, ServerActions, Wave
from swarmctl.model.swarm.config import Member, Quorum
from swarmctl.model.swarm.removal import Removal


def removals(inventory: Inventory, survey: FleetSurvey, abandon: Collection[str]) -> dict[str, Removal]:
    """Those that will be told of their removal, should they come back."""
    deployment, config = survey.deployment, survey.deployment.config
    if config is None or not deployment.secrets or inventory.is_local:
        return {}
    dead = {
        server: Removal.signed(server, members[0].host, config.number, deployment.secrets[0])
        for server, members in config.by_server.items()
    }
    spared = {*survey.servers, *survey.skipped, *abandon}
    return {server: removal for server, removal in {**dead, **deployment.removed}.items() if server not in spared}


def returning(builder: PlanBuilder) -> list[str]:
    """Those with stores and no member."""
    return [name for name, found in builder.survey.facts.items() if found.replicas and not builder.replicas_on(name)]


def plan_salvage(builder: PlanBuilder, server: str, host: str, ports: Ports, release: str) -> None:
    """Its stores run once more, held and on their own, since their names may be other replicas' by now."""
    found = builder.survey.facts[server]
    names = tuple(sorted(found.replicas))
    for name in names:
        builder.note(server, "salvage", name, "the swarm takes the writes that only it holds", kind="replica")
    members = tuple(Member(name, server, host, ports.take(host), ()) for name in names)
    island = replace(builder.config, number=0, members=members, quorum=Quorum(1), rollups=())
    files = {HOLD_FILE: "", SECRET_FILE: secret_text(builder.secrets), CONFIG_FILE: island.to_json()}
    alone = ExpectedState(island, builder.secrets[0], frozenset(names), held=True)
    builder.steps += [
        Rollout(
            f"the old stores of {server}", (Wave({server: ServerActions((), files, release, start=names)}, alone),)
        ),
        Salvage(server, alone, builder.expected),
        Handover(builder.expected),
        Erase({server: names}),
    ]
    builder.assume(
        server, replace(found, files={**found.files, **files}, release=release, replicas={}, supervisor=None)
    )
