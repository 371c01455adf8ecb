"""Agents that `up` starts, on a real local swarm."""

import json
import stat
import sys

import pytest

from swarmctl.fleet.apply.rollout import RolledBack
from swarmctl.model.errors import SwarmError
from tests.support.waiting import is_running, wait_for

WORKER = """\
import os, signal, sys
import swarmctl, h11

signal.signal(signal.SIGTERM, lambda *_: sys.exit())
with swarmctl.connect() as swarm:
    try:
        facts = {"version": 1, "prefix": sys.prefix, "h11": h11.__file__, "gpu": os.environ.get("GPU")}
        swarm.put("hello", {**facts, "key": os.environ.get("API_KEY")}, own=True)
        print("hello from", swarm.agent, os.environ.get("API_KEY"))
        signal.pause()
    finally:
        swarm.incr("goodbyes")
"""


@pytest.fixture
def project(make_swarm):
    def project(servers=2, **agents):
        fields = {"count": 2, "command": [sys.executable, "worker.py"], "source": ".", "probation": "100ms"}
        swarm = make_swarm({**fields, **agents}, servers, up=False)
        swarm.link_release(swarm.home.parent / "releases")
        (swarm.path.parent / "worker.py").write_text(WORKER)
        return swarm

    return project


def greetings(swarm, count=2, version=1):
    client = swarm.connect()

    def all_there():
        rows = client.get("hello").rows
        return rows if [row["version"] for row in rows.values()] == [version] * count else None

    return wait_for(all_there, "the agents' greetings")


def agent_pids(swarm):
    reports = (json.loads(path.read_text()) for path in swarm.home.glob("run/*/*/agents.json"))
    return {name: agent["pid"] for report in reports for name, agent in report["agents"].items()}


def test_agents_run_in_their_own_environment_with_secrets_that_are_never_shown(project):
    setup = f"{sys.executable} -m venv --without-pip .venv"
    servers = {"s1": {"ssh": "local", "env": {"GPU": 7}}, "s2": "local"}
    swarm = project(servers, command=[".venv/bin/python", "worker.py"], setup=setup, env_file=".env", env={"GPU": 0})
    (swarm.path.parent / ".env").write_text("API_KEY=sk-very-secret\n")
    shown = swarm.cli("up", "--dry-run").stdout + swarm.cli("up", "--json").stdout
    rows = greetings(swarm)
    assert [(rows[name]["gpu"], rows[name]["key"]) for name in sorted(rows)] == [
        (gpu, "sk-very-secret") for gpu in "70"
    ]
    assert rows["agent-1"]["prefix"].endswith(".venv")

    wait_for(lambda: "hello from agent-2 [API_KEY]" in swarm.cli("logs", "s2", "--grep", "^hello").stdout)
    assert "sk-very-secret" not in shown + swarm.cli("logs").stdout
    holders = [p for p in swarm.home.glob("swarms/*/servers/*/config/*") if "sk-very-secret" in p.read_text()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in holders] == [0o600] * 4
    assert not list(swarm.home.rglob(".env"))

    pids = agent_pids(swarm)
    swarm.down()
    assert not any(map(is_running, pids.values()))
    swarm.up()
    wait_for(lambda: swarm.connect().get("goodbyes").value == 2, "the writes made during the grace period")


def test_an_agents_own_libraries_come_before_ours(project):
    packages = "$(echo .venv/lib/*/site-packages)"
    setup = f"{sys.executable} -m venv --without-pip .venv; touch {packages}/h11.py"
    swarm = project(1, count=1, command=[".venv/bin/python", "worker.py"], setup=setup)
    swarm.up()
    assert greetings(swarm, 1)["agent-1"]["h11"].endswith("site-packages/h11.py")


def test_a_new_source_restarts_only_agents_and_a_broken_one_is_rolled_back(project):
    swarm = project(replicas="per-server", count=3)
    swarm.up()
    greetings(swarm, 3)
    replicas, worker = [swarm.pid("s1"), swarm.pid("s2")], swarm.path.parent / "worker.py"
    worker.write_text(WORKER.replace('"version": 1', '"version": 2'))
    swarm.up()
    assert sorted(greetings(swarm, 3, version=2)) == ["agent-1", "agent-2", "agent-3"]
    assert [swarm.pid("s1"), swarm.pid("s2")] == replicas

    good, fields, before = worker.read_text(), {"count": 3, "replicas": "per-server", "source": "."}, agent_pids(swarm)
    worker.write_text("import no_such_module")
    swarm.edit(agents={**fields, "command": [sys.executable, "worker.py"], "setup": "echo no luck; exit 4"})
    with pytest.raises(SwarmError, match=r"(?s)setup failed with exit status 4.*no luck"):
        swarm.up()
    assert agent_pids(swarm) == before

    swarm.edit(agents={**fields, "command": [sys.executable, "worker.py"], "probation": "1m"})
    with pytest.raises(RolledBack, match=r"(?s)failed on s1.*No module named 'no_such_module'"):
        swarm.up()
    after = agent_pids(swarm)
    assert after["agent-2"] == before["agent-2"] and is_running(after["agent-1"])
    worker.write_text(good)
    swarm.edit(agents={**fields, "command": [sys.executable, "worker.py"], "probation": "100ms"})
    assert swarm.up().changes == ()


def test_a_crash_loop_is_reported_by_up_and_status(project):
    swarm = project(1, count=1, command="echo out of luck; exit 9", probation="1m")
    assert "exit status 9.\n  out of luck" in swarm.cli("up", status=3).stderr
    wait_for(lambda: swarm.up().unwell, "a crash loop")
    status = swarm.json("status", status=3)
    assert (status["healthy"], status["agents"][0]["state"]) == (False, "crash-loop")


def test_logs_follow_prints_each_line_once_and_as_text(project, tmp_path):
    script = f"echo early; until [ -e {tmp_path}/go ]; do sleep 0.05; done; printf 'late \\033]0;x\\007\\n'; sleep 600"
    swarm = project(command=script)
    swarm.up()
    with (tmp_path / "out").open("w") as out:
        following = swarm.cli.spawn("logs", "-f", "--only", "agents", "--grep", "early|late", stdout=out)
    wait_for(lambda: (tmp_path / "out").read_text().count("early") == 2)
    (tmp_path / "go").touch()
    wait_for(lambda: (tmp_path / "out").read_text().count("late") == 2)
    following.terminate()
    assert following.wait(30) == 143
    texts = [line.split(maxsplit=3)[3] for line in (tmp_path / "out").read_text().splitlines()]
    assert texts == ["early", "early", r"late \x1b]0;x\x07", r"late \x1b]0;x\x07"]


def test_agents_follow_their_swarm_through_a_restart_a_rotation_and_a_move(project):
    swarm = project(count=3, servers=3)
    swarm.up()
    greetings(swarm, 3)
    before, replica = agent_pids(swarm), swarm.pid("agent-2")
    swarm.cli("restart", "agent-2", "--only", "agents")
    assert [name for name, pid in agent_pids(swarm).items() if pid != before[name]] == ["agent-2"]
    assert swarm.pid("agent-2") == replica

    launch = swarm.config_dir("s1") / "launch.json"
    token = json.loads(launch.read_text())["seats"]["agent-1"]["token"]
    swarm.cli("rotate-secret")
    assert token not in launch.read_text()
    assert swarm.up().changes == ()

    before = agent_pids(swarm)
    swarm.cli("exec", "agent-2", "--", "sh", "-c", "echo mine > notes")
    swarm.edit(servers=["s1", "s4"], agents=2)
    assert "set aside the folder of agent-2" in swarm.cli("up", status=2).stderr
    swarm.up()
    assert kept_notes(swarm, "s2") == ["mine\n"] and not swarm.server_dir("s3").exists()
    after = agent_pids(swarm)
    assert sorted(after) == ["agent-1", "agent-2"] and after["agent-1"] == before["agent-1"]
    assert not is_running(before["agent-2"]) and not is_running(before["agent-3"])


def kept_notes(swarm, server):
    return [path.read_text() for path in swarm.server_dir(server).glob("data/_moved/*/work/notes")]


@pytest.mark.parametrize(("replicas", "is_stopped"), [("per-agent", False), ("per-server", True)])
def test_an_agent_is_moved_only_with_a_yes_and_its_folder_is_kept(project, replicas, is_stopped):
    swarm = project(servers=1, replicas=replicas)
    swarm.up()
    swarm.cli("exec", "agent-2", "--", "sh", "-c", "echo mine > notes")
    swarm.edit(servers=2)
    swarm.up()
    if is_stopped:
        swarm.cli("stop", "agent")
    question = swarm.cli("up", "--rebalance", status=2).stderr
    assert "set aside the folder of agent-2" in question and "_moved" in question
    assert swarm.config.by_agent["agent-2"].server == "s1"
    swarm.cli("up", "--rebalance", "--yes")
    assert kept_notes(swarm, "s1") == ["mine\n"] and swarm.up().changes == ()


def test_groups_are_named_in_commands_and_the_operator_is_outside_their_scopes(make_swarm):
    script = "import swarmctl, time; s = swarmctl.connect(); s.put(s.agent, open('n').read()); time.sleep(600)"
    groups = {"a": {"count": 1, "write": ["a-*"], "read": ["a-*"]}, "b": {"count": 2, "env": {"OWN_BUILD": 1}}}
    fields = {"command": [sys.executable, "-c", script], "setup": "echo 1 > n", "probation": "100ms"}
    swarm = make_swarm({**fields, "replicas": "per-server", "groups": groups}, 1, up=False)
    assert "confines nothing" in " ".join(swarm.json("up")["notes"])
    wait_for(lambda: len(swarm.json("keys")["keys"]) == 3, "every agent's write")
    swarm.cli("put", "plan", "1")
    assert "a-1 may not write 'plan'" in swarm.cli("put", "plan", "2", "--agent", "a-1", status=1).stderr

    assert "refused to a-1 (1)" in swarm.cli("status").stdout
    status = swarm.json("status", "b")
    assert ([agent["name"] for agent in status["agents"]], status["refusals"]) == (["b-1", "b-2"], {})
    assert {line.split()[1] for line in swarm.cli("logs", "b").stdout.splitlines()} == {"b-1", "b-2"}
    assert [key["key"] for key in swarm.json("contention-report", "--group", "b")["busiest"]] == ["b-1", "b-2"]
    before = agent_pids(swarm)
    swarm.cli("restart", "b")
    assert {name for name, pid in agent_pids(swarm).items() if pid != before[name]} == {"b-1", "b-2"}

    (copy,) = swarm.home.glob("swarms/*/servers/*/data/_agents/builds/*.a/n")
    for _ in range(2):
        (copy.parents[2] / "folders/a-1/work/n").write_text("changed")
        assert [(change.action, change.kind) for change in swarm.up().changes] == [("mend", None), ("restart", "agent")]
        assert (copy.parents[2] / "folders/a-1/work/n").read_text() == "1\n"
    assert swarm.up().changes == ()
