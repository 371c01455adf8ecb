"""Any value in any public argument of either client works, or is refused with a SwarmError."""

import asyncio
import inspect
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import count, islice

import pytest

import swarmctl
from swarmctl.protocol.wire.handshake import http_token

ODD = [None, "5", "", "\ud800", b"5", -1, 0, 1.5, True, math.nan, math.inf, 2**64, 10**5000, [], {10**5000: 1}]
ODD += [Decimal(1), object()]
MAY_NEVER_END = {("watch", "timeout"), ("take", "wait")}


@pytest.fixture
def launched(replicas, monkeypatch):
    endpoint = replicas.endpoint("a1")
    monkeypatch.setenv("SWARMCTL_URL", f"http://{endpoint.host}:{endpoint.port}")
    monkeypatch.setenv("SWARMCTL_TOKEN", http_token(endpoint.secret, "a1"))
    monkeypatch.setenv("SWARMCTL_AGENT", "a1")


async def result_of(called):
    if isinstance(called, AsyncIterator):
        return await anext(called, None)
    if isinstance(called, Iterator):
        return list(islice(called, 1))
    return await called if inspect.iscoroutine(called) else called


@pytest.mark.parametrize("connect", [swarmctl.connect, swarmctl.connect_async])
def test_every_argument_of_every_method(launched, connect, key):
    names, raw = (f"{key}/{number}" for number in count()), set()
    usual = {
        "value": 1,
        "element": 1,
        "field": "f",
        "kind": "counter",
        "error": "why",
        "values": [1],
        "function": lambda old: 1,
    }

    async def try_all(make):
        for name, _ in inspect.getmembers(type(await make()), inspect.isfunction):
            parameters = {} if name.startswith("_") else inspect.signature(getattr(await make(), name)).parameters
            for parameter in parameters:
                for odd in ODD if (name, parameter) not in MAY_NEVER_END else [None, "5", -1, math.nan, []]:
                    needed = [each for each in parameters if parameters[each].default is inspect.Parameter.empty]
                    arguments = {each: usual.get(each) or next(names) for each in needed}
                    if name == "watch":
                        arguments |= {"prefix": f"{key}/written"}
                    if name == "wait" and "id" in parameters:
                        arguments = {"id": "ended", "timeout": 0}
                    try:
                        with suppress(swarmctl.SwarmError):
                            await result_of(getattr(await make(), name)(**{**arguments, parameter: odd}))
                    except Exception as error:
                        raw.add(f"{name}({parameter}={type(odd).__name__}): {type(error).__name__}")

    async def main():
        swarm = connect()
        receipt = await result_of(swarm.put(f"{key}/written", 1))
        await result_of(swarm.queue(key).put(1, id="ended"))
        await result_of((await result_of(swarm.queue(key).take(wait=30))).done())

        async def task():
            queue = swarm.queue(next(names))
            await result_of(queue.put(1))
            return await result_of(queue.take(wait=30))

        for target in (swarm, receipt, swarm.queue(key)):
            await try_all(lambda target=target: result_of(target))
        await try_all(task)
        await result_of(swarm.close())

    asyncio.run(main())
    assert not raw, sorted(raw)


@pytest.mark.parametrize("connect", [swarmctl.connect, swarmctl.connect_async])
@pytest.mark.parametrize("parameter", ["agent", "inventory", "timeout"])
def test_every_argument_of_connect(launched, connect, parameter, key):
    async def main():
        for odd in ODD:
            with suppress(swarmctl.SwarmError):
                swarm = connect(**{parameter: odd})
                try:
                    await result_of(swarm.update(key, lambda old: 1))
                finally:
                    await result_of(swarm.close())

    asyncio.run(main())


def test_no_timeout_means_no_limit_and_connecting_may_be_awaited(launched, key):
    async def main():
        async with await swarmctl.connect_async(timeout=None) as swarm:
            return (await swarm.get(key)).value

    with swarmctl.connect(timeout=None) as swarm:
        assert swarm.claim(key) and swarm.update(key, lambda old: 1).wait(None)
        with pytest.raises(swarmctl.InvalidInput, match="seconds"):
            swarm.put(key, 1).wait("5")
    assert asyncio.run(main()) == 1
