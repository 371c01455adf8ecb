from pathlib import Path

import pytest

from swarmctl.fleet.inventory.document import parse_document
from swarmctl.fleet.inventory.reader import inventory_from
from swarmctl.model.errors import InvalidInput
from swarmctl.model.swarm.groups import ResourceLimits
from swarmctl.model.swarm.scopes import Scope

TEXT = """\
name: rinet
servers: {fsn-1: local, fsn-2: local}
agents:
  source: ./agent
  env_file: .env
  env: {MODEL: qwen, CUDA_VISIBLE_DEVICES: 1}
  packages: [python3-venv]
  limits: {memory: 2G, cpu: 1, tasks: 512}
  groups:
    planner: {count: 2, command: [python3, plan.py], servers: [fsn-1], env: {CUDA_VISIBLE_DEVICES: 0}}
    worker:
      count: 48
      command: [python3, work.py]
      env_file: []
      limits: {memory: 1.5 GiB}
      write: ["results/*", "events/*"]
      read: []
"""


def read(text):
    return inventory_from(parse_document(text, "swarm.yaml"), Path("/desk/swarm.yaml")).agents


def test_a_group_has_its_own_fields_and_the_defaults_for_the_rest():
    agents = read(TEXT)
    planner, worker = agents.groups
    assert (agents.count, planner.servers, worker.servers) == (50, ("fsn-1",), ())
    assert (
        (planner.source, planner.packages)
        == (worker.source, worker.packages)
        == (Path("/desk/agent"), ("python3-venv",))
    )
    assert (planner.env_file, worker.env_file) == (Path("/desk/.env"), None)
    assert planner.env == {"MODEL": "qwen", "CUDA_VISIBLE_DEVICES": "0"}
    assert (planner.limits, worker.limits) == (ResourceLimits(2 << 30, 1, 512), ResourceLimits(3 << 29, 1, 512))
    assert (planner.scope, worker.scope) == (Scope(), Scope((), ("events/*", "results/*")))


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("  groups:", "  count: 3\n  groups:", 9, "exclude each other"),
        ("count: 2, ", "", 10, "agents.groups.planner.count is missing"),
        ("count: 48", "count: 999", 9, "add up to between 1 and 1000"),
        ("planner:", "Planner:", 10, "a small letter"),
        ("planner:", "gpt-4:", 10, "Call the group gpt4"),
        ("fsn-2: local", "worker: local", 2, "the name of a group"),
        ("fsn-2: local", "worker-7: local", 2, "the name of an agent"),
        ("[fsn-1]", "[fsn1]", 10, "Did you mean 'fsn-1'"),
        ("read: []", "read:", 17, "is blank. Write [] for no keys"),
        ("read: []", "read: a/*, b/*", 17, "needs brackets"),
        ("write:", "wirte:", 16, "Did you mean 'write'"),
        ("memory: 2G", "memory: 2048", 8, "like 512M or 2G"),
        ("cpu: 1", "cpu: 50%", 8, "a number of cores"),
        ("[python3-venv]", "[openssh-server-]", 7, "Debian packages' names"),
        ("[python3-venv]", "python3-venv git", 7, "as in [git, ffmpeg]"),
        ("      command: [python3, work.py]\n", "", 13, "does nothing without agents.groups.worker.command"),
    ],
)
def test_a_mistake_is_refused_with_its_line(old, new, line, words):
    with pytest.raises(InvalidInput) as refusal:
        read(TEXT.replace(old, new))
    assert f"line {line}:" in str(refusal.value) and words in str(refusal.value)
