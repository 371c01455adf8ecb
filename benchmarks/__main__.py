"""Compare swarmctl with real peers. Progress goes to stderr, and Markdown tables to stdout."""

import argparse
import asyncio
import compileall
import json
import math
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

import uvloop

from benchmarks import machine
from benchmarks.catalog import GROUPS, MEASURES, Measure, choose
from benchmarks.failures import Failed, Missing
from benchmarks.processes import REPOSITORY
from benchmarks.results import Row
from benchmarks.session import Session, note
from benchmarks.tables import table

Results = dict[str, dict[str, Any]]
"""By measure: its rows, or its failure, with the settings and the machine."""


def main() -> int:
    options = _parse()
    if options.show:
        print(_markdown(_load(options.show)))
        return 0
    compileall.compile_dir(REPOSITORY / "swarmctl", quiet=2)  # as an installed package is
    results: Results = {}
    is_interrupted = False
    try:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text("{}\n")
        scratch = tempfile.TemporaryDirectory(prefix="swarmctl-bench-", dir=options.folder.resolve())
    except OSError as error:
        sys.exit(f"Can't write to {error.filename}: {error.strerror}. Choose another --json or --folder.")
    with scratch as folder:
        os.chmod(folder, 0o711)  # PostgreSQL may run as another user
        os.environ["SWARMCTL_HOME"] = f"{folder}/home"
        session = Session(Path(folder), options.repeats, options.seconds, options.scale)
        try:
            uvloop.run(_take_all(choose(options.names), session, results, options.json))
        except asyncio.CancelledError:
            is_interrupted = True
    print(_markdown(results))
    note(f"\n{'Interrupted. ' * is_interrupted}Finished measures are in {options.json}")
    return 130 if is_interrupted else int(any(result["failure"] for result in results.values()))


async def _take_all(measures: list[Measure], session: Session, results: Results, output: Path) -> None:
    _cancel_on_signals()
    host = machine.describe(session.folder)
    if host["filesystem"] in ("tmpfs", "ramfs"):
        note(f"Warning: {session.folder.parent} is in memory, where fsync is free. Give a --folder on a disk.")
    if host["load_at_start"] > host["cores"] / 2:
        note(f"Warning: the load is {host['load_at_start']}. Figures count only from an idle machine.")
    for measure in measures:
        note(f"{measure.name}: {measure.summary}")
        rows, failure, started = [], None, time.time()
        session.skipped.clear()
        try:
            rows = await measure.take(session)
        except Missing as missing:
            session.skip(missing)
        except Exception as error:
            failure = str(error) if isinstance(error, Failed) else traceback.format_exc()
            note(f"  Failed: {failure}")
        results[measure.name] = {
            "rows": [row.to_json() for row in rows],
            "skipped": sorted(session.skipped),
            "failure": failure,
            "started": started,
            "took_seconds": round(time.time() - started),
            "settings": {"repeats": session.repeats, "seconds": session.seconds, "scale": session.scale},
            "machine": host,
        }
        output.write_text(json.dumps(results, indent=1) + "\n")
        note(f"  Took {results[measure.name]['took_seconds']} s")


def _cancel_on_signals() -> None:
    """Once only: a second Ctrl-C must not interrupt the stopping of servers."""
    task = asyncio.current_task()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())


def _markdown(results: Results) -> str:
    parts = []
    for group in GROUPS:
        saved = [row for each in MEASURES if each.group == group for row in results.get(each.name, {}).get("rows", ())]
        if saved:
            parts.append(table(group, map(Row.from_json, saved)))
    parts += dict.fromkeys(f"Skipped: {reason}" for result in results.values() for reason in result["skipped"])
    parts += [f"Failed: {name}: {result['failure']}" for name, result in results.items() if result["failure"]]
    return "\n\n".join(parts)


def _load(paths: list[Path]) -> Results:
    results: Results = {}
    for path in paths:
        try:
            results |= json.loads(path.read_text())
            _markdown(results)
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            sys.exit(f"{path} does not hold the results of a run ({error}). Give a file that --json wrote.")
    return results


def _parse() -> argparse.Namespace:
    listing = "\n".join(f"  {measure.name:10} {measure.group:10} {measure.summary}" for measure in MEASURES)
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"measures, and their groups:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, default_json = parser.add_argument, Path("build", time.strftime("bench-%Y%m%d-%H%M%S.json"))
    add("names", nargs="*", default=["peers", "pipelined"], help="measures, groups or `all` (peers pipelined)")
    add("--repeats", type=int, default=3, metavar="N", help="rounds, each with one sample of each contender (3)")
    add("--seconds", type=float, default=3.0, metavar="S", help="the length of a sample (3)")
    add("--scale", type=float, default=1.0, metavar="X", help="multiplies the data of `report`, `bulk`, `growth` (1)")
    add("--folder", type=Path, default=Path("/var/tmp"), metavar="DIR", help="where servers keep data (/var/tmp)")
    add("--json", type=Path, default=default_json, metavar="FILE", help="gets every sample (build/bench-TIME.json)")
    add("--show", type=Path, nargs="+", metavar="FILE", help="only print saved runs; a later one's measures win")
    options = parser.parse_args()
    if unknown := [name for name in options.names if not choose([name])]:
        parser.error(f"there is no measure or group named {unknown[0]!r}; --help lists them")
    if not all(0 < number < math.inf for number in (options.repeats, options.seconds, options.scale)):
        parser.error("--repeats, --seconds and --scale must be above zero")
    return options


if __name__ == "__main__":
    sys.exit(main())
