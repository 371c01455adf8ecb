"""Runs `writers.py` while a test does its worst, then holds the swarm to the ledger."""

import json
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from tests.lab.hosts import wait_for

PAUSE_SECONDS = 0.15
"""Between an agent's writes. On fifty replicas, more would take a core from the command that is under test."""

READER = """
import json, sys, swarmctl
with swarmctl.connect(agent=sys.argv[1], inventory="swarm.yaml") as swarm:
    print(json.dumps({read.key: read.value for read in swarm.scan(sys.argv[2])}))
"""
SYNCED_READER = """
import asyncio, json, pathlib, sys
from swarmctl.fleet.access import open_swarm
from swarmctl.fleet.inventory import load_inventory
from swarmctl.ops.sync import sync_swarm
async def read():
    async with open_swarm(load_inventory(pathlib.Path("swarm.yaml"))) as swarm:
        report = await sync_swarm(swarm)
        assert report.converged and not report.unreachable, report
        return {read.key: read.value async for read in (await swarm.client(sys.argv[1])).scan(sys.argv[2])}
print(json.dumps(asyncio.run(read())))
"""
"""As `swarmctl sync` and then the other, with one login to each server."""


def content(operator, agent, prefix=""):
    return json.loads(operator.python(READER, agent, prefix))


class Load:
    def __init__(self, operator, name, agents, pause=PAUSE_SECONDS, **variables):
        self.operator, self.name, self.agents = operator, name, agents
        self._pause, self._variables = pause, variables
        self.ledger = operator.folder / f"{name}.jsonl"

    def __enter__(self):
        self.ledger.touch()
        script = [sys.executable, Path(__file__).with_name("writers.py")]
        self._writers = self.operator.spawn(*script, self.ledger, self._pause, *self.agents, **self._variables)
        try:
            self.wait_for_writes()
        except BaseException:
            self._writers.kill()
            raise
        return self

    def __exit__(self, failure, *_):
        if not self._writers.stdin.closed:
            self.stop(failure)

    def stop(self, failure=None):
        try:
            _, complaints = self._writers.communicate(timeout=1 if failure else 90)
            assert failure or (self._writers.returncode, complaints) == (0, "")
        except Exception:
            self._writers.kill()
            self._writers.wait()
            if not failure:
                raise

    def entries(self):
        return [json.loads(line) for line in self.ledger.read_text().split("\n")[:-1]]

    def wait_for_writes(self, agents=None, committed=True, each=4):
        """Until each agent has had that many more writes acknowledged as committed, or as pending."""
        start = len(self.entries())

        def enough():
            assert self._writers.poll() is None, self._writers.stderr.read()
            seen = Counter(entry["agent"] for entry in self.entries()[start:] if entry.get("committed") is committed)
            return all(seen[agent] >= each for agent in agents or self.agents)

        wait_for(enough, f"{'committed' if committed else 'pending'} writes by {agents or self.agents}")

    def assert_kept(self, reader, lost_agents=()):
        """Every acknowledged write is there, once. The pending writes of agents on a destroyed server may not be."""
        held, entries = json.loads(self.operator.python(SYNCED_READER, reader, f"{self.name}/")), self.entries()
        owed = [e for e in entries if "key" in e and (e["committed"] or e["agent"] not in lost_agents)]
        puts = {entry["key"]: int(entry["key"].rpartition("/")[2]) for entry in owed if entry["kind"] == "put"}
        assert {key: held.get(key) for key in puts} == puts
        for agent in self.agents:
            least = sum(entry["agent"] == agent and entry["kind"] == "incr" for entry in owed)
            most = sum(entry["agent"] == agent and entry["kind"].endswith("incr") for entry in entries)
            assert 0 < least <= held[f"{self.name}/{agent}/count"] <= most, agent


@contextmanager
def under_load(operator, name, agents=("agent-1", "agent-2", "agent-3")):
    """Agents write throughout, and still can at the end, when none of it may be lost."""
    with Load(operator, name, list(agents), pause=0.4) as load:
        yield load
        load.wait_for_writes()
    load.assert_kept(agents[-1])
