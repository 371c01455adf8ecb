from concurrent.futures import ThreadPoolExecutor

import pytest

import swarmctl
from tests.support.waiting import wait_for


def test_leases_are_listed_and_one_can_be_taken_away(swarm):
    assert "No lease" in swarm.cli("inspect", "claims").stdout
    lease = swarm.connect("agent-2").claim("tasks/41", ttl=600)
    (listed,) = swarm.json("inspect", "claims")["claims"]
    assert (listed["key"], listed["holder"], listed["token"]) == ("tasks/41", "agent-2", lease.token)
    assert 0 < listed["held_seconds"] < 600

    assert "agent-2 can't renew" in swarm.cli("release", "tasks/41").stdout
    assert "taken away" in swarm.cli("inspect", "claims").stdout
    assert swarm.connect("agent-3").claim("tasks/41") is None
    with pytest.raises(swarmctl.LeaseLost):
        lease.renew()
    assert "Nobody holds" in swarm.cli("release", "tasks/41", status=1).stderr
    assert swarm.connect("agent-3").claim("tasks/41").token > lease.token


def test_a_semaphores_holders_and_its_line_are_listed_and_a_place_can_be_taken_away(swarm):
    first, second = (swarm.connect(f"agent-{n}").semaphore("vllm", 2).acquire(ttl=600) for n in (1, 2))
    with ThreadPoolExecutor() as threads:
        third = threads.submit(swarm.connect("agent-3").semaphore("vllm", 2).acquire, wait=60)
        (waiting,) = wait_for(lambda: swarm.json("inspect", "claims", "vl")["waiting"], "the line")
        assert (waiting["key"], waiting["agent"], waiting["size"]) == ("vllm", "agent-3", 2)
        shown = swarm.cli("inspect", "claims").stdout
        assert "vllm (place 2)" in shown and "vllm (a place of 2)" in shown
        assert "--place" in swarm.cli("release", "vllm", status=1).stderr
        assert "agent-2 can't renew" in swarm.cli("release", "vllm", "--place", "2").stdout
        with pytest.raises(swarmctl.LeaseLost):
            second.renew()
        third.result().release()
    first.release()
    assert swarm.json("keys", "--fresh")["keys"] == []


def test_conditional_writes_on_the_command_line(swarm):
    swarm.cli("put", "leader", "1", "--if-absent")
    assert "exists already" in swarm.cli("put", "leader", "2", "--if-absent", status=1).stderr
    context = swarm.json("get", "leader", "--fresh")["context"]
    swarm.cli("put", "leader", "3", "--if-match", context)
    assert "has changed" in swarm.cli("delete", "leader", "--if-match", context, status=1).stderr
    swarm.cli("delete", "leader", "--if-match", swarm.json("get", "leader", "--fresh")["context"])
    assert swarm.json("keys", "--fresh")["keys"] == []


def test_tokens_only_grow_across_a_restore(make_swarm, tmp_path):
    old, new = make_swarm(3), make_swarm(3)
    old.connect().put("k", 1)
    old.cli("backup", str(tmp_path / "backup"))
    token = old.connect().claim("task").token
    new.cli("restore", str(tmp_path / "backup"))
    assert new.connect().claim("task").token > token
