"""Promises 1 and 2: committed writes survive, and nothing is dropped unseen."""

from dataclasses import replace

import pytest

from swarmctl.model.errors import LimitExceeded, Unavailable
from swarmctl.protocol.wire.requests import Confirm, Drain
from tests.sim import knobs
from tests.sim.cluster import member, only


def test_an_acknowledgement_does_not_move_to_another_server_with_its_replica(simulate):
    cluster = simulate(3, servers=2, write=2)
    only(cluster, "r1>r3", "r3>r1")
    assert cluster.client("r1").put("k", 1, w="all").copies == 2
    cluster["r3"].kill(silently=True)
    members = (*cluster.config.members[:2], member(3, "s2"))
    cluster["r1"].reconfigure(replace(cluster.config, members=members, number=2, epoch=2))

    actor = cluster["r1"].store.state.actor
    client = cluster.client("r1")
    client.last_intent = cluster.oracle.intents[0]
    assert not client.ask("r1", Confirm(actor, 1, 2)).committed


def pending_at(replica):
    return replica.node.describe().pending


def test_a_pending_write_survives_a_restart_and_commits_by_itself(simulate):
    cluster = simulate(6)
    cluster.partition("r1", "r4")
    outcome = cluster.client("r1").put("k", 1, w=2)
    assert (outcome.committed, outcome.servers) == (False, ["s1"])
    cluster["r1"].restart()
    assert pending_at(cluster["r1"]) == 1
    cluster.heal()
    cluster.run_until(lambda: not pending_at(cluster["r1"]), "the write to commit", timeout=5)
    assert any(cluster[name].slots("k") for name in ("r2", "r3", "r5", "r6"))


def test_a_write_does_not_wait_for_peers_known_to_be_dead(simulate):
    cluster = simulate(3)
    cluster["r2"].power_off()
    cluster.run(11)
    began = cluster.now
    assert not cluster.client("r1").put("k", 1).committed
    assert cluster.now - began < 0.05


def test_the_cap_on_siblings_refuses_a_write_and_never_a_merge(simulate):
    with knobs.turned("few siblings"):
        cluster = simulate(2, write=1)
        cluster.partition("r1")
        for name in ("r1", "r2"):
            for number in range(3):
                cluster.client(name).put("k", f"{name} {number}", context="")
            with pytest.raises(LimitExceeded):
                cluster.client(name).put("k", "one more", context="")
        cluster.heal()
        cluster.converge()
        assert len(cluster.client("r1").get("k").siblings) == 6


def test_conflicts_are_the_writes_less_the_depth_gained(simulate):
    cluster = simulate(3, write=1)
    cluster.client("r1").put("k", 0, w="all")
    cluster.partition("r1")
    for name in ("r1", "r2", "r2", "r2", "r1"):
        read = (client := cluster.client(name)).get("k")
        client.put("k", read.value + 1, context=read.context)
    cluster.heal()
    cluster.converge()
    made = sum(replica.node.describe().counters.get("chained_writes", 0) for replica in cluster)
    lost_updates = 5 - max(cluster.client("r3").get("k").siblings)
    assert made - cluster["r3"].node.describe().counters["depth_gained"] == lost_updates == 2


def test_a_drained_replica_takes_no_write_and_a_removed_one_is_not_heard(simulate):
    cluster = simulate(3, write=1)
    cluster.operator().ask("r3", Drain(True))
    with pytest.raises(Unavailable, match="drained"):
        cluster.client("r3").put("k", 1)
    cluster.operator().ask("r3", Drain(False))

    smaller = replace(cluster.config, members=cluster.config.members[:2], number=2, epoch=2)
    for name in ("r1", "r2"):
        cluster[name].reconfigure(smaller)
    cluster.client("r3").put("k", 1)
    cluster.run(3)
    assert not cluster["r1"].slots("k") and not cluster["r2"].slots("k")
