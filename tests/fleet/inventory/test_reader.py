import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swarmctl.fleet.inventory import BUILT_IN, SshAddress, load_inventory
from swarmctl.fleet.inventory.document import parse_document
from swarmctl.fleet.inventory.durations import format_duration, parse_duration
from swarmctl.fleet.inventory.reader import inventory_from
from swarmctl.model.errors import InvalidInput
from swarmctl.model.swarm.config import RollupRule, ShardRule

ROOT = Path(__file__).parents[3]
FULL = """\
name: rinet
servers:
  fsn-1: root@203.0.113.11    # a comment
  fsn-2: root@203.0.113.12
  fsn-3: {ssh: "deploy@203.0.113.13:2222", endpoint: 203.0.113.13, env: {GPU: 010, CITY: Zürich}}
mesh: {network: 10.77.0.0/24, port: 51820}
agents:
  count: 50
  replicas: per-agent
  command: [python3, worker.py]
  source: ./agent
  env_file: .env
quorum: {write: 3, read: 1, timeout: 500ms}
rollups:
  - {log: "events/*", every: 1m, window: 1h, by: [model], measure: [tokens], keep: 7d}
shards:
  - {key: "run/*/progress", as: counter}
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "swarm.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_inventory(tmp_path / "swarm.yaml")

    return read


def test_every_field(read, tmp_path):
    inventory = read(FULL)
    third = inventory.servers[2]
    assert (third.ssh, third.endpoint) == (SshAddress("203.0.113.13", "deploy", 2222), "203.0.113.13")
    assert third.env == {"GPU": "010", "CITY": "Zürich"}
    assert (inventory.agents.count, inventory.agents.groups[0].command) == (50, ("python3", "worker.py"))
    (group,) = inventory.agents.groups
    assert (group.source, group.env_file) == (tmp_path / "agent", tmp_path / ".env")
    assert (inventory.quorum.write, inventory.quorum.timeout, inventory.is_local) == (3, 0.5, False)
    assert inventory.rollups == (RollupRule("events/*", 60, 3600, ("model",), ("tokens",), 7 * 86400),)
    assert inventory.shards == (ShardRule("run/*/progress", "counter"),)


@pytest.mark.parametrize(
    "saved",
    [
        FULL.replace("\n", "\r\n").encode("utf-8-sig"),
        FULL.encode("utf-16"),
        f"---\n{FULL}---\n",
        FULL.replace("count: 50", 'count: "50"').replace("[model]", "model").replace("7d", "1 week").rstrip(),
        "x-ssh: &third {ssh: 'deploy@203.0.113.13:2222', endpoint: other}\n"
        + FULL.replace('ssh: "deploy@203.0.113.13:2222"', "<<: *third"),
    ],
    ids=["notepad", "powershell", "markers", "spellings", "anchors"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, saved):
    assert read(saved) == read(FULL)


def test_names_stay_as_typed(read):
    names = ["010", "1.10", "1e3", "no", "null"]
    inventory = read("name: off\nagents: {count: 010}\nservers:\n" + "".join(f"  {n}: local\n" for n in names))
    assert (inventory.name, [server.name for server in inventory.servers], inventory.agents.count) == ("off", names, 10)


@pytest.mark.parametrize(
    ("typed", "target"),
    [
        ("my-alias", SshAddress("my-alias")),
        ("ssh://me@host.example:22", SshAddress("host.example", "me", 22)),
        ("root@2001:db8::1", SshAddress("2001:db8::1", "root")),
        ("'[2001:db8::1]:2222'", SshAddress("2001:db8::1", None, 2222)),
    ],
)
def test_ssh_addresses(read, typed, target):
    assert read(FULL.replace("root@203.0.113.11", typed)).servers[0].ssh == target


@pytest.mark.parametrize(
    ("right", "wrong", "line", "words"),
    [
        ("fsn-2:", "fsn-1:", 4, "servers.fsn-1 is given twice, first on line 3"),
        ("root@203.0.113.12", "me@203.0.113.11:22", 4, "same machine as fsn-1"),
        ("root@203.0.113.12", "local", 4, "Make all local, or none"),
        ("root@203.0.113.12", "", 4, "needs an address"),
        ("root@203.0.113.12", "-oProxyCommand=x", 4, "must be [user@]host[:port]"),
        ("root@203.0.113.12", "root@203.0.113.312", 4, "must be [user@]host[:port]"),
        ("fsn-2", "../etc", 4, "a server's name"),
        ("fsn-2", "agent-2", 4, "name of an agent"),
        ("name: rinet", "name: a/b", 1, "name must be"),
        ("name: rinet", "name:\xa0rinet", 1, "no-break space"),
        ("GPU:", "SWARMCTL_AGENT:", 5, "swarmctl sets SWARMCTL_AGENT itself"),
        ("endpoint: 203.0.113.13", "endpoint: 203.0.113.13:51820", 5, "mesh.port"),
        ("10.77.0.0/24", "8.8.8.0/24", 6, "private network"),
        ("10.77.0.0/24", "10.77.0.0/30", 6, "too small"),
        ("  count: 50\n", "", 7, "agents.count is missing"),
        ("count:", "cuont:", 8, "Did you mean 'count'?"),
        ("count: 50", "count: 1e9", 8, "from 1 to 1000"),
        ("  count: 50", "\tcount: 50", 8, "Use spaces"),
        ("per-agent", "per_server", 9, "Did you mean 'per-server'?"),
        ("  command: [python3, worker.py]\n", "", 10, "does nothing without agents.command"),
        ("write: 3", "write: 51", 13, "number of replicas is 50"),
        ("write: 3", "write:3", 13, "after its colon"),
        ("500ms", "500", 13, "a number and a unit"),
        ("7d", "1M", 15, "a number and a unit"),
        ('"events/*"', "*events", 15, "put quotes"),
        ("keep: 7d}\n", "keep: 7d}\n---\nname: other\n", 17, "second document"),
        ("mesh: {", "mesh: &loop {<<: *loop, ", 6, "merges itself"),
    ],
)
def test_a_mistake_is_refused_with_its_line(read, right, wrong, line, words):
    with pytest.raises(InvalidInput, match=f"swarm.yaml, line {line}: .*{re.escape(words)}"):
        read(FULL.replace(right, wrong))


@pytest.mark.parametrize(
    ("content", "words"),
    [("# nothing\n", "is empty"), ("- " * 3000, "too deeply"), ("#" * 300_000, "over 256 KiB"), (b"\xfc", "UTF-8")],
    ids=["empty", "deep", "huge", "latin-1"],
)
def test_a_file_that_is_no_inventory(read, content, words):
    with pytest.raises(InvalidInput, match=words):
        read(content)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(FULL)), st.integers(0, 12), st.text("\n \t:-[]{},&*!|>'\"#%@\\?<~0aU\x00\x85é", max_size=5))
def test_no_edit_gets_anything_but_an_inventory_or_a_refusal(start, length, typed):
    try:
        text = FULL[:start] + typed + FULL[start + length :]
        assert inventory_from(parse_document(text, "swarm.yaml"), Path("swarm.yaml")).servers
    except InvalidInput as error:
        assert str(error).startswith("swarm.yaml")


def test_which_file_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_inventory() is BUILT_IN
    Path("swarm.yml").write_text(FULL)
    with pytest.raises(InvalidInput, match="Rename it"):
        load_inventory()
    Path("swarm.yml").rename("swarm.yaml")
    assert load_inventory().name == "rinet"
    monkeypatch.setenv("SWARMCTL_INVENTORY", "missing.yaml")
    with pytest.raises(InvalidInput, match=r"Can't read the inventory missing\.yaml"):
        load_inventory()
    assert load_inventory(ROOT / "inventory/local.yaml").agents.count == 50


@pytest.mark.parametrize(("text", "seconds"), [("500ms", 0.5), ("90s", 90), ("90m", 5400), ("7d", 604800)])
def test_durations_go_both_ways(text, seconds):
    assert (parse_duration(text), format_duration(seconds)) == (seconds, text)
