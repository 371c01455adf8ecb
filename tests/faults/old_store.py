"""Makes the store that `test_old_store.py` opens: python -m tests.faults.old_store

Run it once for each new STORE_FORMAT, and keep the older files as they are: later versions must still open them.
"""

import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from swarmctl.model.release import STORE_FORMAT
from swarmctl.model.swarm.config import RollupRule, SwarmConfig
from tests.support.replicas import Replicas
from tests.support.waiting import wait_for

STORES = Path(__file__).with_name("stores")
_CENTURY = 100 * 365 * 86400.0
_RULES = (
    RollupRule("kept", every=3600, window=_CENTURY, by=("model",), measure=("tokens",)),
    RollupRule("pruned", every=3600, window=_CENTURY, measure=("tokens",), keep=0.001),
)
REGISTER = {"text": "é", "bytes": b"\0\xff", "numbers": [1, 1.0, True, None, -(2**63), 2**64 - 1]}


def replicas_in(folder):
    replicas, path = Replicas(folder, _RULES), folder / "config.json"
    path.write_text(replace(SwarmConfig.from_json(path.read_text()), swarm_id="old-store").to_json())
    return replicas


def write_everything(replicas):
    a, b = replicas.connect("a1"), replicas.connect("b1")
    a.put("register", REGISTER)
    a.put("deleted", "gone")
    a.delete("deleted")
    a.incr("counter", 100)
    a.delete("counter")
    a.incr("counter", 3, op_id="indexed")
    for element in ("kept", "discarded"):
        a.add("set", element)
        a.set_field("map", element, 1)
    a.discard("set", "discarded")
    a.delete_field("map", "discarded")
    a.put("sharded", 10)
    a.shard("sharded", "counter")
    a.append("kept", {"model": "hidden", "tokens": 1})
    a.delete("kept")
    wait_for(lambda: a.claim("lease", ttl=3600), "the lease").release()
    replicas.sync()
    for client, tokens in ((a, 5), (b, 7)):
        client.put("siblings", client.agent, context="")
        client.put("rows", tokens, own=True)
        client.incr("sharded", tokens)
        client.append("kept", {"model": "qwen", "tokens": tokens})
        client.append("pruned", {"tokens": tokens})
    b.incr("counter", 4)
    replicas.sync()
    replicas.admin("a", "rollup")
    replicas.sync()

    replicas.stop("b", "c")
    with a.batch() as journalled:
        journalled.incr("counter", 20, op_id="journalled")
        journalled.put("pending", "held by one replica")
    replicas.stop("a")


def main():
    target = STORES / f"format-{STORE_FORMAT}.sqlite3"
    if target.exists():
        sys.exit(f"{target} exists. Raise STORE_FORMAT and migrate, unless no release has written that format.")
    with tempfile.TemporaryDirectory() as folder:
        with replicas_in(Path(folder)) as replicas:
            write_everything(replicas)
        with closing(sqlite3.connect(store := Path(folder, "data/a/store.sqlite3"))) as db:  # closing folds the WAL in
            if db.execute("SELECT 1 FROM slots WHERE key = 'pending'").fetchone():
                sys.exit("The replica indexed its journal before it could be killed. Run this again.")
        shutil.copy(store, target)


if __name__ == "__main__":
    main()
