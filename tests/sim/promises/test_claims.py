"""Promises 13 and 17: one holder of a claim, and only a lease that may still be running is waited out."""

import pytest

from swarmctl.model.errors import LeaseLost, Unavailable
from swarmctl.protocol.wire.requests import Claim, ListClaims, Revoke


@pytest.fixture
def deciding(simulate):
    return simulate(3, write=2)


def test_only_the_majority_side_of_a_partition_gets_a_claim(deciding):
    deciding.partition("r1")
    began = deciding.now
    with pytest.raises(Unavailable, match="majority"):
        deciding.client("r1").claim("task", 30)
    assert deciding.now - began < 3
    assert deciding.client("r2").claim("task", 30)
    assert deciding.client("r3").claim("task", 30) is None


def test_a_lease_passes_on_when_its_holder_dies_along_with_what_it_committed(deciding):
    deciding.partition("r3")
    first = deciding.client("r1").claim("task", 3)
    deciding.run(3)
    assert deciding.client("r1").put("result", 1).committed
    deciding["r1"].power_off()
    deciding.heal()
    deciding.intercept = lambda sender, receiver, message: message.tag in ("span", "progress")
    second = deciding.client("r3").claim("task", 3)
    assert second.token > first.token
    assert deciding.client("r3").get("result").value == 1


def test_a_new_holder_gets_the_writes_of_the_one_before_a_holder_that_never_did(simulate):
    cluster = simulate(9, write=1)
    cluster.intercept = lambda sender, receiver, message: message.tag in ("span", "progress")
    first = cluster.client("r7")
    lease = first.claim("task", 30)
    first.put("result", 1)
    first.run(lease.release())
    cluster.blocked = {("r8", "r7")}
    with pytest.raises(Unavailable, match="last holder"):
        cluster.client("r8").claim("task", 30)
    assert cluster.client("r9").claim("task", 30, wait=1)
    assert cluster.client("r9").get("result").value == 1


def test_a_claim_that_is_sent_again_after_its_failure_was_lost_keeps_its_lease(simulate):
    cluster = simulate(9, write=1)
    first = cluster.client("r7")
    lease = first.claim("task", 30)
    cluster.intercept = lambda sender, receiver, message: message.tag in ("span", "progress")
    first.put("result", 1)
    first.run(lease.release())
    cluster.blocked = {("r8", "r7")}
    cluster.intercept = lambda sender, receiver, message: (
        message.tag in ("span", "progress") or "EndLease" in repr(message)
    )
    second, request = cluster.client("r8"), Claim("task", b"twice", 30.0, 0.0)
    with pytest.raises(Unavailable, match="last holder"):
        second.ask("r8", request)
    cluster.blocked = set()
    assert second.ask("r8", request)
    cluster.intercept = lambda *_: False
    cluster.run(5)
    assert cluster.client("r9").claim("task", 30) is None


def test_a_wiped_decider_does_not_vote_for_a_lease_that_it_forgot(deciding):
    deciding.partition("r3")
    assert deciding.client("r1").claim("task", 60)
    deciding.heal()
    deciding.partition("r1")
    deciding["r2"].wipe()
    deciding["r2"].start()
    deciding.run(15)
    with pytest.raises(Unavailable):
        deciding.client("r3").claim("task", 60)
    deciding.heal()
    assert deciding.client("r3").claim("task", 60) is None


def test_a_lease_that_ran_out_is_free_after_a_restart_and_one_that_did_not_is_not(deciding):
    assert deciding.client("r1").claim("over", 30) and deciding.client("r1").claim("running", 60)
    deciding.run(31)
    for replica in deciding:
        replica.restart()
    assert deciding.client("r2").claim("over", 30)
    assert deciding.client("r2").claim("running", 30) is None


def test_a_rebooted_decider_counts_a_lease_in_full(simulate):
    cluster = simulate(1, servers=1)
    assert cluster.client("r1").claim("task", 30)
    cluster["r1"].power_off()
    cluster["r1"].booted_at = -5000  # as in a container, whose clock is its host's
    cluster["r1"].start()
    assert cluster.client("r1").claim("task", 30) is None
    assert cluster.client("r1").claim("task", 30, wait=31)


def test_those_who_wait_get_the_lease_in_turn(deciding):
    holder = deciding.client("r1")
    lease, waiting = holder.claim("task", 30), []
    for name in ("r3", "r2", "r1"):
        waiting.append((client := deciding.client(name)).spawn(client.plans.claim("task", 1, wait=20)))
        deciding.run(0.1)
    deciding.run(5)
    assert not any(task.done for task in waiting)
    holder.run(lease.release())
    deciding.run(0.1)
    assert waiting[0].result.remaining > 0.8
    tokens = [task.finish().token for task in waiting]
    assert tokens == sorted(tokens)


def test_a_lease_that_is_taken_away_passes_on_only_once_its_holder_knows(deciding):
    holder, operator = deciding.client("r1"), deciding.operator()
    lease = holder.claim("task", 30)
    deciding.run(2)
    (listed,) = operator.ask("r3", ListClaims(""))
    assert (listed.key, listed.holder, listed.token, round(listed.held_seconds)) == ("task", "agent-1", lease.token, 2)
    assert operator.ask("r2", Revoke("task")).revoked
    assert deciding.client("r2").claim("task", 30) is None
    with pytest.raises(LeaseLost, match="operator"):
        holder.run(lease.renew())
    assert deciding.client("r2").claim("task", 30)


def test_a_lease_that_ran_out_is_released_so_that_it_can_be_forgotten(deciding):
    deciding.client("r1").claim("task", 1)
    deciding.run_until(lambda: not any(deciding["r2"].store.leased_keys("")), "its release", timeout=200, every=1)


@pytest.mark.parametrize("lost", ["r1", "r2", "r3"])
def test_claims_and_updates_resume_with_one_server_lost_and_another_rebooted(simulate, lost):
    cluster = simulate(9)
    servers = {name: [each for each in cluster if each.server == cluster[name].server] for name in ("r1", "r2", "r3")}
    gone, (rebooted, steady) = servers.pop(lost), servers.values()
    holder = cluster.client(gone[2].name)
    holder.run(holder.claim("task", 30).release())
    for replica in gone:
        replica.power_off()
    for step, client in enumerate([cluster.client(steady[1].name), cluster.client(rebooted[1].name)], 1):
        began = cluster.now
        assert client.put("plain", step).committed
        assert client.update("n", lambda n: n + 1, default=0).value == step
        assert cluster.now - began < 5
        client.run(client.claim("task", 30).release())
        for replica in rebooted:
            replica.power_off()
            replica.start()
