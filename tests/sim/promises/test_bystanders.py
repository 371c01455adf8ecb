"""Promise 22 where steps take time: each may be short, and there are still very many of them, on every replica."""

from statistics import mean
from unittest.mock import patch

import pytest

from swarmctl.api.receipts import send_batch
from swarmctl.model.encoding.values import encode
from swarmctl.model.keys.write import plain
from swarmctl.model.slots import kinds
from swarmctl.protocol.forgetting import expiry
from swarmctl.protocol.keyspace import key_view
from swarmctl.protocol.replication import pull
from tests.sim import knobs

MEMBERS = 300
SECONDS_PER_SLOT = 0.02


def slow_down(replica, seconds_per_slot):
    """As in a real event loop, a step's messages leave when it ends, and all that came meanwhile joins the next."""
    cluster, step, inbox, is_busy = replica.cluster, replica._step, [], False

    def arrive(action, *arguments):
        inbox.append((action, arguments))
        if not is_busy:
            take_turn([])

    def take_turn(unsent):
        nonlocal inbox, is_busy
        for each in unsent:
            cluster.send(*each)
        arrived, inbox, held, is_busy = inbox, [], [], bool(inbox)
        if arrived:
            with patch.object(cluster, "send", lambda *each: held.append(each)):
                step(lambda node: [action(node, *arguments) for action, arguments in arrived if action])
            cluster.later(len(replica.meter.touched) * seconds_per_slot, take_turn, held)

    replica._step = arrive


@pytest.fixture
def cluster(simulate):
    """With a large key, and pages in the same proportion to its steps as real ones."""
    with knobs.turned("small steps"), patch.object(pull, "PAGE_SLOTS", 2 * key_view.FEW_MEMBERS):
        cluster = simulate(3, step_limit=10 * MEMBERS)
        client = cluster.client("r1")
        client.run(send_batch(client.plans, [plain("add", "k", None, None, encode(n)) for n in range(MEMBERS)]))
        cluster.converge()
        yield cluster


def waits_during_a_delete(cluster, slow, action):
    client, waits = cluster.client("r1"), []
    client.spawn(client.plans.delete("k", if_match=client.get("k").context))
    for name in slow:
        slow_down(cluster[name], SECONDS_PER_SLOT)
    while any(slot.live for at, slot in cluster["r3"].slots("k").items() if at[:1] == kinds.ELEMENT):
        began = cluster.now
        action()
        waits.append(cluster.now - began)
        cluster.run(1)
    return waits


def test_a_renewal_waits_for_few_of_the_steps_of_long_work(cluster):
    holder = cluster.client("r2")
    lease = holder.claim("bystander", 30)

    waits = waits_during_a_delete(cluster, ["r1", "r2", "r3"], lambda: holder.run(lease.renew()))

    assert mean(waits) < 4 * key_view.FEW_MEMBERS * SECONDS_PER_SLOT


def test_a_large_delete_does_not_leave_the_other_deciders_far_behind(cluster):
    def write_and_read():
        assert cluster.client("r1").put("other", cluster.now).wait(60)
        cluster.client("r3").get("other", fresh=True)

    assert max(waits_during_a_delete(cluster, ["r2", "r3"], write_and_read)) < MEMBERS * SECONDS_PER_SLOT / 3


def test_a_fresh_read_waits_for_a_replica_that_is_catching_up(cluster):
    client = cluster.client("r1")
    cluster.partition("r3")
    client.run(send_batch(client.plans, [plain("add", "new", 2, None, encode(n)) for n in range(MEMBERS)]))
    slow_down(cluster["r3"], SECONDS_PER_SLOT)
    cluster.heal()
    cluster.run_until(lambda: cluster["r3"].slots("new"), "the first page")

    assert len(cluster.client("r3").get("new", fresh=True).value) == MEMBERS


def test_no_other_replica_joins_in_an_erasure_that_is_slow_and_goes_on(cluster):
    with patch.object(expiry, "GRACE", 2.0):
        assert len(waits_during_a_delete(cluster, ["r1", "r2", "r3"], lambda: None)) > 3 * expiry.GRACE

    assert [cluster[name].node.describe().issued for name in ("r2", "r3")] == [0, 0]
