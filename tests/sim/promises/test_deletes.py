"""Promise 7: the deleted stay deleted."""

import pytest

from swarmctl.model.slots import kinds
from tests.sim import knobs
from tests.sim.cluster import only, without_pulls

WRITES = {
    "map": lambda client: client.set_field("k", "field", 1, w="all"),
    "counter": lambda client: client.incr("k", w="all"),
    "log": lambda client: client.append("k", 1, w="all"),
}


@pytest.mark.parametrize("kind", WRITES)
def test_a_committed_delete_does_not_rest_on_another_replicas_pending_one(simulate, kind):
    cluster = simulate(4, servers=4)
    client = cluster.client("r2")
    WRITES[kind](client)
    context = client.get("k").context
    only(cluster, "r1>r2", "r2>r1")
    cluster.client("r1").delete("k", w=1)
    cluster.run(0.2)
    cluster["r1"].wipe()
    cluster.heal()
    without_pulls(cluster)

    assert client.delete("k", context=context).committed
    cluster["r2"].wipe()

    assert not cluster.client("r3").get("k").exists


def test_a_long_delete_writes_its_own_tombstone_although_other_writes_come_between_its_steps(simulate):
    with knobs.turned("small pages"):
        cluster = simulate(1, servers=1)
        client = cluster.client("r1")
        for field in "abcdef":
            client.set_field("k", field, 1)
        client.delete("k")

        deleting = client.spawn(client.plans.delete("k"))
        client.spawn(client.plans.put("other", 1))
        deleting.finish()

        assert kinds.REGISTER in cluster["r1"].slots("k")


@pytest.mark.parametrize("how", ["kill", "power_off"])
@pytest.mark.parametrize("is_resent", [True, False])
def test_a_long_delete_cut_short_by_a_crash_is_finished_and_spares_what_came_after_it_began(simulate, how, is_resent):
    with knobs.turned("small pages"):
        cluster = simulate(3, write=2)
        client, replica = cluster.client("r1"), cluster["r1"]
        for number in range(30):
            client.set_field("k", f"{number:02}", "old", w="all")
        deleting = client.spawn(client.plans.delete("k"))
        cluster.run_until(lambda: not replica.store.get("k", b"m00").live, "the delete to begin", every=1e-4)
        assert replica.store.get("k", b"m28").live
        getattr(replica, how)()
        if not is_resent:
            deleting.cancel()
        for field in ("00", "29", "30"):
            cluster.client("r2").set_field("k", field, "new")
        replica.start()
        replica.node.hold(True)  # until the new fields have reached it
        cluster.run_until(lambda: replica.store.get("k", b"m30").live, "the new fields")
        replica.node.hold(False)
        cluster.run(3)

        assert not is_resent or client.run(deleting.finish().wait(5))
        assert cluster.client("r3").get("k").value == {"00": "new", "29": "new", "30": "new"}
        assert replica.store.state.long_deletes == {}
