"""Promise 4: quorum reads see committed writes, and no crash takes a read back."""

import pytest

from swarmctl.model.errors import Unavailable
from swarmctl.replica.storage.store import INDEX_AFTER_SECONDS
from tests.sim.cluster import only


def test_a_crash_does_not_leave_an_empty_store_that_passes_for_filled(simulate):
    cluster = simulate(3, write=2)
    cluster.client("r1").put("k", 1, w="all")
    cluster["r3"].stop()
    cluster["r2"].wipe()
    cluster["r2"].start()
    client = cluster.client("r2")
    assert client.get("k").value == 1
    client.put("own", 1, w=1)
    only(cluster)
    cluster["r2"].restart()

    assert client.get("k").value == 1


LOOKS = {
    "get": lambda client: client.get("k").value,
    "keys": lambda client: client.keys(),
    "entries": lambda client: [entry.value for entry in client.entries("k")],
}


@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)
def test_what_an_agent_has_read_outlasts_a_crash_of_its_replica(simulate, look):
    cluster = simulate(6)
    cluster.client("r1").append("k", 1)
    cluster.run_until(lambda: cluster["r4"].slots("k"), "the relay")
    cluster.partition("r4")
    assert (before := look(cluster.client("r4")))
    cluster["r4"].restart()
    assert look(cluster.client("r4")) == before


def test_a_read_that_cannot_reach_its_quorum_raises(simulate):
    cluster = simulate(5)
    cluster.partition("r1", "r2")
    cluster.run(11)
    assert not cluster.client("r1").get("k", r=2).exists
    with pytest.raises(Unavailable, match="needs 3 replicas"):
        cluster.client("r1").get("k", r="majority")


def test_a_wiped_store_does_not_count_toward_a_read_until_it_has_synced(simulate):
    cluster = simulate(3, write=2, read=2)
    cluster.partition("r3")
    assert cluster.client("r1").put("k", 1).committed
    cluster.heal()
    cluster.partition("r1")
    cluster["r2"].wipe()
    cluster["r2"].start()
    with pytest.raises(Unavailable, match="synced"):
        cluster.client("r3").get("k")
    cluster.heal()
    assert cluster.client("r3").get("k").value == 1


def test_a_read_waits_only_for_the_commit_of_its_own_key(simulate):
    cluster = simulate(6, write=2)
    writer = cluster.client("r1")
    writer.put("old", 1, w="all")
    writer.put("new", 2)
    follower = cluster["r6"]
    cluster.run_until(lambda: follower.slots("new"), "the relay")
    commits, reader = follower.commits, cluster.client("r6")

    assert (reader.get("old").value, follower.commits) == (1, commits)
    assert reader.get("new").value == 2
    cluster.partition("r6")
    follower.restart()
    assert reader.get("new").value == 2


@pytest.mark.parametrize("writer", ["r1", "r2"])
def test_get_many_sees_each_change_to_keys_that_it_has_read_before(simulate, writer):
    cluster, keys = simulate(3), ["put", "deleted", "claimed", "same"]
    reader, other = cluster.client("r1"), cluster.client(writer)
    for key in keys:
        other.put(key, 0)
    cluster.run(2 * INDEX_AFTER_SECONDS)
    assert reader.get_many(keys) == reader.get_many(keys) == [reader.get(key) for key in keys]

    other.put("put", 1)
    other.delete("deleted")
    other.claim("claimed", ttl=60)

    for _ in ("in the journal", "in the tables"):
        reads = reader.get_many(keys)
        assert [(read.value, bool(read.lease)) for read in reads] == [(1, False), (None, False), (0, True), (0, False)]
        assert [read.context for read in reads] == [reader.get(key).context for key in keys]
        cluster.run(2 * INDEX_AFTER_SECONDS)
