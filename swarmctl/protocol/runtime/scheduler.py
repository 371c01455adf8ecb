"""Timers and coroutines with no event loop: time moves only when the caller says so.

Exchanges of several steps read best as `async def`, and asyncio would bring its own clock and its own order.
"""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable
from functools import partial
from typing import Any, Generic, TypeVar

from swarmctl.model.errors import SwarmError

T = TypeVar("T")
Waited = Iterable["Promise[Any]"]
_Ready = deque[Callable[[], object]]

_QUICK_STEP = 0.03
"""Seconds. A dozen of these do a lease no harm, so long work rests only for what a step takes beyond."""
_SHORTEST_REST, _LONGEST_REST = 0.001, 2.0
"""The first is for the event loop to read what came during the step."""


def detached(error: SwarmError) -> SwarmError:
    """A copy with no traceback, to be kept or raised again.

    A traceback holds frames, and with them whole values. A frame that holds the error in turn makes a cycle, and the
    collector, which counts objects and not bytes, would leave hundreds of those lying.
    """
    copy = type(error).__new__(type(error), *error.args)
    vars(copy).update(vars(error))
    return copy


class Promise(Generic[T]):
    """A result to come. Only its first `resolve` or `fail` counts."""

    __slots__ = ("_callbacks", "_ready", "done", "error", "value")
    value: T

    def __init__(self, ready: _Ready) -> None:
        self._ready = ready
        self._callbacks: list[Callable[[Promise[T]], object]] = []
        self.done = False
        self.error: SwarmError | None = None

    @property
    def succeeded(self) -> bool:
        return self.done and self.error is None

    def resolve(self, value: T) -> None:
        if not self.done:
            self.value, self.done = value, True
            if self._callbacks:
                self._call_back()

    def fail(self, error: SwarmError) -> None:
        if not self.done:
            self.error, self.done = detached(error), True
            self._call_back()

    def follow(self, done: Promise[T]) -> None:
        """End as that one has."""
        self.fail(done.error) if done.error else self.resolve(done.value)

    def then(self, callback: Callable[[Promise[T]], object]) -> None:
        if self.done:
            self._ready.append(partial(callback, self))
        else:
            self._callbacks.append(callback)

    def _call_back(self) -> None:
        for callback in self._callbacks:
            self._ready.append(partial(callback, self))
        self._callbacks.clear()

    def __await__(self) -> Generator[Promise[T], None, T]:
        if not self.done:
            yield self
        if self.error is not None:
            raise detached(self.error)
        return self.value


class _Spawned(Promise[T]):
    """The result of a coroutine."""

    __slots__ = ("coroutine",)
    coroutine: Coroutine[Promise[object], None, T]

    def step(self, _: object) -> None:
        try:
            awaited = self.coroutine.send(None)
        except StopIteration as finished:
            self.resolve(finished.value)
        except SwarmError as error:
            self.fail(error)
        else:
            awaited._callbacks.append(self.step)


class Confirmation(Promise[T]):
    """A promise whose work is all done by the next commit. After that only word from the peers is to come."""

    __slots__ = ()


class Timer:
    __slots__ = ("action",)

    def __init__(self, action: Callable[[], object]) -> None:
        self.action: Callable[[], object] | None = action

    def cancel(self) -> None:
        self.action = None


class Scheduler:
    def __init__(self, now: float) -> None:
        self.now = now
        """Monotonic seconds. Every timeout and lease is measured on this."""
        self._timers: list[tuple[float, int, Timer]] = []
        self._timers_made = 0
        self._ready: _Ready = deque()
        self._step_began = math.inf
        self._step_ended = self._hurried_at = -math.inf
        self._rest = 0.0
        self._after_flush: list[Promise[None]] = []

    @property
    def next_due(self) -> float:
        while self._timers and self._timers[0][2].action is None:
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else math.inf

    def run_due(self) -> None:
        """What is ready, and the timers. Those that they set wait for the next call, so long work starves nobody."""
        if self._ready:
            self.run_ready()
        if self.now > self._step_began:
            self._rest = min(2 * (self.now - self._step_began - _QUICK_STEP), _LONGEST_REST)
            self._step_began, self._step_ended = math.inf, self.now
        due = []
        while self._timers and self._timers[0][0] <= self.now:
            due.append(heapq.heappop(self._timers)[2])
        if due:
            for timer in due:
                if timer.action is not None:
                    timer.action()
            self.run_ready()

    def run_ready(self) -> None:
        ready = self._ready
        while ready:
            ready.popleft()()

    def soon(self, action: Callable[[], object]) -> None:
        """Before the next commit, and after all that has arrived for it."""
        self._ready.append(action)

    def later(self, delay: float, action: Callable[[], object]) -> Timer:
        timer = Timer(action)
        self._timers_made += 1
        heapq.heappush(self._timers, (self.now + delay, self._timers_made, timer))
        return timer

    def promise(self) -> Promise[T]:
        return Promise(self._ready)

    def confirmation(self) -> Confirmation[T]:
        return Confirmation(self._ready)

    def sleep(self, seconds: float = 0.0) -> Promise[None]:
        """With no argument, it comes between two steps of long work, and lets other work in."""
        return self.first([], seconds) if seconds else self._next_step(self.promise(), 0.0)

    def after_sending(self) -> Promise[None]:
        """As a bare `sleep`, but it ends in a later flush, when this one's messages have left."""
        woken: Promise[None] = self.promise()
        self._after_flush.append(woken)
        return woken

    def end_flush(self) -> None:
        """Only now does `after_sending` set its timer. Time moves with each message, so an earlier one could be due."""
        if self._after_flush:
            for woken in self._after_flush:
                self._next_step(woken, 1e-6)
            self._after_flush = []

    def hurry(self) -> None:
        """An urgent exchange is under way, so long work rests after a slow step.

        Renewing a lease takes half a dozen messages, one after another. If each waited for a step at both its ends,
        steps that are harmless alone would use the lease up. Long work always keeps a third of the time.
        """
        self._hurried_at = self.now

    def _next_step(self, woken: Promise[None], delay: float) -> Promise[None]:
        def wake() -> None:
            is_hurried = self._hurried_at >= self._step_ended - self._rest
            rest = self._rest if is_hurried else min(self._rest, _SHORTEST_REST)
            if (left := self._step_ended + rest - self.now) > 0:
                self.later(left + 1e-6, wake)
                return
            if self._step_began > self.now:
                self._step_began = self.now
                self.later(1e-6, lambda: None)  # the time at the next flush tells what the step took, with its commit
            woken.resolve(None)

        self.later(delay, wake)
        return woken

    def first(self, promises: Waited, timeout: float) -> Promise[None]:
        """Resolves when one of them is done, or at the timeout."""
        woken: Promise[None] = self.promise()
        timer = self.later(timeout, lambda: woken.resolve(None))

        def wake(_: object) -> None:
            timer.cancel()
            woken.resolve(None)

        for promise in promises:
            promise.then(wake)
        return woken

    async def until(self, enough: Callable[[], bool], promises: Waited, timeout: float) -> bool:
        """Wait until `enough()`, for as long as one of the promises is open and the timeout has not passed."""
        deadline, watched = self.now + timeout, list(promises)
        while not enough():
            watched = [promise for promise in watched if not promise.done]
            if not watched or self.now >= deadline:
                return False
            await self.first(watched, deadline - self.now + 1e-6)
        return True

    def spawn(self, coroutine: Coroutine[Promise[object], None, T]) -> Promise[T]:
        """Runs it now, up to its first wait. A SwarmError fails the promise; any other exception reaches the driver."""
        task: _Spawned[T] = _Spawned(self._ready)
        task.coroutine = coroutine
        task.step(None)
        return task


def call(handler: Callable[[], object], answer: Callable[[SwarmError | None, object], None]) -> None:
    """Give `answer` what the handler returns, raises or promises."""
    try:
        result = handler()
    except SwarmError as error:
        answer(error, None)
        return
    if isinstance(result, Promise):
        result.then(lambda done: answer(done.error, None if done.error else done.value))
    else:
        answer(None, result)
