import pytest


def seen_as(cluster, name):
    return {replica.node._membership.state(name) for replica in cluster if replica.node and replica.name != name}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("replicas", [2, 6, 12])
@pytest.mark.parametrize("how", ["kill", "power_off"])
def test_a_silent_replica_is_suspect_at_three_seconds_and_dead_at_ten(simulate, how, replicas, seed):
    cluster = simulate(replicas, seed)
    cluster.run(1 + seed / 4)
    getattr(cluster["r2"], how)()
    silent_since = cluster.now
    # Its last heartbeat was up to a second earlier, and the news takes a few rounds of gossip.
    for seconds, state in [(1.9, "alive"), (3.6, "suspect"), (8.9, "suspect"), (10.7, "dead")]:
        cluster.run(silent_since + seconds - cluster.now)
        assert seen_as(cluster, "r2") == {state}, f"after {seconds} s"


def test_a_replica_that_stops_cleanly_has_left_until_it_is_back(simulate):
    cluster = simulate(4)
    cluster["r2"].stop()
    cluster.run(15)
    assert seen_as(cluster, "r2") == {"left"}
    cluster["r2"].start()
    cluster.run(0.5)
    assert seen_as(cluster, "r2") == {"alive"}


def test_one_broken_link_makes_no_replica_suspect(simulate):
    cluster = simulate(4)
    cluster.blocked = {("r1", "r2"), ("r2", "r1")}
    for _ in range(150):
        cluster.run(0.1)
        assert seen_as(cluster, "r1") == seen_as(cluster, "r2") == {"alive"}


def test_both_sides_of_a_long_partition_find_each_other_again(simulate):
    cluster = simulate(6)
    cluster.partition("r1", "r4")
    cluster.run(20)
    assert seen_as(cluster, "r1") == {"alive", "dead"}
    cluster.heal()
    cluster.run_until(lambda: all(seen_as(cluster, each.name) == {"alive"} for each in cluster), "all alive", timeout=5)


def test_a_replica_that_was_frozen_blames_no_other(simulate):
    cluster = simulate(4)
    cluster["r1"].freeze()
    cluster.run(20)
    cluster["r1"].thaw()
    for _ in range(50):
        cluster.run(0.1)
        assert seen_as(cluster, "r2") == seen_as(cluster, "r3") == seen_as(cluster, "r4") == {"alive"}


def test_an_observer_that_hears_nothing_takes_longer_to_call_others_dead(simulate):
    cluster = simulate(6)
    cluster["r1"].lateness = 60.0
    cluster.run(11)
    assert "dead" not in {each.state for each in cluster["r1"].node.describe().members}
