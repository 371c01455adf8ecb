"""The client for asyncio."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextlib import suppress
from typing import cast

from swarmctl.api.leases import HeldLease, Places
from swarmctl.api.models import Model
from swarmctl.api.operations import Operations, WriteBuffer
from swarmctl.api.plan import Agent, Awaiting, Call, Emit, Pending, Plan, T
from swarmctl.api.queues import HeldTask, TaskQueue
from swarmctl.api.rates import RateLimiter
from swarmctl.api.receipts import Written
from swarmctl.api.transactions import OpenTransaction
from swarmctl.api.writes import Writes
from swarmctl.client.interrupts import is_cancelled_by_stop, is_stop
from swarmctl.client.launched import check_not_diverted
from swarmctl.client.signatures import returning
from swarmctl.client.transport.asynchronous import Channel, on_own_thread, run_plan
from swarmctl.client.transport.endpoint import Endpoint, Locate
from swarmctl.model.errors import Conflict, SwarmError
from swarmctl.model.keys.write import Outcome, Write
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.protocol.wire.requests import MakeWrite


class _OfAsyncSwarm(Awaiting):
    _client: Agent

    def _run(self, plan: Plan[T]) -> Pending[T]:
        return cast(AsyncSwarm, self._client)._run(plan)


@returning()
class AsyncReceipt(Written, _OfAsyncSwarm):
    pass


@returning(R=None, W=AsyncReceipt)
class AsyncBatch(WriteBuffer[AsyncReceipt], _OfAsyncSwarm):
    """Its write methods only collect, and are not awaited. `send`, or the end of `async with`, makes the writes."""

    async def __aenter__(self) -> AsyncBatch:
        return self

    async def __aexit__(self, raised: type[BaseException] | None, *details: object) -> None:
        if raised is None and self._writes:
            await self.send()


@returning(R=None, W=AsyncReceipt)
class AsyncTransaction(OpenTransaction[AsyncReceipt], _OfAsyncSwarm):
    """Only its reads are awaited. Leaving a `async with` block makes its writes, unless the block raised."""

    async def __aenter__(self) -> AsyncTransaction:
        return self

    async def __aexit__(self, raised: type[BaseException] | None, *details: object) -> None:
        if raised is None and not self._is_over:
            await self.commit()
        self._is_over = True


@returning()
class AsyncRateLimit(RateLimiter, _OfAsyncSwarm):
    pass


@returning()
class AsyncLease(HeldLease, _OfAsyncSwarm):
    """In `async with` a task renews it, and calls `on_lost`. Leaving releases it, or raises LeaseLost."""

    _keeper: asyncio.Task[None] | None = None

    async def __aenter__(self) -> AsyncLease:
        self._keeper = asyncio.create_task(self._keep())
        cast(AsyncSwarm, self._client)._note_keeping(self)
        return self

    async def __aexit__(self, raised: type[BaseException] | None, *details: object) -> None:
        await self.release()
        if raised is None and self._is_ours and self.lost:
            self.check()

    def _stop_renewing(self) -> None:
        if self._keeper:
            self._keeper.cancel()

    async def _keep(self) -> None:
        sleep = cast(AsyncSwarm, self._client)._sleep
        with suppress(SwarmError):
            while True:
                await sleep(self._tend_in)
                await self._run(self._tend())
        await sleep(self.remaining + 0.002)
        self._keeper = None  # a release must not cut `on_lost` short
        if self.lost and self.on_lost and isinstance(called := self.on_lost(), Awaitable):
            await called


@returning(H=AsyncLease)
class AsyncSemaphore(Places[AsyncLease], _OfAsyncSwarm):
    _lease = AsyncLease


@returning()
class AsyncTask(HeldTask, AsyncLease):
    """In `async with` it is renewed. Leaving makes it done, or failed if the block raised."""

    async def __aenter__(self) -> AsyncTask:
        await super().__aenter__()
        return self

    async def __aexit__(self, raised: type[BaseException] | None, *details: object) -> None:
        error = cast(BaseException | None, details[0])
        is_stopped = await is_cancelled_by_stop() if isinstance(error, asyncio.CancelledError) else is_stop(error)
        await self._run(self._release() if is_stopped else self._leaving(error))


@returning(W=AsyncReceipt, T=AsyncTask)
class AsyncQueue(TaskQueue[AsyncReceipt, AsyncTask], _OfAsyncSwarm):
    _receipt, _task = AsyncReceipt, AsyncTask

    def _stream(self, plan: Plan[None]) -> AsyncIterator[object]:
        return cast(AsyncSwarm, self._client)._stream(plan)


@returning(R=Awaitable[AsyncReceipt], W=AsyncReceipt, H=AsyncLease)
class AsyncSwarm(Operations[AsyncReceipt, AsyncLease], Writes[Pending[AsyncReceipt]], Awaiting):
    """One agent's way into the swarm, for any number of tasks on one event loop at a time."""

    _receipt, _lease, _transaction = AsyncReceipt, AsyncLease, AsyncTransaction

    def __init__(
        self,
        agent: str,
        locate: Locate | Endpoint,
        timeout: float | None = 30.0,
        on_close: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(agent, timeout)
        self._channel = Channel(agent, locate, self._timeout)
        self._on_close = on_close
        self._check_reach: Callable[[], None] = check_not_diverted

    def batch(self) -> AsyncBatch:
        return AsyncBatch(self)

    def transaction(self, *, w: QuorumSize | None = None, op_id: str | None = None) -> AsyncTransaction:
        """One try at a transaction, for a `with` block. It raises Conflict if something that it read has changed."""
        return AsyncTransaction(self, AsyncReceipt, w, op_id)

    def rate_limit(self, name: str, limit: float, *, per: float) -> AsyncRateLimit:
        """At most `limit` in any `per` seconds, over all the agents who use this name."""
        return AsyncRateLimit(self, name, limit, per)

    def queue(self, name: str, *, model: Model = None, result_model: Model = None) -> AsyncQueue:
        """`model` describes its tasks' values, and `result_model` what `done` is given."""
        return AsyncQueue(self, name, model, result_model)

    def semaphore(self, name: str, size: int) -> AsyncSemaphore:
        return AsyncSemaphore(self, name, size)

    async def close(self) -> None:
        self._is_closed = True
        self._channel.close()
        if self._on_close:
            await on_own_thread(self._on_close)

    def __await__(self) -> Generator[object, None, AsyncSwarm]:
        """For `await connect_async()`. The connection is made by the first request all the same."""
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncSwarm:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _sleep(self, seconds: float) -> None:
        """By the clock of `_now`."""
        await asyncio.sleep(seconds)

    def _note_keeping(self, lease: HeldLease) -> None:
        """An `async with` block has begun to renew it. A swarm for tests needs to know."""

    def _call(self, call: Call) -> Awaitable[object]:
        self._check_reach()
        return self._channel.call(call)

    async def _write(self, write: Write) -> AsyncReceipt:
        # `_writing`, without the generators: this is the path that the busiest agents spend their time in.
        ticket = self._take_ticket()
        try:
            outcome = cast(Outcome, await self._call(Call(MakeWrite(ticket, self._following_get(write)))))
        except Conflict:
            self._give_back(ticket)
            raise
        self._give_back(ticket)
        return AsyncReceipt(self, write.key, write.w, outcome)

    async def _run(self, plan: Plan[T]) -> T:
        return cast(T, (await run_plan(self._call, plan, self._sleep))[0])

    async def _stream(self, plan: Plan[None]) -> AsyncIterator[object]:
        while type(step := await run_plan(self._call, plan, self._sleep)) is Emit:
            for item in step.items:
                yield item
