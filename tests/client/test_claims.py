import asyncio
import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import swarmctl
from swarmctl.protocol.wire.requests import Revoke
from tests.support.waiting import wait_for


def test_of_many_who_claim_at_once_one_gets_the_key(replicas, key):
    agents = [replicas.connect(f"{name}{number}") for name in "abc" for number in (1, 2)]
    with ThreadPoolExecutor(len(agents)) as threads:
        leases = list(threads.map(lambda swarm: swarm.claim(key, ttl=600), agents))
    (holder,) = [swarm.agent for swarm, lease in zip(agents, leases, strict=True) if lease]
    assert agents[0].get(key, r="all").lease.holder == holder


def test_the_next_holder_has_a_greater_token_and_reads_what_the_last_committed(replicas, key):
    tokens = []
    for turn, agent in enumerate(["a1", "c1", "b1", "a2", "c2", "c1"]):
        swarm = replicas.connect(agent)
        with wait_for(lambda swarm=swarm: swarm.claim(key, ttl=600), "the released key") as lease:
            assert (swarm.get(key).value or 0) == turn
            assert swarm.put(key, turn + 1).committed
            tokens.append(lease.token)
    assert tokens == sorted(set(tokens))


def test_a_holder_whose_machine_was_suspended_knows_that_its_lease_is_over(a, key, monkeypatch):
    lease, read = a.claim(key, ttl=600), time.clock_gettime
    monkeypatch.setattr(time, "clock_gettime", lambda clock: read(clock) + 600 * (clock == time.CLOCK_BOOTTIME))
    assert lease.lost


def test_a_lease_that_is_not_renewed_runs_out_for_its_holder_first(a, b, key):
    first = a.claim(key, ttl=0.3)
    second = wait_for(lambda: b.claim(key, ttl=600), "the first lease to run out")
    assert first.lost
    assert second.token > first.token
    with pytest.raises(swarmctl.LeaseLost):
        first.renew()
    first.release()
    assert a.claim(key) is None


def test_a_with_block_keeps_a_lease_past_its_ttl(a, b, key):
    with a.claim(key, ttl=3) as lease:
        first = a.get(key).lease.time
        wait_for(lambda: a.get(key).lease.time > first + 3, "renewals that outlast the first ttl")
        assert not lease.lost
        assert b.claim(key) is None
    assert a.get(key).lease.released


def test_a_holder_that_is_cut_off_is_told_and_the_majority_goes_on(a, b, replicas, key):
    told = threading.Event()
    lease = a.claim(key, ttl=2)
    lease.on_lost = told.set
    try:
        with pytest.raises(swarmctl.LeaseLost), lease:
            replicas.cut("a")
            assert wait_for(lambda: b.claim(key, ttl=600), "the majority to take the key").token > lease.token
            assert lease.lost
            assert told.wait(30)
        assert not lease
        with pytest.raises(swarmctl.Unavailable, match="majority"):
            a.claim(f"{key}/free")
    finally:
        replicas.heal()


@pytest.mark.parametrize("ttl", [0, -1, 3601, float("nan"), "30s", True])
def test_an_impossible_ttl_is_refused(a, key, ttl):
    with pytest.raises(swarmctl.InvalidInput, match="3600 seconds"):
        a.claim(key, ttl)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_that_leaves_the_block_does_not_release_its_parents_lease(a, b, key):
    with a.claim(key, ttl=600) as lease:
        if (child := os.fork()) == 0:
            try:
                lease.__exit__(None)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert b.claim(key) is None
    assert b.claim(key)


@pytest.mark.parametrize("is_held", [False, True], ids=["while it is granted", "while it waits"])
def test_a_cancelled_claim_is_given_back(a, b, replicas, key, is_held):
    held = is_held and b.claim(key, ttl=600)

    async def give_up():
        async with replicas.connect_async("a2") as swarm:
            await swarm.get(key)
            claiming = asyncio.ensure_future(swarm.claim(key, ttl=600, wait=600))
            await swarm.members() if is_held else await asyncio.sleep(0)
            claiming.cancel()
            with pytest.raises(asyncio.CancelledError):
                await claiming

    asyncio.run(give_up())
    if held:
        held.release()
    assert a.claim(key, wait=30)


def test_an_async_on_lost_runs_on_both_clients(b, replicas, key):
    told = [threading.Event(), threading.Event()]

    def telling(event):
        async def on_lost():
            await asyncio.sleep(0)
            event.set()

        return on_lost

    async def hold():
        async with replicas.connect_async("a2") as swarm:
            lease = await swarm.claim(key, ttl=3)
            lease.on_lost = telling(told[0])
            async with lease:
                await asyncio.to_thread(replicas.admin, "c", "call", Revoke(key))
                await asyncio.to_thread(told[0].wait, 30)

    with pytest.raises(swarmctl.LeaseLost):
        asyncio.run(hold())
    lease = b.claim(key, ttl=3, wait=30)
    lease.on_lost = telling(told[1])
    with pytest.raises(swarmctl.LeaseLost), lease:
        replicas.admin("c", "call", Revoke(key))
        told[1].wait(30)
    assert [event.is_set() for event in told] == [True, True]


def test_large_values_cost_nobody_a_lease(a, replicas, key):
    with ExitStack() as stack:
        leases = [stack.enter_context(replicas.connect(n).claim(f"{key}/{n}", ttl=10)) for n in ("a2", "b2", "c2")]
        renewed = a.get(f"{key}/a2").lease.time
        for number in itertools.count():
            a.put(f"{key}/large", os.urandom(4 * 2**20 - 16))
            if number >= 25 and a.get(f"{key}/a2").lease.time > renewed:
                break
        assert all(leases)
    a.delete(f"{key}/large")


def test_a_semaphore_is_shared_by_both_clients(replicas, a, key):
    async def acquire():
        async with replicas.connect_async("b1") as swarm, await swarm.semaphore(key, 2).acquire(ttl=600):
            assert await swarm.semaphore(key, 2).acquire() is None

    with a.semaphore(key, 2).acquire(ttl=600), a.claim(key):
        asyncio.run(acquire())
        assert a.semaphore(key, 1).acquire() is None
    assert a.semaphore(key, 1).acquire()


@pytest.mark.parametrize("size", [0, 1001, 2.0, True, "8", None])
def test_a_semaphores_size_is_checked(a, size):
    with pytest.raises(swarmctl.InvalidInput, match="from 1 to 1,000"):
        a.semaphore("s", size)
