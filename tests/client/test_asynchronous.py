import asyncio
import inspect
import time

import pytest

import swarmctl
from swarmctl.model.recording.contention import TalliesQuestion


def public_methods(cls):
    members = inspect.getmembers(cls, inspect.isfunction)
    return {name: list(inspect.signature(each).parameters.values()) for name, each in members if name[0] != "_"}


@pytest.mark.parametrize("name", ["Swarm", "Batch", "Lease", "Receipt"])
def test_it_has_the_blocking_clients_methods(name):
    assert public_methods(getattr(swarmctl, f"Async{name}")) == public_methods(getattr(swarmctl, name))


def test_each_method_works(replicas, key):
    async def doubled(number):
        return 2 * number

    async def use():
        async with replicas.connect_async("a1") as swarm:
            watch = swarm.watch(f"{key}/")
            assert await (await swarm.put(f"{key}/n", 2)).wait(30)
            assert (await anext(watch)).value == 2
            await swarm.update(f"{key}/n", doubled, merge=max)
            assert (await anext(watch)).value == 4
            async with swarm.batch() as batch:
                batch.append(f"{key}/log", "x")
            assert batch.receipts[0].committed
            assert [read.value async for read in swarm.scan(key)] == [["x"], 4]
            assert [info.kind for info in await swarm.keys(key)] == ["log", "register"]
            assert [entry.value for entry in await swarm.entries(f"{key}/log")] == ["x"]
            assert await swarm.summary(f"{key}/log") == []
            assert len(await swarm.members()) == 3
            async with await swarm.claim(key, ttl=600) as lease:
                await lease.renew()
                assert await swarm.claim(key) is None
            assert (await swarm.get(key)).lease.released
            with pytest.raises(swarmctl.WrongKind):
                await swarm.incr(f"{key}/n")

    asyncio.run(use())


def test_writes_in_flight_ride_out_a_crash_and_count_once(replicas, key):
    def crash():
        replicas.stop("a")
        replicas.start("a")

    async def count(swarm, until):
        made = 0
        while not until.done():
            await swarm.incr(key)
            made += 1
        return made

    async def use():
        async with replicas.connect_async("a1") as swarm:
            await swarm.incr(key, 0)
            crashing = asyncio.ensure_future(asyncio.to_thread(crash))
            made = await asyncio.gather(*(count(swarm, crashing) for _ in range(300)))
            await crashing
            assert (await swarm.get(key)).value == sum(made) >= 300

    asyncio.run(use())


def test_a_cancelled_request_leaves_the_client_usable(replicas, key):
    async def use():
        async with replicas.connect_async("a1") as swarm:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(swarm.watch(key)), 0.05)
            await swarm.put(key, 1)
            assert (await swarm.get(key)).value == 1

    asyncio.run(use())


def test_one_client_serves_one_event_loop_after_another(replicas, key):
    swarm = replicas.connect_async("a1")
    for _ in range(3):
        asyncio.run(swarm.incr(key))
    assert asyncio.run(swarm.get(key)).value == 3
    asyncio.run(swarm.close())


def test_a_put_after_a_get_is_marked_as_one_in_the_contention_log(replicas, key):
    async def get_and_put():
        async with replicas.connect_async("a1") as client:
            await client.put(key, 1)
            await client.put(key, (await client.get(key)).value + 1)

    asyncio.run(get_and_put())
    (cell,) = replicas.admin("a", "contention_tallies", TalliesQuestion([key], [0, time.time() + 60])).cells
    assert cell.row.puts_after_get == 1
