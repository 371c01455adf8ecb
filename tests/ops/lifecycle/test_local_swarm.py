"""`init`, `up`, `down`, `logs` and `audit`, as a user runs them."""

import os
import shutil
import signal
import socket

import swarmctl
from tests.support.waiting import is_running, wait_for


def done(result):
    return [f"{change['action']} {change['subject']}" for change in result["changes"]]


def test_from_an_empty_folder_to_a_swarm_and_back(cli, tmp_path, swarmctl_home):
    assert "no swarm.yaml in this folder" in cli("logs", status=1).stderr
    cli("init", "--name", "first", "--agents", 3)
    assert "'first' has not been started" in cli("logs", status=1).stderr
    assert "already there" in cli("init", status=2).stderr
    planned = cli("up", "--dry-run", "--json").json
    assert not swarmctl_home.exists()
    assert cli("up", "--json").json["changes"] == planned["changes"]
    with swarmctl.connect(agent="agent-2", inventory=tmp_path / "swarm.yaml") as client:
        assert [member.state for member in client.members()] == ["alive"] * 3
        assert client.put("kept", 1).wait(30)
    assert cli("up", "--json").json["changes"] == []

    assert done(cli("down", "--json").json) == [f"stop replica agent-{number}" for number in (1, 2, 3)]
    cli("up")
    assert cli("get", "kept", "--json").json["value"] == 1
    audit = [entry["text"].partition(":")[0] for entry in cli("audit", "--json").json["entries"]]
    assert audit == ["up", "down", "up"]

    pids = [replica["pid"] for replica in cli("status", "--json", status=(0, 3)).json["replicas"]]
    assert "--yes" in cli("down", "--purge", status=2).stderr
    assert all(map(is_running, pids))
    cli("down", "--purge", "--yes")
    wait_for(lambda: not any(map(is_running, pids)))
    assert [path for path in swarmctl_home.rglob("*") if path.is_file()] == []


def test_the_built_in_swarm_keeps_the_size_that_it_was_given(cli):
    assert cli("up", "--agents", 2, "--json").json["agents"] == 2
    again = cli("up", "--json").json
    assert (again["agents"], again["changes"]) == (2, [])


def test_init_checks_its_arguments_before_it_writes(cli, tmp_path):
    assert "same machine" in cli("init", "root@203.0.113.1", "me@203.0.113.1", status=2).stderr
    assert not (tmp_path / "swarm.yaml").exists()
    cli("init", "null=root@203.0.113.1:2222", "[2001:db8::1]")
    assert "Set agents.count" in cli("up", "--agents", 3, status=2).stderr


def test_up_mends_a_dead_replica_a_taken_port_and_a_wiped_server(swarm):
    swarm.connect().put("kept", 1, w="all")
    before, untouched = swarm.config, swarm.pid("agent-1")
    swarm.kill("agent-2", "agent-3")
    shutil.rmtree(swarm.server_dir("s3"))
    with socket.create_server(("127.0.0.1", before.by_name["agent-2"].port)):
        swarm.up()
    assert swarm.pid("agent-1") == untouched
    assert [old.port == new.port for old, new in zip(before.members, swarm.config.members, strict=True)] == [
        True,
        False,
        True,
    ]
    assert swarm.connect("agent-3").get("kept").value == 1
    assert swarm.connect("agent-1").put("after", 1, w="all").wait(30)
    assert swarm.up().changes == ()


def test_a_lost_secret_is_replaced(swarm):
    for server in ("s1", "s2", "s3"):
        (swarm.config_dir(server) / "secret").unlink()
    swarm.up()
    assert swarm.connect().put("key", 1, w="all").wait(30)


def test_a_second_up_is_kept_out_and_ctrl_c_ends_the_first_and_its_setup(make_swarm, tmp_path):
    note = tmp_path / "pid"
    setup = f"[ -e {note} ] || {{ echo $$ > {note}; exec sleep 600; }}"
    swarm = make_swarm({"count": 2, "command": ["true"], "setup": setup}, up=False)
    first = swarm.cli.spawn("up")
    setup_pid = int(wait_for(lambda: note.exists() and note.read_text(), "setup to begin"))
    assert f"pid {first.pid}" in swarm.cli("up", status=1).stderr
    first.send_signal(signal.SIGINT)
    assert first.wait(30) == 130
    wait_for(lambda: not is_running(setup_pid), "setup to end")
    assert "start agent agent-1" in done(swarm.json("up"))


def test_a_hung_replica_is_cured_by_restart(swarm):
    hung, others = swarm.pid("agent-2"), [swarm.pid("agent-1"), swarm.pid("agent-3")]
    os.kill(hung, signal.SIGSTOP)
    assert "Did you mean 'agent-2'?" in swarm.cli("restart", "agnet-2", status=2).stderr
    assert done(swarm.json("restart", "agent-2")) == ["restart replica agent-2"]
    assert swarm.pid("agent-2") not in (hung, None)
    assert [swarm.pid("agent-1"), swarm.pid("agent-3")] == others
