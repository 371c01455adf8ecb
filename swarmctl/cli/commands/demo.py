"""`swarmctl demo`: the story of two hot keys and their cures, told with figures measured as it runs."""

import time
from contextlib import AsyncExitStack
from typing import Annotated

import typer

from swarmctl.cli.commands.inspect_key import show_key
from swarmctl.cli.commands.rollup import show_rollup
from swarmctl.cli.commands.shard import show_sharding
from swarmctl.cli.options import InventoryOption, JsonOption
from swarmctl.cli.terminal import exits, output
from swarmctl.cli.terminal.running import run
from swarmctl.cli.terminal.wording import duration
from swarmctl.cli.views.contention_text import contended_table, other_tables
from swarmctl.cli.views.contention_view import show_conditions, show_finding, show_section
from swarmctl.contention.findings import ContendedKey, Figures, Gain
from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import NotShardable
from swarmctl.ops import demo as stage
from swarmctl.ops.demo import BUDGET, COST, COUNTER, LOG, TOKENS
from swarmctl.ops.inspect.contention import report_on_swarm
from swarmctl.ops.inspect.key import inspect_key
from swarmctl.ops.keys.rollup import roll_up
from swarmctl.ops.keys.sharding import apply_sharding, plan_sharding
from swarmctl.ops.sync import sync_swarm

ROUND_SECONDS = 3.0
BUDGET_SECONDS = 2.0


@frozen
class DemoPhase:
    increments: int
    counted: int
    lost: int
    conflicts: int
    retries: int
    per_second: float
    median_wait_seconds: float


@frozen
class DemoBudget:
    advice: str
    sharding_refused: bool
    per_second_by_update: float
    per_second_by_adjust: float
    tokens: int
    granted: int


@frozen
class DemoResult:
    agents: int
    before: DemoPhase
    advice: str
    after: DemoPhase
    events: int
    events_rolled_up: int
    tokens: int
    tokens_rolled_up: int
    siblings: int
    """After the partition."""
    gain: Gain | None
    """As the report predicted it, before the key was sharded."""
    budget: DemoBudget


def demo(
    agents: Annotated[int, typer.Option(metavar="N", min=3, max=200, help="How many agents and replicas to run.")] = 50,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """It runs a local swarm of its own, whatever the inventory says, and removes it when done.

    Examples:
        swarmctl demo
        swarmctl demo --agents 6
    """
    started = time.monotonic()
    story = _Story(agents, quiet=as_json)
    result = run(story.tell())
    if as_json:
        output.print_json(result)
    else:
        output.say(f"\nThe swarm is stopped and its data removed. That took {duration(time.monotonic() - started)}.")
        output.say("For one of your own: `swarmctl init`, then `swarmctl up`.")
    if (
        result.before.lost
        or result.after.lost
        or result.budget.granted != result.budget.tokens
        or (result.events, result.tokens) != (result.events_rolled_up, result.tokens_rolled_up)
    ):
        output.error("The figures above don't add up, which is a bug in swarmctl. Please report it with this output.")
        raise typer.Exit(exits.FAILED)


def _phase(done: stage.Round, counted: int, figures: Figures) -> DemoPhase:
    lost = done.writes - counted
    return DemoPhase(done.writes, counted, lost, figures.conflicts, figures.retries, done.rate, done.median_wait)


class _Story:
    def __init__(self, agents: int, quiet: bool) -> None:
        self._agents = agents
        self._aloud = not quiet

    async def tell(self) -> DemoResult:
        self._heading(f"1. {self._agents} agents on three pretend servers, each with its own replica process")
        async with AsyncExitStack() as stack:
            with output.progress(f"Starting {self._agents} replicas"):
                swarm = await stack.enter_async_context(stage.demo_swarm(self._agents))
            return await self._on(swarm)

    async def _on(self, swarm: SwarmAccess) -> DemoResult:
        self._say("Each agent counts its tasks, as fast as it can, by reading a key and writing it back:")
        self._say(f'  swarm.update("{COUNTER}", lambda n: n + 1, default=0)', "cyan")
        first, total = await self._round(swarm)
        self._tell_of(first, total, "The agents take turns: it is right, and slow.", "yellow")

        self._heading("2. The report finds the key, and the cure", "contention-report")
        found = await self._report(swarm, with_table=True)
        before = _phase(first, total, Figures(conflicts=found.conflicts, retries=found.retries) if found else Figures())

        self._heading("3. Shard it, with no change to the agents", f"shard {COUNTER} --as counter")
        sharding = await apply_sharding(swarm, await plan_sharding(swarm, COUNTER, "counter"))
        if self._aloud:
            show_sharding(sharding)
        second, now = await self._round(swarm)
        self._tell_of(
            second, now - total, f"The same code runs at {second.rate / first.rate:.1f} times the rate.", "green"
        )

        self._heading("4. Before and after", "contention-report")
        again = await self._report(swarm, with_table=False)
        after = _phase(second, now - total, again.sharded.after if again and again.sharded else Figures())

        budget = await self._budget(swarm)

        self._heading(f"7. {stage.SERVERS[-1]} is cut off, and both sides put one key", f"inspect key {stage.SHARED}")
        with output.progress("Writing on both sides of a partition"):
            split = await stage.split(swarm)
        self._say(f"An `update` there wrote nothing: {split.refusal}." if split.refusal else "Its `update` was made.")
        self._say("Both puts were taken, and once it is healed both are kept:")
        if self._aloud:
            show_key(split.key)

        self._heading("8. The agents' log, summarised", f"rollup {LOG}")
        rollup = await roll_up(swarm, LOG)
        rows = rollup.logs[0].rows
        events, tokens = first.events + second.events, first.tokens + second.tokens
        if self._aloud:
            show_rollup(rollup)
        rolled_up = int(sum(row.measures["tokens"].sum for row in rows))
        self._say(
            f"That is {rolled_up:,} tokens. By their own count the agents used {tokens:,}, in {events:,} entries."
        )
        advice = found.advice if found else "none"
        return DemoResult(
            self._agents,
            before,
            advice,
            after,
            events,
            sum(row.count for row in rows),
            tokens,
            rolled_up,
            len(split.key.siblings),
            found.gain if found else None,
            budget,
        )

    async def _budget(self, swarm: SwarmAccess) -> DemoBudget:
        self._heading("5. A budget looks like a counter, and must not be sharded")
        self._say(
            f"Each `update` takes {COST} of {TOKENS:,} tokens, and would raise if too few were left. None has yet."
        )
        with output.progress("The agents are spending"):
            first = await stage.spend_by_update(swarm, BUDGET_SECONDS)
        self._say("$ swarmctl contention-report", "bold")
        found = await self._report(swarm, with_table=False, key=BUDGET)
        self._say(f"$ swarmctl shard {BUDGET} --as counter", "bold")
        refusal = ""
        try:
            await plan_sharding(swarm, BUDGET, "counter")
        except NotShardable as error:
            self._say(refusal := str(error).partition(" See ")[0], "yellow")

        self._heading("6. Follow the advice, and then spend it all")
        self._say(f'  swarm.adjust("{BUDGET}", -{COST}, at_least=0, default={TOKENS:_})', "cyan")
        with output.progress("The agents are spending"):
            second = await stage.spend_by_adjust(swarm, BUDGET_SECONDS)
            granted = COST * (first.writes + second.writes) + await stage.spend_the_rest(swarm)
        rates = f"{second.rate:,.0f} a second, where `update` made {first.rate:,.0f}"
        self._say(f"{rates}. Of {TOKENS:,} tokens the agents were granted {granted:,}.", "green")
        return DemoBudget(found.advice if found else "none", bool(refusal), first.rate, second.rate, TOKENS, granted)

    async def _round(self, swarm: SwarmAccess) -> tuple[stage.Round, int]:
        with output.progress("The agents are working") as step:
            done = await stage.count_tasks(swarm, ROUND_SECONDS)
            await sync_swarm(swarm, step=step)
            return done, (await inspect_key(swarm, COUNTER)).value

    def _tell_of(self, done: stage.Round, counted: int, moral: str, style: str) -> None:
        lost = f"{done.writes - counted:,} are lost" if counted != done.writes else "none is lost"
        self._say(f"Of {done.writes:,} increments, the key counted {counted:,}: {lost}.", style)
        self._say(f"{done.rate:,.0f} a second, {duration(done.median_wait)} each. {moral}", style)

    async def _report(self, swarm: SwarmAccess, with_table: bool, key: str = COUNTER) -> ContendedKey | None:
        report = await report_on_swarm(swarm, since=0.0)
        found = next((each for each in report.contended if each.key == key), None)
        if self._aloud:
            if with_table:
                show_section(contended_table(report))
            if found:
                show_finding(found)
            if with_table:
                show_conditions(report)
                for section in other_tables(report):
                    show_section(section)
        return found

    def _heading(self, title: str, command: str = "") -> None:
        self._say(f"\n{title}", "bold magenta")
        if command:
            self._say(f"$ swarmctl {command}", "bold")

    def _say(self, text: str, style: str = "") -> None:
        if self._aloud:
            output.say(text, style)
