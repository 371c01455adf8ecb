"""The example's inventory and worker made ready for a test, local or in the lab, and what must be true afterwards."""

import json
import math
import re
import shutil
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import yaml

EXAMPLES = Path(__file__).parents[2] / "examples"
LEASE_LINES = ("logs", "--only", "agents", "--grep", "OUT lease ", "-n", "100000")


def inventory_fields(folder, count, url, lease_seconds=4):
    """`agents` and `rollups`, for an inventory in `folder`."""
    shutil.copytree(EXAMPLES / "worker", folder / "worker", dirs_exist_ok=True)
    shutil.copy(Path(__file__).with_name("observed_worker.py"), folder / "worker")
    example = yaml.safe_load((EXAMPLES / "swarm.yaml").read_text())
    agents = example["agents"] | {"count": count, "command": ["python3", "observed_worker.py"], "probation": "100ms"}
    agents["env"] |= {"OPENAI_BASE_URL": url, "LEASE_SECONDS": lease_seconds, "REQUESTS_PER_MINUTE": 100_000}
    return {"agents": agents, "rollups": [rule | {"every": "2s"} for rule in example["rollups"]]}


def prompt(number):
    return f"task {number}" + " word" * (number % 7)


def put_tasks(path, numbers):
    """The command that puts them. They get many attempts, as the tests kill many workers."""
    path.write_text("".join(json.dumps({"id": n, "prompt": prompt(n)}) + "\n" for n in numbers))
    return "queue", "put", "prompts", "--file", str(path), "--id-from", "id", "--max-attempts", "50"


def leases_in(log, killed):
    """By key: each lease's token, and from when to when its holder was entitled to act."""
    starts, ends, releases = {}, {}, {}
    for event, key, token, pid, now, until in re.findall(r"lease (\w+) (\S+) (\d+) (\S+) (\S+) ([\d.]+)", log):
        lease = (key, int(token), pid)
        if event == "released":
            releases.setdefault(lease, float(now))
        elif float(until) > float(now):
            starts[lease] = min(float(now), starts.get(lease, float(now)))
            ends[lease] = max(min(float(until), killed.get(pid, math.inf)), ends.get(lease, 0))
    by_key = defaultdict(list)
    for lease, start in sorted(starts.items()):
        by_key[lease[0]].append((lease[1], start, min(ends[lease], releases.get(lease, ends[lease]))))
    return by_key


def assert_done(count, export, rollup, log, killed):
    """From the output of `export`, `rollup --json` and LEASE_LINES, and when each SERVER/PID was killed."""
    lines = [json.loads(line) for line in export.splitlines()]
    held = {line["key"]: line["value"] for line in lines if "key" in line}
    assert not [line for line in lines if line.get("state") == "dead"]
    assert [held[f"results/{n}"]["answer"] for n in range(count)] == [prompt(n).upper() for n in range(count)]

    leases = leases_in(log, killed)
    for key in (f"tasks/{n}" for n in range(count)):
        assert leases[key], f"{key} was done without a lease: {re.findall(f'.* {key} .*', log)}"
    for key, its in leases.items():
        for (token, _, end), (next_token, next_start, _) in pairwise(its):
            assert token < next_token and end <= next_start, f"two leases on {key} overlapped: {its}"

    [events] = rollup["logs"]
    assert sum(row["measures"]["tokens"]["sum"] for row in events["rows"]) == held["tokens"]
    assert sum(row["count"] for row in events["rows"]) == len(held["events/llm"]) == count
    assert held["spent"] >= held["tokens"] == sum(2 * len(prompt(n).split()) for n in range(count))
    return leases
