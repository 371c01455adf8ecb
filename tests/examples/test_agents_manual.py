"""The examples in docs/agents.md and docs/transactions.md, run in order as one launched agent."""

import inspect
import re
from pathlib import Path

import yaml

import swarmctl
from tests.support.waiting import wait_for

MANUAL = "".join((Path(__file__).parents[2] / f"docs/{page}.md").read_text() for page in ("agents", "transactions"))


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", MANUAL, re.DOTALL)


def test_the_examples_run(make_swarm):
    inventory = yaml.safe_load(blocks("yaml")[0])
    swarm = make_swarm(inventory["agents"] | {"count": 1}, inventory["servers"], up=False)
    (source := swarm.path.with_name("agent")).mkdir()
    (source / "worker.py").write_text("\n".join(blocks("python")))
    swarm.up()
    log = wait_for(lambda: re.search("finished|Error", text := swarm.cli("logs", "--only", "agents").stdout) and text)
    assert "Error" not in log and "agent-1 sees 512" in log, log
    assert swarm.connect().get("results/42").value == {"answer": 42, "token": 1}


def test_every_method_and_error_is_described():
    methods = [name for name in dir(swarmctl.Swarm) if not name.startswith("_")]
    errors = [name for name, each in inspect.getmembers(swarmctl, inspect.isclass) if issubclass(each, Exception)]
    assert [name for name in methods + errors if not re.search(rf"[`.]{name}\b", MANUAL)] == []
