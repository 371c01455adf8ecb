"""Promise 26: an orderly stop costs a task neither an attempt nor a wait. And a crash costs it no wait."""

import pytest

from swarmctl.model.errors import Unavailable
from tests.sim.cluster import kind_of
from tests.sim.invocations import Invocation

TTL = 3600


@pytest.fixture
def cluster(simulate):
    return simulate(4, write=2)


@pytest.fixture
def agent(cluster):
    """It holds the task "a", the claim "lock", and the one place of "gpu"."""
    agent = Invocation(cluster.client("r4"))
    agent.queue = agent.client.plans.queue("jobs")
    agent.tell = lambda stage: cluster.client("r4").run(agent.note(stage))
    agent.client.run(agent.queue.put("work", id="a", backoff=TTL))
    agent.start(agent.queue.take(TTL)).finish()
    agent.start(agent.client.plans.claim("lock", TTL)).finish()
    agent.start(agent.client.plans.semaphore("gpu", 1).acquire(TTL)).finish()
    return agent


def take(cluster, replica="r2", wait=0):
    client = cluster.client(replica)
    return client.run(client.plans.queue("jobs").take(TTL, wait=wait))


def test_a_draining_agents_take_blocks_and_its_namesakes_does_not(cluster, agent):
    assert agent.tell("draining") == 1
    agent.client.run(agent.queue.put("more", id="b"))
    taking = agent.start(agent.queue.take(TTL))
    cluster.run(100)
    assert not taking.done and take(cluster, "r4").id == "b"
    agent.client.run(agent.held[0].done())
    assert agent.tell("draining") == 0


def test_a_drain_counts_a_take_that_is_under_way(cluster, agent):
    agent.client.run(agent.held[0].done())
    agent.client.run(agent.queue.put("more", id="b"))
    cluster.converge()
    cluster.intercept = lambda sender, receiver, message: kind_of(message) == "propose"
    taking = agent.start(agent.queue.take(TTL))
    cluster.run(0.1)
    cluster.intercept = None
    counted = agent.tell("draining")
    taking.finish()
    assert counted == 1 and agent.held[-1].id == "b"


def test_a_stop_gives_back_what_is_left_although_every_replica_has_restarted(cluster, agent):
    for replica in cluster:
        replica.kill()
        replica.start()
        cluster.run(3)
    assert agent.tell("draining") == 1
    agent.tell("stopped")
    task = take(cluster)
    assert (task.id, task.attempts, task.error) == ("a", 1, None)
    assert cluster.client("r3").claim("lock")


@pytest.mark.parametrize(("stage", "is_charged"), [("draining", True), ("stopping", False)])
def test_a_failure_counts_until_the_agent_is_signalled(cluster, agent, stage, is_charged):
    agent.tell(stage)
    agent.client.run(agent.held[0].fail("cut short", delay=0))
    assert take(cluster).attempts == 1 + is_charged


def test_a_crash_costs_an_attempt_and_spares_a_namesakes_leases(cluster, agent):
    namesake = Invocation(cluster.client("r4"))
    agent.client.run(agent.queue.put("more", id="b"))
    leases = [take(cluster, "r4"), namesake.client.claim("its own", TTL)]
    agent.tell("crashed")
    task = take(cluster)
    assert (task.id, task.attempts) == ("a", 2) and "exit status 7" in task.error
    other = cluster.client("r3")
    assert other.claim("lock") and other.run(other.plans.semaphore("gpu", 1).acquire())
    for lease in leases:
        namesake.client.run(lease.renew())


def test_a_dead_process_leaves_the_line_for_a_claim(cluster, agent):
    lease = cluster.client("r2").claim("wanted", TTL)
    agent.start(agent.client.plans.claim("wanted", TTL, wait=TTL))
    cluster.run(1)
    agent.tell("crashed")
    cluster.run(1)
    cluster.client("r2").run(lease.release())
    assert cluster.client("r3").claim("wanted", wait=5)


def test_without_a_majority_a_stop_waits_for_nothing_and_gives_back_later(cluster, agent):
    cluster.partition("r4")
    began = cluster.now
    with pytest.raises(Unavailable):
        agent.tell("draining")
    agent.tell("stopped")
    assert cluster.now - began < 8
    cluster.run(30)
    cluster.heal()
    assert take(cluster, wait=10).attempts == 1
