"""Transactions, `adjust` and rate limits through both clients, on real replicas."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import swarmctl
from swarmctl.client.asynchronous import AsyncSwarm


def test_a_transaction_reads_its_own_writes_and_makes_every_kind_together(a, b, key):
    a.set_field(f"{key}/map", "x", 1)
    a.put(f"{key}/gone", 1)

    def write_all(tx):
        fields = tx.get(f"{key}/map").value
        fields.update(x=2, y=3)
        assert tx.get(f"{key}/map").value == {"x": 1}
        tx.put(f"{key}/map", fields)
        tx.put(f"{key}/register", [1])
        tx.put(f"{key}/register", [*tx.get(f"{key}/register").value, 2])
        tx.delete(f"{key}/gone")
        assert not tx.get(f"{key}/gone").exists
        tx.add(f"{key}/set", "e")
        tx.incr(f"{key}/counter", 2)
        tx.append(f"{key}/log", "entry")
        tx.adjust(f"{key}/number", 5, default=1)
        with pytest.raises(swarmctl.InvalidInput, match="Read it first"):
            tx.get(f"{key}/counter")
        return "result"

    receipt = a.transact(write_all)

    assert (receipt.value, receipt.values) == ("result", {f"{key}/number": 6})
    expected = {"counter": 2, "log": ["entry"], "map": {"x": 2, "y": 3}, "number": 6, "register": [1, 2], "set": ["e"]}
    for reads in (a.scan(f"{key}/"), b.scan(f"{key}/", fresh=True)):
        assert {read.key.removeprefix(f"{key}/"): read.value for read in reads} == expected


def test_one_try_raises_conflict_for_what_it_read_and_for_nothing_else(a, b, key):
    a.set_field(key, "mine", 1)
    with a.transaction() as tx:
        tx.set_field(key, "mine", tx.get_field(key, "mine") + 1)
        assert (tx.get_field(key, "mine"), tx.get_field(key, "none", "default")) == (2, "default")
        b.set_field(key, "theirs", 1).wait(30)
    with pytest.raises(swarmctl.InvalidInput, match="is over"):
        tx.put(key, 1)

    with pytest.raises(swarmctl.Conflict, match=key), a.transaction() as tx:
        tx.get(key)
        tx.put(f"{key}/other", 1)
        b.update(key, lambda held: {**held, "theirs": 2})
    with pytest.raises(KeyError), a.transaction() as tx:
        tx.put(f"{key}/other", 1)
        raise KeyError
    assert [read.value for read in a.scan(key, fresh=True)] == [{"mine": 2, "theirs": 2}]


def test_siblings_need_a_merge(a, key):
    for value in (1, 5):
        a.put(key, value, context="")

    with pytest.raises(swarmctl.Conflict, match="merge"):
        a.transact(lambda tx: tx.get(key))
    a.transact(lambda tx: tx.put(key, tx.get(key, merge=max).value + 1))
    assert a.get(key).siblings == [6]


def test_a_task_that_a_transaction_finished_leaves_its_block_quietly(a, key):
    jobs, lost = a.queue(key), []
    jobs.put("work", id="1")
    with jobs.take(ttl=20, wait=30) as task:
        task.on_lost = lambda: lost.append(task)
        with a.transaction() as tx:
            tx.put(key, "result")
            tx.done(task)

    assert (a.get(key).value, jobs.counts().unfinished, lost, task.lost) == ("result", 0, [], False)


def test_nothing_is_written_under_a_lease_that_was_released(a, key):
    lease = a.claim(key)
    lease.release()

    with pytest.raises(swarmctl.LeaseLost), a.transaction() as tx:
        tx.put(key, 1)
        tx.require(lease)
    assert not a.get(key, fresh=True).exists


def test_ids_are_unique_while_some_agents_still_use_update(a, b, key):
    def next_id(number):
        client = (a, b)[number % 2]
        return (client.adjust(key, 1) if number % 3 else client.update(key, lambda n: n + 1, default=0)).value

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(next_id, range(120))) == list(range(1, 121))
    assert [a.adjust(key, 1, op_id="once").value for _ in range(2)] == [121, 121]


def test_update_takes_a_ttl(a, key):
    a.update(key, lambda n: n + 1, default=0, ttl=600)
    assert a.get(key).expires is not None


def test_the_async_client_has_them_all(replicas, key):
    async def move(tx):
        tx.put(f"{key}/b", (await tx.get(f"{key}/a")).value)
        tx.delete(f"{key}/a")

    async def main():
        async with AsyncSwarm("a1", replicas.endpoint("a1")) as client:
            spent = await asyncio.gather(
                *(client.adjust(f"{key}/a", -3, at_least=0, default=10) for _ in range(5)), return_exceptions=True
            )
            assert sum(type(each) is swarmctl.OutOfBounds for each in spent) == 2
            await client.transact(move)
            async with client.transaction() as tx:
                tx.put(f"{key}/c", (await tx.get(f"{key}/b")).value + 1)
            assert [read.value async for read in client.scan(key)] == [1, 2]
            limit = client.rate_limit(f"{key}/rate", 10, per=3600)
            assert [await limit.acquire(amount, wait=60) for amount in (6, 6, 4, 1)] == [True, False, True, False]

    asyncio.run(main())


def test_bad_input_is_refused_with_its_cure(a, key):
    a.put(key, "text")
    for call, text in (
        (lambda: a.adjust(key, 1, at_least=2, at_most=1), "no value could be"),
        (lambda: a.adjust(key, 1, at_least="0"), "is a number"),
        (lambda: a.rate_limit(key, 0, per=1), "above 0"),
        (lambda: a.rate_limit(key, 5, per=1).acquire(6), "could never be granted"),
        (lambda: a.rate_limit(key, 5, per=1).acquire(), "a name of its own"),
        (lambda: a.transact(lambda tx: tx.incr(key, op_id="x")), "belong to the whole"),
        (lambda: a.transact(lambda tx: tx.require(None)), "no lease"),
    ):
        with pytest.raises(swarmctl.InvalidInput, match=text):
            call()


def test_a_transaction_that_is_misused_writes_nothing(a, key):
    def commit_inside(tx):
        tx.adjust(key, -30)
        tx.commit()

    async def write(tx):
        tx.put(key, 1)

    with a.transaction() as tx:
        queue = tx.queue("late")
    for cure, misuse in [
        ("Take out the `commit`", lambda: a.transact(commit_inside)),
        ("connect_async", lambda: a.transact(write)),
        ("only inside", lambda: queue.put(1)),
        ("from 0.001", lambda: a.rate_limit(key, 10, per=5e-324)),
    ]:
        with pytest.raises(swarmctl.InvalidInput, match=cure):
            misuse()
    with pytest.raises(swarmctl.LimitExceeded, match="Use integers"):
        a.adjust(key, 1, default=2.0**53)
    assert not a.get(key, fresh=True).exists


def test_a_task_whose_block_ends_first_is_still_finished_with_its_results(a, key):
    (queue := a.queue("inner-block")).put("work")

    with a.transaction() as tx, queue.take(wait=10) as task:
        tx.put(key, "result")
        tx.done(task)

    assert (a.get(key).value, queue.counts().running, queue.take()) == ("result", 0, None)


def test_a_row_of_a_key_that_is_sharded_per_agent_is_checked_as_a_field(a, key):
    a.put(key, {a.agent: 1})
    a.shard(key, "per-agent")
    a.put(key, {a.agent: 2})
    a.transact(lambda tx: tx.put(f"{key}/copy", tx.get_field(key, a.agent)), deadline=5)

    with pytest.raises(swarmctl.Conflict), a.transaction() as tx:
        tx.put(f"{key}/copy", tx.get_field(key, a.agent))
        a.put(key, {a.agent: 3}, w="all")


def test_a_condition_that_no_retry_could_meet_is_not_retried(a, key):
    a.put(key, 1)
    calls = []

    with pytest.raises(swarmctl.Conflict, match="if_absent"):
        a.transact(lambda tx: calls.append(tx.put(key, 2, if_absent=True)))

    assert len(calls) == 1
