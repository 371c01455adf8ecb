"""`swarmctl shard`."""

from typing import Annotated

import typer

from swarmctl.cli.commands.contention import start_of
from swarmctl.cli.options import DryRunOption, InventoryOption, JsonOption, YesOption, as_key
from swarmctl.cli.terminal import output
from swarmctl.cli.terminal.running import run_on_swarm
from swarmctl.cli.terminal.wording import brief, count, names, safe
from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.errors import InvalidInput
from swarmctl.model.slots.kinds import SHARDED_KINDS
from swarmctl.ops.keys.sharding import Sharding, apply_sharding, plan_sharding
from swarmctl.ops.shard_checks import check_not_forbidden

_KINDS = {
    "counter": ("a counter", "An `update` that adds a number becomes an `incr`."),
    "log": ("a log", "An `update` that appends to the list becomes an `append`."),
    "map": ("a map", "An `update` changes one field, and takes turns only with others of that field."),
    "per-agent": ("per-agent rows", "A `put` writes the agent's own row."),
}


def shard(
    key: Annotated[
        str, typer.Argument(metavar="KEY", callback=as_key, help="A register that `contention-report` advises on.")
    ],
    kind: Annotated[
        str | None,
        typer.Option(
            "--as", metavar="KIND", autocompletion=lambda: list(_KINDS), help="One of counter, log, map or per-agent."
        ),
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Make it a register again, keeping its value.")] = False,
    since: Annotated[
        str | None, typer.Option(metavar="DURATION", help="How far back to check the key's writes. Default: 7d.")
    ] = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """The agents' code stays as it is: their writes are translated, and none is lost. It refuses if the recorded
    writes would not keep their result, as when they test a budget's floor, and asks about what they can't show.

    Examples:
        swarmctl shard tasks/done --as counter --dry-run
        swarmctl shard tasks/done --as counter
        swarmctl shard tasks/done --undo --yes
    """
    if not undo and kind not in SHARDED_KINDS:
        what = f"A key can't be sharded as {kind!r}." if kind else "Say what to make of the key."
        raise InvalidInput(f"{what} Pass --as with one of {', '.join(_KINDS)}; or --undo.")

    async def work(swarm: SwarmAccess) -> Sharding:
        if not undo:
            check_not_forbidden(swarm, key)
        with output.progress("Looking at the key"):
            plan = await plan_sharding(swarm, key, None if undo else kind, start_of(since) if since else None)
        if dry_run:
            return plan
        if plan.changed and not yes:
            output.note("\n".join(_consequences(plan)))
            output.confirm(f"{'If so, make' if plan.assumes else 'Make'} {safe(key)} {_noun(plan)}?", yes)
        with output.progress("Waiting for every replica to learn of it"):
            return await apply_sharding(swarm, plan)

    result = run_on_swarm(inventory, work)
    if as_json:
        output.print_json(result)
    else:
        show_sharding(result)
    if result.behind:
        output.warn(f"Yet to learn of it: {names(result.behind)}. Until then, their agents write as before.")
    if not result.committed:
        output.warn("The change is pending: it is stored, and lacks some of its copies.")
    output.warn_unreachable(result.causes)
    output.exit_if_unsettled(result.unreachable or result.behind or not result.committed)


def show_sharding(result: Sharding) -> None:
    key, value = safe(result.key), brief(result.value)
    if not result.changed:
        output.say(f"{key} is not sharded." if result.undo else f"{key} is {_noun(result)} already: {value}")
    elif result.dry_run:
        output.say(f"{key} would become {_noun(result)}: {value}", "bold")
        output.say("\n".join(_consequences(result)))
        output.say("Nothing was changed.", "dim")
    else:
        output.say(f"{key} is now {_noun(result)}: {value}", "bold green")
        for assumption in result.assumes:
            output.note(f"This assumes: {assumption}")


def _noun(plan: Sharding) -> str:
    return "a register" if plan.undo else _KINDS[str(plan.kind)][0]


def _consequences(plan: Sharding) -> list[str]:
    if plan.undo:
        rows = " Only the latest row stays; the other agents' rows go." if plan.was == "per-agent" else ""
        return [f"Its writers will take turns again.{rows}"]
    lines = [_KINDS[str(plan.kind)][1]]
    if plan.siblings > 1 and plan.kind != "per-agent":
        start = "greatest" if plan.kind == "counter" else "union"
        lines.append(f"It starts from the {start} of its {plan.siblings} siblings.")
    if not plan.writes_seen:
        lines.append("No write is on record, so none could be checked.")
    elif plan.doubt:
        lines.append(plan.doubt)
    elif not plan.untranslatable:
        lines.append(f"All {count(plan.writes_seen, 'write')} on record would translate.")
    return [*lines, "It is right only if:", *(f"  {assumption}" for assumption in plan.assumes)]
