"""A wiped replica catches up on a million keys: first under the last release, and then, upgraded, under this code."""

import json
import os
import shutil
import sqlite3
import sys
import time
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

from benchmarks.failures import check_totals
from benchmarks.processes import REPOSITORY, SWARMCTL, run
from benchmarks.results import Row, at_most
from benchmarks.session import Sample, Session, note
from benchmarks.usage import peak_mib

RELEASE = "87c87fa"
_STEPS = Path(__file__).with_name("refill_steps.py")


async def refill(session: Session) -> list[Row]:
    keys = session.scaled(1_000_000)
    with ExitStack() as exits:
        folder = exits.enter_context(session.scratch())
        (released := folder / "released").mkdir()
        run("git", "archive", "-o", folder / "released.tar", RELEASE, "swarmctl")
        run("tar", "-xf", folder / "released.tar", "-C", released)
        inventory = {
            "name": f"bench-{uuid.uuid4().hex[:8]}",
            "servers": dict.fromkeys(("s1", "s2", "s3"), "local"),
            "agents": {"count": 3},
            "quorum": {"write": 3},
        }
        (path := folder / "swarm.yaml").write_text(json.dumps(inventory))
        exits.callback(run, *SWARMCTL, "down", "--purge", "--yes", "-i", path)
        _run(released, *SWARMCTL, "up", "-i", path)
        _run(released, sys.executable, _STEPS, "fill", path, keys)
        theirs = _refill(released, path, keys)
        start = time.perf_counter()
        _run(REPOSITORY, *SWARMCTL, "up", "--yes", "-i", path)
        upgrade_seconds = time.perf_counter() - start
        ours = _refill(REPOSITORY, path, keys)
    label = f"{keys:,} keys: a wiped replica"
    return [
        Row(f"{label} catches up", "s", [ours["seconds"]], RELEASE, [theirs["seconds"]], at_most(0.2)),
        Row(f"{label}'s CPU", "s", [ours["cpu"]], RELEASE, [theirs["cpu"]]),
        Row(f"{label}'s peak memory", "MiB", [ours["mib"]], RELEASE, [theirs["mib"]]),
        Row(f"{keys:,} keys: `up` migrates three stores", "s", [upgrade_seconds]),
    ]


def _refill(code: Path, inventory: Path, keys: int) -> Sample:
    """The two that stay have finished the check of every row with which they start."""

    def third_replica() -> dict:
        return json.loads(_run(code, *SWARMCTL, "status", "--json", "-i", inventory))["replicas"][-1]

    _run(code, *SWARMCTL, "sync", "--deep", "-i", inventory)
    wiped = third_replica()
    process = psutil.Process(wiped["pid"])
    process.suspend()
    shutil.rmtree(Path(wiped["store"]).parent)
    process.kill()
    process.wait(60)
    start = time.perf_counter()
    _run(code, *SWARMCTL, "up", "-i", inventory)
    _run(code, sys.executable, _STEPS, "wait", inventory, keys)
    seconds, pid = time.perf_counter() - start, int((Path(wiped["store"]).parent / "lock").read_text())
    sample = {"seconds": seconds, "cpu": sum(psutil.Process(pid).cpu_times()[:2]), "mib": peak_mib(pid)}
    note(f"  {code.name}: {sample}")
    _run(code, *SWARMCTL, "sync", "-i", inventory)
    with closing(sqlite3.connect(f"file:{wiped['store']}?mode=ro", uri=True)) as db:
        (found,) = db.execute("SELECT count(*) FROM slots WHERE key LIKE 'values/%'").fetchone()
    check_totals("the number of keys", keys, {wiped["name"]: found})
    return sample


def _run(code: Path, *command: object) -> str:
    return run(*command, cwd=code, env=os.environ | {"PYTHONPATH": str(code)}, timeout=1800)
