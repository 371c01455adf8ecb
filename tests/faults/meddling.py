"""Looking at a real swarm from outside, and doing to it what its own code never would."""

import asyncio
import sqlite3
import sys
from contextlib import closing, contextmanager
from pathlib import Path

from swarmctl.model.encoding.packing import unpack
from swarmctl.model.limits import KIB
from swarmctl.model.slots.history import lasting
from swarmctl.model.slots.slot import slot_from_wire
from swarmctl.ops.sync import sync_swarm
from tests.support.waiting import wait_for


def sync(swarm, deep=False):
    async def run():
        async with swarm.open() as access:
            return await sync_swarm(access, deep=deep)

    return asyncio.run(run())


def status(swarm, name):
    return swarm.admin(name, "status")


def settle(swarm):
    """Sync, and insist that every store's file then holds the same rows."""
    wait_for(lambda: all(status(swarm, name).synced for name in swarm.config.by_name), "every replica to be synced")
    report = sync(swarm)
    assert report.converged, report.causes
    first, *others = [rows_of(status(swarm, name)) for name in swarm.config.by_name]
    assert all(rows == first for rows in others)
    return report


def check_ledger(swarm, ledger):
    ledger.stop()
    report = settle(swarm)
    ledger.check(swarm.connect())
    return report


def rows_of(replica):
    # By way of /proc, which also reaches a store in another mount namespace.
    path = Path(f"/proc/{replica.pid}/root{replica.store}")
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as db:
        rows = db.execute("SELECT key, slot, body FROM slots ORDER BY key, slot").fetchall()
    # Without history, which each replica collects in its own time.
    return [(key, at, kept) for key, at, body in rows if (kept := lasting(at, slot_from_wire(unpack(body))))]


def run_sql(path, script):
    with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as db:
        db.executescript(f"BEGIN IMMEDIATE; {script}; COMMIT")


@contextmanager
def locked(store):
    """As by someone who left a transaction open in the sqlite3 shell. The replica stays alive, and stores nothing."""
    with closing(sqlite3.connect(store, timeout=30, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


def log_of(swarm, name):
    return (swarm.data_dir(name) / "replica.log").read_text()


def replica_command(swarm, name):
    """Runs it in the foreground, as systemd does."""
    folders = {
        "config": swarm.config_dir(name),
        "data": swarm.data_dir(name).parent,
        "runtime": swarm.runtime_dir(name),
    }
    return [
        sys.executable,
        "-m",
        "swarmctl.replica",
        *(part for o, p in folders.items() for part in (f"--{o}", p)),
        name,
    ]


def memory(pid, field="VmHWM"):
    """In bytes; by default the most that the process has held since `forget_peak`."""
    return KIB * int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0])


def forget_peak(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return memory(pid)
