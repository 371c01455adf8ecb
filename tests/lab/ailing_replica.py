"""Runs in place of `-m swarmctl.replica`: the release's replica, with troubles that files beside its store bring."""

import os
import runpy
import sqlite3
import sys
import threading
import time
from pathlib import Path

FOLDER = Path(sys.argv[sys.argv.index("--data") + 1], sys.argv[-1])


def wedge():
    """It takes its own store's lock for good, so nothing but its end can cure it."""
    while not (FOLDER / "wedge").exists():
        time.sleep(0.1)
    db = sqlite3.connect(FOLDER / "store.sqlite3", isolation_level=None, timeout=60)
    db.execute("BEGIN IMMEDIATE")
    (FOLDER / "wedge").unlink()
    threading.Event().wait()


def slow_down_pulls():
    """Each page of what it has missed takes 2 s."""
    from swarmctl.protocol.replication.pull import Pulls

    async def ask(pulls, *arguments, real=Pulls._ask, **options):
        await pulls._env.scheduler.sleep(2 * (FOLDER / "slow").exists())
        return await real(pulls, *arguments, **options)

    Pulls._ask = ask


if __name__ == "__main__":
    sys.path[0] = os.getcwd()
    slow_down_pulls()
    threading.Thread(target=wedge, daemon=True).start()
    runpy.run_module("swarmctl.replica", run_name="__main__")
