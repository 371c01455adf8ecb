"""Waiting for the disk. A slow one is waited for on a thread, so that the replica reads and merges meanwhile."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

_QUICK = 0.0006
"""Seconds. Up to about here, the handover to a thread and back costs more than it gains."""
_SLOW_IN_A_ROW = 8
"""Fewer may only show that the machine is busy."""


class Syncer:
    def __init__(self, sync: Callable[[], None], on_failure: Callable[[Exception], None]) -> None:
        self._sync = sync
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "fsync")
        self._slow_in_a_row = 0
        self._running: tuple[Future[None], Callable[[], None]] | None = None

    @property
    def is_busy(self) -> bool:
        return self._running is not None

    def start(self, then: Callable[[], None], *, has_other_work: bool) -> None:
        """One at a time. `then` may be called before this returns."""
        if self._slow_in_a_row < _SLOW_IN_A_ROW or not has_other_work:
            self._conclude(self._timed_sync, then)
            return
        self._running = (future := self._thread.submit(self._timed_sync), then)
        future.add_done_callback(lambda done: self._loop.call_soon_threadsafe(self._on_done, done))

    def finish(self) -> None:
        """Block until the one under way, if any, has ended."""
        if self._running:
            (future, then), self._running = self._running, None
            self._conclude(future.result, then)

    def _on_done(self, future: Future[None]) -> None:
        if self._running and self._running[0] is future:
            self.finish()

    def _conclude(self, wait: Callable[[], None], then: Callable[[], None]) -> None:
        try:
            wait()
        except Exception as trouble:
            self._on_failure(trouble)
        else:
            then()

    def _timed_sync(self) -> None:
        began = time.monotonic()
        self._sync()
        self._slow_in_a_row = self._slow_in_a_row + 1 if time.monotonic() - began > _QUICK else 0
