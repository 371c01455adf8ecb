"""Commands, from start to exit, beside the least that Python could do."""

import json
import random
import sys
from collections import Counter
from pathlib import Path

from benchmarks.failures import Failed, check_totals
from benchmarks.load import WRITERS, HotCounter, together
from benchmarks.processes import SWARMCTL, run, timed
from benchmarks.results import Row, at_most
from benchmarks.session import Contender, Sample, Session
from benchmarks.systems.swarm import COUNTER, swarm
from tests.contention.workload import attempts

_IMPORTS = "import typer, rich.console"
_PARSE_ONLY = "import json, sys\nwith open(sys.argv[1]) as lines:\n    for line in lines:\n        json.loads(line)"
_LINES = 1_000_000
_LINES_PER_SECOND = 400
"""A little under what the writers below produce."""
_ROUNDS_PER_REPEAT = 5
"""A start takes so little time that it needs more samples."""


def command(*words: object) -> Contender:
    async def sample() -> Sample:
        return {"ms": timed(*words)[0]}

    return sample


async def start_up(session: Session) -> list[Row]:
    baseline, rounds = command(sys.executable, "-c", _IMPORTS), session.repeats * _ROUNDS_PER_REPEAT

    async def row(label: str, ours: Contender, bound: float) -> Row:
        await together([ours(), baseline()])  # fills the page cache
        series = await session.interleave({label: ours, "imports": baseline}, rounds)
        return Row(label, "ms", series[label]["ms"], f"`{_IMPORTS}`", series["imports"]["ms"], at_most(bound))

    rows = [await row("`swarmctl --help`", command(*SWARMCTL, "--help"), 1.5)]
    async with swarm(session, "per-agent") as started:
        await together(map(HotCounter(started).step, range(WRITERS)))
        await started.settle()
        inspect = started.command("inspect", "key", COUNTER)
        report = json.loads(run(*inspect, "--json"))
        if not report["converged"] or report["unreachable"]:
            raise Failed(f"`inspect key` did not find all replicas in agreement: {report}")
        check_totals("the counter", WRITERS, {"`inspect key`": report["value"]})
        return [*rows, await row("`inspect key`, 50 replicas", command(*inspect), 3)]


async def outside_report(session: Session) -> list[Row]:
    lines = session.scaled(_LINES)
    with session.scratch() as folder:
        path = folder / "attempts.jsonl"
        outcomes = _write_log(path, lines)

        async def report() -> Sample:
            milliseconds, output = timed(*SWARMCTL, "contention-report", "--from", path, "--json")
            found = json.loads(output)
            check_totals("the writes", outcomes["write"], {"the report": found["writes"]})
            check_totals(
                "the retries", outcomes["retry"], {"the report": sum(k["retries"] for k in found["contended"])}
            )
            return {"ms": milliseconds}

        series = await session.interleave({"report": report, "parse": command(sys.executable, "-c", _PARSE_ONLY, path)})
    label = f"`contention-report --from`, {lines:,} lines"
    return [Row(label, "ms", series["report"]["ms"], "`json.loads` on each", series["parse"]["ms"], at_most(3))]


def _write_log(path: Path, lines: int) -> Counter[str]:
    """Fifty writers on two hot keys and 20,000 cold ones. Returns how many lines have each outcome."""
    seconds, chance = 1 + lines / _LINES_PER_SECOND, random.Random(1)
    records = attempts("results", WRITERS, 5, seconds, shards=WRITERS)
    for record in records:
        record["key"] = f"results/{chance.randrange(20_000)}"
    records += attempts("tasks/done", WRITERS, 2, seconds, seed=2) + attempts("tokens", WRITERS, 1, seconds, seed=3)
    records.sort(key=lambda record: record["time"])
    del records[lines:]
    with path.open("w") as file:
        file.writelines(json.dumps(record, separators=(",", ":")) + "\n" for record in records)
    return Counter(record["event"] for record in records)
