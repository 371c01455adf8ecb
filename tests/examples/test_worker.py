import asyncio
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from tests.examples.workload import EXAMPLES, LEASE_LINES, assert_done, inventory_fields, put_tasks
from tests.support.sizes import AGENTS
from tests.support.waiting import wait_for

TASKS = 20 * AGENTS


@pytest.fixture
def model_url():
    command = [sys.executable, EXAMPLES / "stand_in.py", "--port", "0", "--seconds", "0.3"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()
        server.kill()


def kill_workers(swarm, count, killed):
    async def states():
        async with swarm.open() as access:
            return await access.agent_states()

    for agent in random.sample([agent for agent in asyncio.run(states()) if agent.state == "running"], count):
        killed[f"{agent.server}/{agent.pid}"] = time.monotonic()
        with suppress(ProcessLookupError):
            os.killpg(os.getpgid(agent.pid), signal.SIGKILL)


@pytest.mark.saturating
@pytest.mark.sized
def test_the_workers_finish_every_task_through_kills_and_a_partition(make_swarm, model_url, tmp_path):
    swarm = make_swarm(AGENTS, up=False)
    fields = inventory_fields(swarm.path.parent, AGENTS, model_url)
    fields["agents"]["command"][0] = sys.executable
    swarm.edit(**fields)
    swarm.up()
    client = swarm.connect(swarm.config.by_server["s1"][0].agents[0])
    importing = swarm.cli.spawn(*put_tasks(tmp_path / "tasks.jsonl", range(TASKS)))

    def finish(more):
        goal = min(TASKS, len(client.keys("results/")) + more)
        wait_for(lambda: len(client.keys("results/")) >= goal, f"{goal} results", timeout=300)
        return goal

    killed = {}
    finish(AGENTS)
    kill_workers(swarm, AGENTS // 5, killed)
    finish(AGENTS)
    swarm.cut("s3")
    kill_workers(swarm, AGENTS // 5, killed)
    assert finish(3 * AGENTS) < TASKS, "the partition came too late to matter"
    swarm.cut()
    kill_workers(swarm, AGENTS // 5, killed)
    finish(TASKS)
    assert importing.wait() in (0, 3)

    swarm.edit(agents=fields["agents"] | {"command": "exec sleep 3600"})  # so that the figures stand still
    swarm.up()
    export, rollup = swarm.cli("export").stdout, swarm.json("rollup")
    leases = assert_done(TASKS, export, rollup, swarm.cli(*LEASE_LINES).stdout, killed)
    assert any(len(its) > 1 for its in leases.values()), "no task ever changed hands"


def test_the_readmes_commands_run(cli, model_url, tmp_path):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    inventory = tmp_path / "swarm.yaml"
    inventory.write_text(inventory.read_text().replace("http://127.0.0.1:8000/v1", model_url))
    printed = {}
    for line in re.findall("^swarmctl (.*)", (EXAMPLES / "README.md").read_text(), re.MULTILINE):
        words = shlex.split(line, comments=True)
        if words[0] == "watch":
            wait_for(lambda: len(cli("keys", "results/", "--json").json["keys"]) == 4, "four results", timeout=120)
            cli("queue", "put", "prompts", '{"prompt": [1]}')
            [dead] = wait_for(
                lambda: cli("queue", "show", "prompts", "--state", "dead", "--json").json["tasks"], "a dead task"
            )
            assert "content must be a string" in dead["error"] and dead["attempts"] == 1
        else:
            printed[words[0]] = cli(*words).stdout
    assert printed["get"].strip() == "40"
    assert "Qwen/Qwen3-8B" in printed["rollup"] and re.search("finished|working_on", printed["inspect"])


def test_the_check_notices_leases_that_overlap():
    export = '{"key": "results/0", "value": {"answer": "TASK 0"}}'
    log = "lease held tasks/0 1 100 5.0 9.0\nlease held tasks/0 2 101 8.9 12.9\n"
    with pytest.raises(AssertionError, match="overlapped"):
        assert_done(1, export, {}, log, {})
