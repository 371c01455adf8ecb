"""status, inspect and sync, on swarms with something wrong."""

import os
import re
import shlex
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from swarmctl.fleet.local.daemons import holder_of
from tests.support.cures import await_health, cure_for, follow
from tests.support.waiting import wait_for

BUSY_CHILD = """
import os, time
if os.fork():
    os.wait()
held = b"x" * (64 << 20)
while True:
    sum(range(50_000))
    time.sleep(0.01)
"""


def status_once(swarm, condition, what):
    def look():
        outcome = swarm.cli("status", "--json", status=(0, 3))
        assert (outcome.status == 0) == outcome.json["healthy"]
        return outcome.json if condition(outcome.json) else None

    return wait_for(look, what, timeout=90)


def states(status):
    return [replica["state"] for replica in status["replicas"]]


def cures(status):
    return {problem["kind"]: problem["cure"] for problem in status["problems"]}


def test_the_cure_for_a_hung_replica_works(swarm):
    swarm.kill("agent-3", signal=signal.SIGSTOP)
    # It is given up on when its peers do, and not at a timeout.
    status_once(swarm, lambda status: "its peers hear nothing" in status["causes"]["agent-3"], "a verdict")
    follow(swarm.cli, "replica-hung")
    await_health(swarm.cli)


def test_the_cure_for_two_hung_replicas_works(swarm):
    swarm.kill("agent-2", "agent-3", signal=signal.SIGSTOP)
    printed = cures(status_once(swarm, lambda status: "no-majority" in cures(status), "the majority to go"))
    assert printed["no-majority"] == printed["replica-hung"]
    follow(swarm.cli, "no-majority")
    await_health(swarm.cli)


def test_the_cures_for_a_dead_supervisor_and_a_new_server_work(make_swarm):
    swarm = make_swarm({"count": 1, "command": "exec sleep 600", "probation": "100ms"}, servers=1)
    os.kill(holder_of(swarm.runtime_dir("s1") / "_supervisor.lock"), signal.SIGKILL)
    swarm.edit(servers=2)
    status = status_once(swarm, lambda status: "agent-stopped" in cures(status), "the agent to be missed")
    assert cure_for(swarm.cli, "not-added") == cures(status)["agent-stopped"]
    follow(swarm.cli, "agent-stopped", "--yes")
    await_health(swarm.cli)
    assert "not-added" not in str(swarm.json("status", status=(0, 3))["warnings"])


def test_a_queue_of_dead_tasks_is_a_problem_which_either_cure_ends(swarm):
    client = swarm.connect()
    jobs = client.queue(name := "night's jobs")

    def kill_a_task():
        jobs.take(wait=30).fail("no such model", retry=False)
        status = status_once(swarm, lambda status: "dead-tasks" in cures(status), "the dead task")
        assert [(queue["name"], queue["dead"]) for queue in status["queues"]] == [(name, 1)]
        return status["problems"][0]

    jobs.put("work")
    problem = kill_a_task()
    show, drop = re.findall("`(.*?)`", problem["text"])
    assert "no such model" in swarm.cli(*shlex.split(show)[1:]).stdout
    follow(swarm.cli, "dead-tasks")
    await_health(swarm.cli)
    kill_a_task()
    swarm.cli(*shlex.split(drop)[1:], "--yes")
    await_health(swarm.cli)

    client.delete("gone", w="all")
    assert "tombstone" not in swarm.cli("status", status=(0, 3)).stdout


def test_status_and_top_show_what_agents_use_and_how_the_links_are(make_swarm):
    swarm = make_swarm({"count": 1, "command": [sys.executable, "-c", BUSY_CHILD], "probation": "100ms"}, servers=2)

    def is_measured(view):
        [agent] = view["agents"]
        return agent["cpu_cores"] and agent["memory_bytes"] > 64 << 20 and view["links"]

    [link] = status_once(swarm, is_measured, "the figures")["links"]
    assert (link["server"], link["peer"], link["loss"]) == ("s1", "s2", 0) and link["round_trip_seconds"] > 0
    wait_for(lambda: is_measured(swarm.json("top", "--interval", "200ms")), "the same in top")
    for command in (["status"], ["top", "--interval", "200ms"]):
        shown = swarm.cli(*command, status=(0, 3)).stdout
        assert re.search(r"agent-1 .* \d+% +\d+ MiB", shown) and re.search(r"s1 ↔ s2 +0% +[\d.]+ ms", shown), shown


def test_it_says_how_many_servers_can_be_lost_and_remembers_a_kill(swarm):
    status = status_once(swarm, lambda status: status["healthy"], "a healthy swarm")
    assert (status["tolerates"], status["problems"]) == (1, [])
    assert swarm.cli("status").stdout.splitlines()[1].startswith("1 more server can be lost")

    swarm.kill("agent-3")
    status = swarm.json("status", status=3)
    assert (status["tolerates"], cures(status)) == (0, {"replica-down": "swarmctl up"})
    swarm.kill("agent-2", signal=signal.SIGTERM)
    status = swarm.json("status", status=3)
    assert (status["tolerates"], cures(status)["no-majority"]) == (-1, "swarmctl up")

    swarm.up()
    status = status_once(swarm, lambda status: status["healthy"], "the cure to work")
    assert (status["tolerates"], [replica["restarts"] for replica in status["replicas"]]) == (1, [0, 0, 1])
    assert "restarted" in [warning["kind"] for warning in status["warnings"]]
    assert re.search('^swarmctl_restarts_total{.*"agent-3"} 1$', swarm.cli("metrics").stdout, re.MULTILINE)

    swarm.cut("s1")
    assert swarm.json("status", status=3)["tolerates"] == 0


def test_a_deploy_that_was_interrupted_shows(make_swarm):
    swarm = make_swarm({"count": 3, "source": "agent", "command": "exec sleep 600", "probation": "100ms"}, up=False)
    (source := swarm.path.with_name("agent")).mkdir()
    (source / "version").write_text("1")
    swarm.up()
    (source / "version").write_text("2")
    swarm.edit(agents={"count": 3, "source": "agent", "command": "exec sleep 600", "probation": "1m"})
    deploy = swarm.cli.spawn("up", "--yes")
    status_once(swarm, lambda status: "behind" in cures(status), "the first server to change")
    deploy.kill()
    deploy.wait()

    status = swarm.json("status", status=3)
    assert cures(status) == {"unfinished": "swarmctl up", "behind": "swarmctl up"}
    assert len({source for server in status["servers"] for source in server["source"]}) == 2
    metrics = swarm.cli("metrics").stdout
    assert len(set(re.findall('source="(.*?)"', metrics))) == 2
    assert re.search("^swarmctl_change_unfinished.* 1$", metrics, re.MULTILINE)
    swarm.edit(agents={"count": 3, "source": "agent", "command": "exec sleep 600", "probation": "100ms"})
    swarm.up()
    status_once(swarm, lambda status: status["healthy"], "the cure to work")


def test_a_replica_that_is_down_is_named_by_every_command(swarm):
    swarm.connect().append("events", 1, w="all")
    first = status_once(swarm, lambda status: status["healthy"], "a healthy swarm")["replicas"][0]
    assert (first["pid"], first["store"]) == (swarm.pid("agent-1"), str(swarm.store("agent-1")))
    assert first["address"] == swarm.config.members[0].address

    swarm.kill("agent-1", signal=signal.SIGTERM)
    status_once(swarm, lambda status: states(status) == ["left", "alive", "alive"], "agent-1 to have left")
    for command in ("status", "inspect key events", "inspect clocks", "inspect pending", "sync", "rollup"):
        outcome = swarm.cli(*command.split(), "--json", status=3)
        assert outcome.json["unreachable"] == ["agent-1"], command
        assert not outcome.json.get("converged"), command
        assert "agent-1" in outcome.stderr, command
    assert swarm.json("inspect", "members", status=3)["members"][0]["seen_as"] == {"left": 2}

    assert swarm.json("incr", "n", "--write", "2")["agent"] == "agent-2"
    swarm.connect("agent-2").delete("events-of-old", w=2)
    waiting = status_once(swarm, lambda status: status["collection"]["waiting"], "the tombstone to be counted")
    assert waiting["collection"]["held_up_by"] == ["agent-1"]
    assert "held up by agent-1" in swarm.cli("status", status=3).stdout
    # Under another agent's name, a repeat would count again.
    assert "agent-1 is down" in swarm.cli("incr", "n", "--op-id", "once", status=1).stderr


def test_a_replica_that_answers_but_applies_nothing_is_stuck(swarm):
    with closing(sqlite3.connect(swarm.store("agent-3"), isolation_level=None, timeout=30)) as intruder:
        intruder.execute("BEGIN IMMEDIATE")
        swarm.connect().put("k", 1, w=2)
        status_once(swarm, lambda status: states(status) == ["alive", "alive", "stuck"], "agent-3 to be stuck")
    status_once(swarm, lambda status: status["healthy"], "agent-3 to recover")


def test_looking_at_a_partition_changes_nothing(swarm):
    assert "Did you mean 's3'" in swarm.cli("drill", "partition", "s-3", status=2).stderr
    assert "every server" in swarm.cli("drill", "partition", "s1", "s2", "s3", status=2).stderr
    swarm.cli("drill", "partition", "s1")
    swarm.connect("agent-2").put("k", 1, w=2)
    wait_for(lambda: swarm.admin("agent-3", "slots", "k"), "the write to reach its side")

    assert [replica["behind"] for replica in swarm.json("inspect", "clocks")["replicas"]] == [1, 0, 0]
    assert "behind A: lacks the key" in swarm.cli("inspect", "key", "k").stdout
    assert swarm.json("sync", "--dry-run", status=3)["unreachable"] == ["agent-1"]
    shown = swarm.cli("status", status=3).stdout
    assert "drill heal" in shown
    assert "stuck" not in shown
    assert swarm.admin("agent-1", "slots", "k") == {}

    swarm.cli("drill", "heal")
    assert swarm.json("sync")["converged"]
    assert swarm.connect("agent-1").get("k").value == 1


def test_a_drill_is_refused_on_real_servers(cli, tmp_path):
    (tmp_path / "swarm.yaml").write_text("name: real\nservers: {a: 'root@127.0.0.1:1'}\nagents: {count: 1}\n")
    assert "local swarms" in cli("drill", "partition", "a", status=2).stderr


def test_agents_are_shown_apart_and_a_crash_loop_is_unhealthy(make_swarm):
    swarm = make_swarm({"count": 1, "command": [sys.executable, "-c", "raise SystemExit(7)"]}, servers=1)
    status = status_once(swarm, lambda status: status["agents"][0]["state"] == "crash-loop", "a crash loop")
    assert (status["healthy"], states(status)) == (False, ["alive"])
    assert "swarmctl logs agent-1" in swarm.cli("status", status=3).stdout
    assert re.search('^swarmctl_agent_up{.*"agent-1"} 0$', swarm.cli("metrics").stdout, re.MULTILINE)


def test_an_agent_that_has_finished_is_counted_and_healthy(make_swarm):
    swarm = make_swarm({"count": 1, "command": "true"}, servers=1)
    status_once(swarm, lambda status: status["agents"][0]["state"] == "finished", "the agent to finish")
    assert "is healthy: 1 of 1 replica up, 0 of 1 agent running, 1 finished." in swarm.cli("status").stdout


def test_a_server_that_up_skipped_is_behind_until_the_next(swarm):
    swarm.kill("agent-3")
    swarm.edit(rollups=[{"log": "events"}])
    swarm.cli("up", "--skip", "s3", "--yes", status=(0, 3))
    status = swarm.json("status", status=3)
    assert [server["behind"] for server in status["servers"]] == [[], [], ["skipped"]]
    assert (status["tolerates"], cures(status)["behind"]) == (0, "swarmctl up")
    follow(swarm.cli, "behind")
    await_health(swarm.cli)


def test_a_server_whose_clock_is_off_is_named(swarm):
    if not (library := next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)):
        pytest.skip("needs libfaketime")

    def restart(name, offset):
        faked = {"LD_PRELOAD": str(library), "FAKETIME": offset}
        faked |= {"FAKETIME_DONT_FAKE_MONOTONIC": "1", "FAKETIME_FORCE_MONOTONIC_FIX": "0"}
        # Only for the processes that the command starts, since `time.sleep` fails under this library.
        program = f"import os, runpy; os.environ.update({faked}); runpy.run_module('swarmctl', run_name='__main__')"
        command = swarm.cli.spawn("restart", name, program=("-c", program))
        _, errors = command.communicate(timeout=120)
        assert command.returncode == 0, errors

    restart("s2", "+30d")
    [problem] = status_once(swarm, lambda status: list(cures(status)) == ["clock-off"], "s2 to be named")["problems"]
    assert problem["text"].startswith("The clock of s2 is 30 d fast.")
    offsets = re.findall("^swarmctl_clock_offset_seconds.* (.*)$", swarm.cli("metrics").stdout, re.MULTILINE)
    assert [round(float(seconds) / 86400) for seconds in offsets] == [0, 30, 0]
    restart("s3", "-1h")
    status_once(swarm, lambda status: "clocks-disagree" in cures(status), "the dispute to show")
