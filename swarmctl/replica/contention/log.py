"""A replica's record of the writes that it coordinated: the raw material of `contention-report`.

The event loop only appends to a list. Counting and the disk belong to one thread, which starts at the first write, so
an idle replica pays for none of it. Nothing here may take the replica down: a failure costs figures, and is reported.
"""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from swarmctl.model.recording.attempt import Attempt
from swarmctl.model.recording.contention import Ranking, RankingQuestion, Tallies, TalliesQuestion

if TYPE_CHECKING:
    from swarmctl.replica.contention.store import ContentionStore

SAVE_EVERY = 2.0
"""Seconds. A `kill -9` loses the figures of about this long."""
MAX_WAITING = 100_000
"""Attempts held while the disk is stuck. One that stands for several keys counts as that many."""

T = TypeVar("T")
_logger = logging.getLogger(__name__)


class ContentionLog:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._waiting: list[Attempt] = []
        self._now = self._saved_at = 0.0
        self._saving: Future[None] | None = None
        self._thread: ThreadPoolExecutor | None = None
        self._store: ContentionStore | None = None
        self._problem: str | None = None
        self._started, self._cpu_at_start = time.monotonic(), time.process_time()

    def record(self, attempt: Attempt) -> None:
        self._waiting.append(attempt)

    def flush(self, now: float) -> None:
        """Hand what was recorded to the thread, if it is time. `now` is in seconds since the epoch."""
        self._now = now
        if not self._waiting or 0 <= now - self._saved_at < SAVE_EVERY:
            return
        if self._saving is None or self._saving.done():
            self._hand_over()
        elif sum([1 + len(each.alike) for each in self._waiting]) > MAX_WAITING:
            self._waiting = []
            self._note("the disk could not keep up")

    async def ranking(self, question: RankingQuestion) -> Ranking:
        answer = await self._ask(lambda store: store.ranking(question)) or Ranking([], {})
        cores_used = (time.process_time() - self._cpu_at_start) / (time.monotonic() - self._started)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return answer._replace(problem=self._problem, cores_used=cores_used, cores=cores)

    async def tallies(self, question: TalliesQuestion) -> Tallies:
        return await self._ask(lambda store: store.tallies(question)) or Tallies([])

    def close(self) -> None:
        if self._waiting:
            self._hand_over()
        if self._thread is not None:
            self._thread.shutdown()
            self._thread = None
        self._close_store()

    async def _ask(self, work: Callable[[ContentionStore], T]) -> T | None:
        if self._waiting:
            self._hand_over()
        return await asyncio.wrap_future(self._submit(work)) if self._thread or self._path.exists() else None

    def _hand_over(self) -> None:
        attempts, self._waiting = self._waiting, []
        self._saved_at = self._now
        now = attempts[-1].time
        self._saving = self._submit(lambda store: store.add(attempts, now))

    def _submit(self, work: Callable[[ContentionStore], T]) -> Future[T | None]:
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "contention")
        return self._thread.submit(self._guarded, work)

    def _guarded(self, work: Callable[[ContentionStore], T], again: bool = True) -> T | None:
        from swarmctl.replica.contention.store import ContentionStore, is_damage

        try:
            if self._store is None:
                self._store = ContentionStore(self._path)
            return work(self._store)
        except Exception as error:
            self._close_store()
            if not is_damage(error):
                self._note(str(error))
                return None
            self._note(f"its file was damaged ({error}) and was begun anew")
            for suffix in ("", "-wal", "-shm"):
                with suppress(OSError):
                    os.replace(f"{self._path}{suffix}", f"{self._path}.damaged{suffix}")
            return self._guarded(work, again=False) if again else None

    def _close_store(self) -> None:
        store, self._store = self._store, None
        if store is not None:
            store.close()

    def _note(self, problem: str) -> None:
        if problem != self._problem:
            _logger.warning("The contention log lost figures: %s", problem)
        self._problem = problem
