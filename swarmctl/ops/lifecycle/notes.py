"""What `up` tells the user besides its changes."""

from __future__ import annotations

from collections.abc import Sequence

from swarmctl.fleet.inventory.records import Inventory
from swarmctl.fleet.observe.survey import FleetSurvey
from swarmctl.fleet.plan.placement import place_agents
from swarmctl.fleet.plan.steps import Build, Plan
from swarmctl.fleet.programs.source import Program


def notes_on(inventory: Inventory, survey: FleetSurvey, plan: Plan) -> tuple[str, ...]:
    notes, config = [], plan.expected.config
    if survey.skipped:
        notes.append(f"{', '.join(sorted(survey.skipped))} was skipped. When it is back, run `swarmctl up`.")
    elif place_agents(inventory, config, rebalance=True) != place_agents(inventory, config):
        notes.append("The agents are spread unevenly. `swarmctl up --rebalance` evens them out.")
    for name in sorted(plan.absent.removed - survey.deployment.removed.keys()):
        notes.append(
            f"If {name} comes back, it stops its agents; add it again to salvage its pending writes. "
            f"If it never will, cut it out of the mesh with `swarmctl up --abandon {name}`."
        )
    if inventory.is_local and any(change.kind == "agent" and change.action != "remove" for change in plan.changes):
        notes += _local_notes(inventory)
    notes += _withheld([step.program for step in plan.steps if isinstance(step, Build)])
    if cut := survey.deployment.cut:
        notes.append(f"A drill still cuts off {', '.join(cut)}. End it with `swarmctl drill heal`.")
    if len(survey.deployment.secrets) > 1:
        notes.append("A rotation was cut short, and the old secret still works. Run `swarmctl rotate-secret`.")
    return tuple(notes)


def _withheld(programs: Sequence[Program]) -> list[str]:
    files = sorted({f"{name} ({kind})" for program in programs for name, kind in program.withheld.items()})
    if not files:
        return []
    more = f" and {len(files) - 3} more" if files[3:] else ""
    return [f"swarmctl's own outputs are left out of the agents' source: {', '.join(files[:3])}{more}."]


def _local_notes(inventory: Inventory) -> list[str]:
    if not (groups := [group for group in inventory.agents.groups if group.command]):
        return []
    notes = ["A local swarm checks credentials and scopes, but confines nothing: agents run as you, with no limits."]
    if packages := sorted({name for group in groups for name in group.packages}):
        notes.append(f"It installs no packages either. See that this machine has {', '.join(packages)}.")
    return notes
