"""Promise 25: no grant passes a semaphore's size, and those who wait for a lease are served in order."""

import pytest

from swarmctl.api.plan import Pause
from swarmctl.model.errors import Unavailable
from swarmctl.protocol.wire.requests import ListWaiting
from tests.sim.knobs import turned


@pytest.fixture
def deciding(simulate):
    return simulate(3, write=2)


def acquire(cluster, replica, size, ttl=600):
    client = cluster.client(replica)
    return client.run(client.plans.semaphore("pool", size).acquire(ttl))


def proposer_of(cluster):
    return max(
        (each for each in cluster if each.node._consensus.proposer.term),
        key=lambda it: it.node._consensus.proposer.term.ballot,
    )


def test_no_grant_passes_the_size_that_its_caller_gave(deciding):
    first, second, _ = [acquire(deciding, name, 3) for name in ("r1", "r2", "r3")]
    assert acquire(deciding, "r1", 3) is None
    for lease in (first, second):
        deciding.client("r1", lease._client.agent).run(lease.release())
    assert acquire(deciding, "r1", 1) is None, "the first place is free, and the third is held"
    assert acquire(deciding, "r1", 2)
    deciding.partition("r1")
    began = deciding.now
    with pytest.raises(Unavailable, match="majority"):
        acquire(deciding, "r1", 9)
    assert deciding.now - began < 4


def test_a_new_proposer_counts_the_places_that_are_held(deciding):
    assert acquire(deciding, "r1", 1)
    first = proposer_of(deciding)
    for size in range(2, 12):
        away = proposer_of(deciding).name
        deciding.partition(away)
        other = first.name if away != first.name else next(name for name in deciding.replicas if name != away)
        assert acquire(deciding, other, size - 1) is None
        assert acquire(deciding, other, size)
        deciding.heal()
        deciding.run(3)


@pytest.mark.parametrize("size", [None, 2])
def test_waiters_are_served_in_order_and_no_newcomer_passes_them(deciding, size):
    def asking(client, wait):
        plans = client.plans
        return plans.semaphore("pool", size).acquire(600, wait=wait) if size else plans.claim("pool", 600, wait=wait)

    def hold(client, name):
        lease = yield from asking(client, 60)
        tokens[name] = lease.token
        yield Pause(0.02)
        yield from lease.release()

    def intrude(client):
        if lease := (yield from asking(client, 0)):
            tokens["newcomer"] = lease.token

    def keep_busy(lease):
        """So that a release and a newcomer's try wait for the same batch."""
        while True:
            yield from lease.renew()

    tokens, holder = {}, deciding.client("r1")
    held = [holder.run(asking(holder, 0)) for _ in range(size or 1)]
    for number in range(4):
        (client := deciding.client(f"r{1 + number % 3}")).spawn(hold(client, number))
        deciding.run(0.2)
    line = deciding.operator().ask("r2", ListWaiting("po"))
    assert [each.agent for each in line] == ["agent-1", "agent-2", "agent-3", "agent-1"]
    newcomer = deciding.client(proposer_of(deciding).name)
    assert not (size and acquire(deciding, "r1", size + 1)), "its size leaves a place, and it is still not its turn"
    for lease in [newcomer.claim(f"other/{number}", 600) for number in range(8)]:
        newcomer.spawn(keep_busy(lease))
        deciding.run(0.0007)
    holder.spawn(held[0].release())
    for _ in range(40):
        newcomer.spawn(intrude(newcomer))
        deciding.run(0.0003)
    deciding.run_until(lambda: len(tokens) >= 4, "the line to be served", timeout=30)
    assert sorted(tokens, key=tokens.get) == [0, 1, 2, 3]


def test_places_that_are_released_or_run_out_leave_nothing(simulate):
    with turned("eager collection"):
        cluster = simulate(3, write=2)
        lease = acquire(cluster, "r1", 2)
        assert acquire(cluster, "r2", 2, ttl=1) and cluster["r2"].contents()
        cluster.client("r1").run(lease.release())
        cluster.run_until(lambda: not any(each.contents() for each in cluster), "their collection", timeout=60, every=1)
