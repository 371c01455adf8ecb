"""`swarmctl inspect claims` and `swarmctl release`."""

from typing import Annotated

import typer

from swarmctl.cli.options import InventoryOption, JsonOption, KeyArgument, as_key
from swarmctl.cli.terminal import output
from swarmctl.cli.terminal.running import run_on_swarm
from swarmctl.cli.terminal.wording import duration, safe
from swarmctl.fleet.access import SwarmAccess
from swarmctl.model import limits
from swarmctl.model.swarm.status import Claimed, Waiting
from swarmctl.ops.keys import claims as leases


def claims(
    prefix: Annotated[
        str, typer.Argument(metavar="[PREFIX]", show_default=False, callback=as_key, help="Only keys that start so.")
    ] = "",
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """The holders of claims and of semaphores' places, and who waits in line for them. It asks the deciders,
    so it needs a majority of the servers.

    Examples:
        swarmctl inspect claims
        swarmctl inspect claims tasks/ --json
    """
    report = run_on_swarm(inventory, lambda swarm: leases.list_claims(swarm, prefix))
    if as_json:
        output.print_json(report)
        return
    if not report.claims:
        output.say("No lease is running.")
    else:
        output.show(output.table(["key", "holder", ">token", ">held for", "ends"], map(_row, report.claims)))
    if report.waiting:
        output.say()
        output.show(output.table(["in line for", "agent", ">waited"], map(_waiting_row, report.waiting)))


def release(
    key: KeyArgument,
    place: Annotated[
        int | None,
        typer.Option(
            "--place",
            min=1,
            max=limits.SEMAPHORE_SIZE,
            metavar="N",
            help="KEY is a semaphore: take away this place of it.",
        ),
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Return only once the lease is over.")] = False,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """The lease can be renewed no more. The next holder starts once the old one has learnt that, at its next renewal,
    or once its time has run out, so the two never overlap.

    Examples:
        swarmctl release tasks/41
        swarmctl release tasks/41 --wait
        swarmctl release vllm --place 3
    """

    async def work(swarm: SwarmAccess) -> leases.Released:
        with output.progress("Taking the lease away") as step:
            return await leases.release(
                swarm, key, place, wait, lambda held: step(f"Waiting for {held.holder} to learn of it")
            )

    done = run_on_swarm(inventory, work)
    if as_json:
        output.print_json(done)
    elif done.free:
        output.say(f"{done.holder} no longer holds {safe(key)}.")
    else:
        output.say(
            f"{done.holder} can't renew its lease on {safe(key)}. It is free once it learns that, "
            f"and in {duration(done.remaining_seconds)} at the latest."
        )


def _row(claim: Claimed) -> tuple[str, ...]:
    ends = f"in {duration(claim.remaining_seconds)}, " + ("taken away" if claim.revoked else "unless renewed")
    key = claim.key if claim.place is None else f"{claim.key} (place {claim.place})"
    return key, claim.holder, str(claim.token), duration(claim.held_seconds), ends


def _waiting_row(each: Waiting) -> tuple[str, ...]:
    key = each.key if each.size is None else f"{each.key} (a place of {each.size:,})"
    return key, each.agent, duration(each.waited_seconds)
