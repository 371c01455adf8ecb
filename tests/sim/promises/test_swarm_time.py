"""Promise 18. Each replica is a server, unless a test says otherwise."""

import pytest

from swarmctl.model.encoding.packing import pack
from swarmctl.model.swarm.config import RollupRule
from swarmctl.protocol.wire.replication import Span
from swarmctl.protocol.wire.requests import RollUp

MONTH = 30 * 86400
KEEP = 600
RULES = [RollupRule("events", every=1.0, keep=KEEP)]
either_way = pytest.mark.parametrize("skew", [MONTH, -MONTH])


def entries(cluster, name="r1"):
    return cluster.client(name).get("events").value or []


def roll_up_everywhere(cluster):
    cluster.converge()
    for replica in cluster:
        cluster.operator().ask(replica.name, RollUp("events"))
    cluster.converge()


def reboot(replica, skew, down_for=0):
    replica.power_off()
    replica.cluster.run(down_for)
    replica.skew = skew
    replica.start()


def offsets(cluster):
    return [round(replica.node.describe().clock_offset) for replica in cluster]


@either_way
@pytest.mark.parametrize("servers", [2, 3])
@pytest.mark.parametrize("how", ["jump", "restart", "reboot"])
def test_one_wrong_clock_deletes_nothing_early(simulate, servers, skew, how):
    cluster = simulate(servers, servers=servers, rollups=RULES)
    wrong = cluster["r2"]
    cluster.client("r1").append("events", 1)
    {"jump": lambda: None, "restart": wrong.kill, "reboot": wrong.power_off}[how]()
    wrong.skew = skew
    wrong.start()
    cluster.client("r2").append("events", 2)
    roll_up_everywhere(cluster)
    assert entries(cluster) == [1, 2]
    assert offsets(cluster) == [0, skew, 0][:servers]

    cluster.skip(KEEP + 5)
    roll_up_everywhere(cluster)
    assert entries(cluster) == ([] if servers == 3 else [1, 2])
    assert {each.node.describe().swarm_time for each in cluster} == {"agreed" if servers == 3 else "disputed"}


@pytest.mark.parametrize("skew", [MONTH, -MONTH, 3600, -3600, 1.5, -1.5])
@pytest.mark.parametrize("wrong", ["r1", "r2", "r3"])
def test_the_later_of_two_puts_is_the_value_whichever_clock_is_wrong(simulate, wrong, skew):
    cluster = simulate(3)
    cluster[wrong].skew = skew
    unseen = cluster.client(wrong).get("siblings").context
    for number, name in enumerate(["r1", "r2", "r3", "r2", "r1", "r3", "r1"]):
        client = cluster.client(name)
        client.put("row", number, own=True)
        client.put("siblings", number, context=unseen)
        assert client.get("row").value == client.get("siblings").value == number


@either_way
def test_a_server_that_boots_cut_off_with_a_wrong_clock_hides_nothing_and_loses_nothing(simulate, skew):
    cluster = simulate(3, rollups=RULES)
    cluster.partition("r3")
    reboot(cluster["r3"], skew, down_for=2 * KEEP)
    cluster.client("r3").append("events", "fresh")
    cluster.client("r3").put("row", "older", own=True)
    assert cluster["r3"].node.describe().clock_offset is None
    cluster.client("r1").put("row", "newer", own=True)
    cluster.heal()
    roll_up_everywhere(cluster)
    assert (entries(cluster), cluster.client("r3").get("row").value) == (["fresh"], "newer")

    cluster.client("r3").put("row", "newest", own=True)
    assert cluster.client("r1").get("row").value == "newest"
    cluster.skip(KEEP + 10)
    roll_up_everywhere(cluster)
    assert entries(cluster) == []


@either_way
def test_a_server_with_a_wrong_clock_does_not_go_by_its_first_slow_readings(simulate, skew):
    cluster = simulate(3, servers=3)
    connected_at = cluster.now + 0.1

    def hold_until_connected(sender, peer, message):
        if is_held := sender == "r2" and cluster.now < connected_at:
            cluster.later(connected_at - cluster.now, cluster.deliver, sender, peer, pack(message))
        return is_held

    cluster.intercept = hold_until_connected
    reboot(cluster["r2"], skew)
    cluster.run(0.15)
    assert cluster["r2"].node.describe().clock_offset == pytest.approx(skew, abs=0.002)


def test_a_write_ranks_after_those_that_its_replica_holds_though_answers_come_slower_than_questions_go(simulate):
    cluster = simulate(3, servers=3)

    def slow_to_r2(sender, peer, message):
        if peer == "r2":
            cluster.later(0.001 if type(message) is Span else 0.2, cluster.deliver, sender, peer, pack(message))
        return peer == "r2"

    cluster.intercept = slow_to_r2
    reboot(cluster["r2"], MONTH)
    cluster.run(3)
    for number in range(3):
        for name in ("r1", "r2"):
            cluster.client(name).put("k", (number, name), context="", w="all")
        assert cluster.client("r2").get("k", r=1).value == [number, "r2"]


def test_a_summary_made_without_the_time_does_not_date_entries(simulate):
    cluster = simulate(3, rollups=RULES)
    cluster.partition("r3")
    reboot(cluster["r3"], -MONTH, down_for=2 * KEEP)
    cluster.client("r3").append("events", "fresh")
    cluster.operator().ask("r3", RollUp("events"))
    cluster.heal()
    roll_up_everywhere(cluster)
    assert entries(cluster) == ["fresh"]


@pytest.mark.parametrize(("before", "after"), [(0, 0), (MONTH, MONTH), (-MONTH, 0)])
def test_a_server_that_reboots_cut_off_counts_the_time_that_it_was_down(simulate, before, after):
    cluster = simulate(3)
    cluster["r3"].skew = before
    cluster.run(5)
    cluster.partition("r3")
    cluster.later(50, lambda: (client := cluster.client("r1")).spawn(client.plans.put("row", "older", own=True)))
    reboot(cluster["r3"], after, down_for=60)
    cluster.client("r3").put("row", "newer", own=True)
    cluster.heal()
    cluster.converge()
    assert cluster.client("r1").get("row").rows == {"agent-1": "older", "agent-3": "newer"}
    assert cluster.client("r1").get("row").value == "newer"


@either_way
def test_with_a_server_dead_a_rebooted_one_takes_the_time_from_the_other(simulate, skew):
    cluster = simulate(3, write=2)
    cluster["r3"].power_off()
    cluster["r2"].power_off()
    cluster.run(60)
    cluster.client("r1").put("row", "older", own=True, w=1)
    reboot(cluster["r2"], skew)
    cluster.client("r2").put("row", "newer", own=True)
    cluster.run(1)
    assert cluster.client("r1").get("row").value == "newer"


def test_a_machine_that_was_suspended_asks_the_time_before_it_writes(simulate):
    cluster = simulate(3, write=2, rollups=RULES)
    cluster["r3"].suspend(2 * KEEP)
    cluster.client("r3").append("events", "fresh")
    roll_up_everywhere(cluster)
    assert entries(cluster) == ["fresh"]


def test_a_restart_in_a_partition_keeps_the_time_and_the_actor_and_waits_for_nobody(simulate):
    cluster = simulate(3)
    cluster.client("r3").put("k", 1)
    actor, began = cluster["r3"].store.state.actor, cluster.now
    cluster.partition("r3")
    cluster["r3"].restart()
    cluster.client("r3").put("k", 2, w=1)
    assert cluster["r3"].store.state.actor == actor and cluster.now - began < 0.2


def test_the_minority_side_deletes_nothing_by_time(simulate):
    cluster = simulate(3, rollups=RULES)
    cluster.client("r3").append("events", 1)
    cluster.partition("r3")
    cluster.skip(KEEP + 5)
    cluster.run(15)
    assert (entries(cluster, "r1"), entries(cluster, "r3")) == ([], [1])


def test_many_replicas_on_one_server_are_one_clock(simulate):
    cluster = simulate(4)
    for name in ("r1", "r4"):
        cluster[name].skew = MONTH
    cluster.run(10)
    assert offsets(cluster) == [MONTH, 0, 0, MONTH]


def test_swarm_time_follows_when_every_clock_is_put_right(simulate):
    cluster = simulate(3)
    for skew in (MONTH, 0):
        for replica in cluster:
            replica.skew = skew
        cluster.run(1)
        cluster.client("r1").put("k", skew)
        assert abs(cluster.client("r1").get("k").versions[0].time - cluster["r1"].wall) < 1
