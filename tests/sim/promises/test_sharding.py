"""Promise 9: sharding discards no version."""

from dataclasses import replace

import pytest

from swarmctl.api.updates import latest
from swarmctl.model.errors import NotShardable
from swarmctl.model.swarm.config import ShardRule
from tests.sim import knobs
from tests.sim.cluster import only


def edit(client, step):
    """A plain write, which needs no majority."""
    read = client.get("k")
    client.put("k", read.value + step, context=read.context)


def test_a_value_that_took_in_a_shard_never_arrives_without_the_deletion_of_that_shard(simulate):
    cluster = simulate(3, write=1)
    first, second, third = (cluster.client(name) for name in ("r1", "r2", "r3"))
    first.shard("k", "counter")
    first.incr("k", 5)
    cluster.converge()
    only(cluster, "r1>r2", "r2>r1", "r2>r3")
    first.unshard("k")
    cluster.run(0.2)
    edit(second, 1)
    cluster.run(0.2)

    assert third.get("k").value == 6


def test_the_deletion_of_a_shard_never_arrives_without_the_value_that_took_it_in(simulate):
    cluster = simulate(3, write=1)
    first = cluster.client("r1")
    first.shard("k", "counter")
    first.incr("k", 5, w="all")
    cluster.converge()
    with knobs.turned("small pages"):
        cluster.partition("r2")
        first.unshard("k")
        first.put("a page's worth", "x" * 200)
        edit(first, 1)
        cluster.heal()
        before = cluster["r2"].slots("k")
        cluster.run_until(lambda: cluster["r2"].slots("k") != before, "the first page", every=0.0005)
        cluster["r1"].wipe()

    assert cluster.client("r2").get("k").value in (5, 6)


def test_a_crash_does_not_part_a_value_from_the_deletion_of_the_shard_that_it_took_in(simulate):
    cluster = simulate(2, write=1)
    first, second = cluster.client("r1"), cluster.client("r2")
    first.shard("k", "counter")
    first.incr("k", 5, w="all")
    first.unshard("k")
    cluster.converge()
    only(cluster)
    edit(second, 1)
    cluster["r2"].restart()

    assert second.get("k").value == 6


def test_a_late_writer_and_an_unseen_increment_both_outlast_sharding(simulate):
    cluster = simulate(3, write=1)
    first, second, third = (cluster.client(name) for name in ("r1", "r2", "r3"))
    first.put("k", 10, w="all")
    cluster.partition("r3")
    first.shard("k", "counter")
    first.update("k", lambda n: n + 1, merge=latest)
    edit(third, 100)
    with pytest.raises(NotShardable):
        first.put("k", 0)
    cluster.heal()
    cluster.converge()
    assert second.get("k").value == 111

    cluster.partition("r3")
    first.unshard("k")
    third.update("k", lambda n: n + 1000, merge=latest)
    cluster.heal()
    cluster.converge()
    assert (second.get("k").kind, second.get("k").value) == ("register", 1111)


def test_the_marker_comes_with_the_first_sharded_write_that_a_replica_sees(simulate):
    cluster = simulate(3, write=1)
    cluster.client("r1").put("k", 10, w="all")
    cluster.blocked = {("r1", "r3"), ("r3", "r2")}
    cluster.client("r1").shard("k", "counter")
    cluster.run(0.5)
    cluster.client("r2").incr("k")
    cluster.run(0.5)
    assert cluster.client("r3").get("k").value == 11


@pytest.mark.parametrize(("kind", "default", "step"), [("counter", 100, 1), ("log", ["first"], ["next"])])
def test_a_default_counts_once_when_two_replicas_find_a_sharded_key_absent(simulate, kind, default, step):
    cluster = simulate(3)
    cluster.client("r1").shard("k", kind, w="all")
    clients = [cluster.client(name) for name in ("r1", "r2", "r3")]
    for task in [each.spawn(each.plans.update("k", lambda value: value + step, default=default)) for each in clients]:
        assert task.finish().committed
    assert clients[0].get("k").value == default + 3 * step


def test_a_sharded_key_that_starts_from_nothing_can_start_in_a_partition(simulate):
    cluster = simulate(3, write=1)
    cluster.client("r1").shard("k", "counter", w="all")
    cluster.partition("r1")
    for name in ("r1", "r2"):
        cluster.client(name).update("k", lambda n: n + 1, default=0)
    cluster.heal()
    assert cluster.client("r3").get("k", r="all").value == 2


def test_a_key_under_never_shard_is_not_sharded_by_a_client_either(simulate):
    cluster = simulate(3)
    for replica in cluster:
        replica.reconfigure(replace(cluster.config, shards=(ShardRule("budget*", "never"),)))
    cluster.oracle.configs.append(replica.config)

    with pytest.raises(NotShardable, match="never_shard"):
        cluster.client("r2").shard("budget/a", "counter")
