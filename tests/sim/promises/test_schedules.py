"""A schedule puts one task for each time, and after an outage only the latest that was missed."""

from dataclasses import replace
from datetime import datetime
from itertools import pairwise

import pytest

from swarmctl.model.swarm.schedules import Schedule
from swarmctl.protocol.wire.queues import ChangeTasks


def configure(cluster, *schedules):
    cluster.config = replace(cluster.config, number=cluster.config.number + 1, schedules=schedules)
    for replica in cluster:
        replica.reconfigure(cluster.config)


def every(seconds):
    return Schedule("s", "ticks", '{"n": 1}', seconds)


def listed(cluster, replica="r1"):
    client = cluster.client(replica)
    (listing := client.spawn(client.plans.queue("ticks").tasks())).finish()
    return listing.emitted


def gaps(cluster):
    times = [datetime.fromisoformat(task.id.partition("/")[0]).timestamp() for task in listed(cluster)]
    return [later - earlier for earlier, later in pairwise(times)]


@pytest.fixture
def cluster(simulate):
    return simulate(3, write=2)


def test_each_time_gets_one_task_while_each_server_in_turn_is_cut_off(cluster):
    configure(cluster, every(1))
    for name in ("r1", "r2", "r3"):
        cluster.run(10)
        cluster.partition(name)
        cluster.run(20)
        cluster.heal()
    cluster.converge()
    assert set(gaps(cluster)) == {1} and len(gaps(cluster)) > 80
    assert all(task.value == {"n": 1} for task in listed(cluster))


def test_after_an_outage_only_the_latest_time_gets_a_task(cluster):
    configure(cluster, every(10))
    cluster.run(25)
    cluster.partition("r1")
    cluster.partition("r2")
    cluster.run(100)
    cluster.heal()
    cluster.run(25)
    assert [gap for gap in gaps(cluster) if gap != 10] in ([90], [100], [110])


def test_a_time_gets_no_second_task_once_its_first_is_forgotten(cluster):
    configure(cluster, every(30))
    cluster.run_until(lambda: listed(cluster), "a task", every=1)
    (task,) = listed(cluster)
    cluster.operator().ask("r1", ChangeTasks("ticks", "drop", [task.id]))
    for replica in cluster:
        replica.restart()
    cluster.run(15)
    assert listed(cluster) == []


def test_a_schedule_that_is_added_or_comes_back_has_missed_nothing(cluster):
    configure(cluster, every(100))
    cluster.run_until(lambda: listed(cluster), "a task", 200, every=1)
    configure(cluster)
    cluster.run(110)
    configure(cluster, every(100))
    cluster.run(10)
    assert len(listed(cluster)) == 1
