"""One mirror, from the replica's side: bringing it up to date, and reading from it."""

from __future__ import annotations

import asyncio
import math
import os
import shutil
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

from swarmctl.model.errors import StorageFailed, SwarmError
from swarmctl.model.slots.clock import Clock
from swarmctl.model.swarm.scopes import Scope
from swarmctl.protocol.wire.queries import AS_IT_IS, AwaitQuorum
from swarmctl.protocol.wire.queues import ListTasks
from swarmctl.protocol.wire.requests import ListClaims
from swarmctl.protocol.wire.searches import FindKeys, RunSql, Search
from swarmctl.replica.driver import Driver
from swarmctl.replica.search import jobs
from swarmctl.replica.search.copying import Copier
from swarmctl.replica.search.jobs import CopyKeys, MirrorIndex, Selected
from swarmctl.replica.search.workers import MirrorLost, Worker, Workers
from swarmctl.replica.storage.recovery import STORE_TROUBLE

if TYPE_CHECKING:
    from swarmctl.replica.search.worker.quick import QuickFinder

READERS = 3
_MOST_NAMED = 100
_FEW_FOUND, _FEW_COMPARISONS = 32, 8


class MirrorState(NamedTuple):
    """All that a replica knows of a mirror besides its files."""

    touched: list[str]
    first_entries: dict[str, Clock]
    stale_queues: list[str]
    indexes: list[MirrorIndex]
    next_expiry: float
    copied_at: float


class Mirror:
    def __init__(self, folder: Path, driver: Driver, scope: Scope | None, state: MirrorState | None = None) -> None:
        """With `state`, it goes on from the files in `folder`."""
        self.folder = folder
        self._files = [f"{folder / jobs.FILE}{suffix}" for suffix in ("", "-wal", "-shm")]
        self._driver = driver
        self._store = driver.store
        self._may_read: Callable[[str], bool] = scope.may_read if scope else lambda key: True
        self._copier = Copier(self._store, self._may_read)
        self._store.followers.append(self._copier.touched)
        self.workers = Workers(folder)
        self._quick: QuickFinder | None = None
        self._writing = asyncio.Lock()
        self._readers = asyncio.Semaphore(READERS)
        self._updates: set[asyncio.Task[None]] = set()
        self._is_built = False
        self._failure: SwarmError | None = None
        self._indexes: set[MirrorIndex] = set()
        self._named_once: set[MirrorIndex] = set()
        self._next_expiry = math.inf
        self._copied_at = -math.inf  # in swarm time, at the latest
        self.used_at = time.monotonic()
        if state:
            touched = self._copier.touched
            touched.keys, touched.first_entries = set(state.touched), state.first_entries
            self._copier.stale_queues, self._indexes = set(state.stale_queues), set(state.indexes)
            self._is_built, self._next_expiry, self._copied_at = True, state.next_expiry, state.copied_at

    @property
    def state(self) -> MirrorState | None:
        """None if it is not worth keeping."""
        if not (self._is_built and self.is_sound) or self._updates:
            return None
        touched, rest = self._copier.touched, (list(self._indexes), self._next_expiry, self._copied_at)
        return MirrorState(list(touched.keys), touched.first_entries, list(self._copier.stale_queues), *rest)

    @property
    def is_sound(self) -> bool:
        if self._failure or self._copier.touched.is_overrun or self._driver.store is not self._store:
            return False
        return not self._is_built or all(os.access(file, os.F_OK) for file in self._files)

    async def select(self, search: Search, deliver: Callable[[Selected], Awaitable[None]]) -> None:
        """It sees all that the store held when this was called."""
        self.used_at = time.monotonic()
        indexes = jobs.indexes_for(search)
        if isinstance(search, RunSql):  # a question that is asked once is not worth an index
            named = jobs.indexes_to_speed_up(search.sql)
            indexes |= named & self._named_once
            self._named_once = named | (self._named_once if len(self._named_once) < _MOST_NAMED else set())
        await self._update(indexes)
        if self._quick and _is_small(search) and (page := self._quick.find(search)):
            return await deliver(page)
        async with self._readers:
            job = jobs.SelectRows(search)
            while lacks := await self._read(job, deliver):
                if "tasks" in lacks:
                    await self._update(set(), with_tasks=True)
                claims = await self._driver.ask(ListClaims(search.prefix)) if "claims" in lacks else []
                job = jobs.SelectRows(search, True, [each for each in claims if self._may_read(each.key)])

    async def close(self) -> None:
        """Those who are reading finish, from files that have no name any more."""
        self._failure = self._failure or MirrorLost("Its copy of the data was thrown away meanwhile.")
        self._store.followers.remove(self._copier.touched)
        if self._quick:
            self._quick.close()
        await asyncio.gather(*self._updates, return_exceptions=True)
        await self.workers.close()
        await asyncio.to_thread(shutil.rmtree, self.folder, ignore_errors=True)

    async def stop(self) -> None:
        """Its files stay, and it goes on noting what changes."""
        for update in self._updates:
            update.cancel()
        await asyncio.gather(*self._updates, return_exceptions=True)
        await self.workers.close()

    async def _read(self, job: jobs.SelectRows, deliver: Callable[[Selected], Awaitable[None]]) -> list[str]:
        async with self.workers.one() as worker:
            page = await worker.call(job)
            while page.more:
                worker.is_in_job = True  # it holds a snapshot
                await deliver(page)
                page = await worker.call(jobs.SelectMore())
            if not (self._quick or self._failure) and _is_small(job.search):
                from swarmctl.replica.search.worker.quick import QuickFinder  # a swarm that never asks loads no apsw

                self._quick = QuickFinder(self.folder / jobs.FILE)
        if not page.lacks:
            await deliver(page)
        return list(page.lacks)

    async def _update(self, indexes: set[MirrorIndex], with_tasks: bool = False) -> None:
        """It goes on if its asker gives up, as the next one needs it too."""
        if self._updates or self._is_behind(indexes, with_tasks):
            self._updates.add(update := asyncio.create_task(self._update_in_turn(indexes, with_tasks)))
            update.add_done_callback(self._updates.discard)
            await asyncio.shield(update)
        self._check()

    def _is_behind(self, indexes: set[MirrorIndex], with_tasks: bool) -> bool:
        copier = self._copier
        if not self._is_built or copier.touched.keys or (with_tasks and copier.stale_queues):
            return True
        return not (self._copied_at <= self._store.now < self._next_expiry and indexes <= self._indexes)

    async def _update_in_turn(self, indexes: set[MirrorIndex], with_tasks: bool) -> None:
        async with self._writing:
            if self._failure or not self._is_behind(indexes, with_tasks):
                return
            try:
                async with self.workers.one() as worker:
                    await self._copy_changes(worker, indexes)
                    if with_tasks:
                        await self._copy_tasks(worker)
                    if missing := indexes - self._indexes:
                        await worker.call(jobs.BuildIndexes(sorted(missing)))
                        self._indexes |= missing
            except SwarmError as error:
                self._failure = error
            except STORE_TROUBLE as trouble:
                self._failure = MirrorLost(f"The store had to be opened again: {trouble}.")
                if self._driver.store is self._store:
                    self._driver.recover(trouble)
            except BaseException:
                self._failure = MirrorLost("Copying the data was cut short.")
                raise

    async def _copy_changes(self, worker: Worker, indexes: set[MirrorIndex]) -> None:
        self._check()
        copier, now = self._copier, self._store.now
        if not self._is_built:
            try:
                self.folder.mkdir(parents=True)
            except OSError as error:
                raise StorageFailed(f"A query needs {self.folder}, which can't be made: {error.strerror}.") from None
            await worker.call(jobs.CreateMirror())
            await worker.call(jobs.BuildIndexes(list(indexes & {jobs.JSON})))  # so that no row is written twice
            await self._copy(worker, copier.everything())
        if now < self._copied_at:  # the clock was set back, so what had expired is shown again
            for _, key, _ in self._store.expiring(now, self._copied_at):
                copier.touched.note(key)
        self._copied_at = now
        while True:
            expired = await worker.call(jobs.ListExpired(self._store.now)) if self._next_expiry <= now else []
            for key in expired:
                copier.touched.note(key)
            if self._is_built and not copier.touched.keys and self._next_expiry > now:
                return
            self._check()
            await self._copy(worker, copier.changes())
            self._is_built = True
            self._next_expiry = await worker.call(jobs.CommitMirror())
            if self._next_expiry > now or self._store.now < now:
                return

    async def _copy(self, worker: Worker, pages: Iterator[CopyKeys]) -> None:
        self._check()
        while page := next(pages, None):
            self._copied_at = max(self._copied_at, self._store.now)
            await self._driver.ask(AwaitQuorum(AS_IT_IS))  # for its commit, so that no crash takes an answer back
            await worker.call(page)
            self._check()

    async def _copy_tasks(self, worker: Worker) -> None:
        queues, self._copier.stale_queues = self._copier.stale_queues, set()
        for queue in sorted(queues):
            after = None
            while True:
                listed, rest = await self._driver.ask(ListTasks(queue, after, with_done=True))
                listed = [task for task in listed if task.state != "done" or task.encoded_result]
                await worker.call(jobs.CopyTasks(queue, listed, is_first=after is None))
                if any(task.state == "delayed" or task.forgotten for task in listed):  # these change with no write
                    self._copier.stale_queues.add(queue)
                if (after := rest) is None:
                    break
        await worker.call(jobs.CommitMirror())

    def _check(self) -> None:
        if self._failure:
            raise type(self._failure)(str(self._failure))
        if self._driver.is_reopening or self._driver.store is not self._store or self._copier.touched.is_overrun:
            raise MirrorLost("The store was opened again, or changed faster than it could be copied.")


def _is_small(search: Search) -> TypeGuard[FindKeys]:
    if type(search) is not FindKeys or search.text is not None or search.near is not None:
        return False
    return search.limit <= _FEW_FOUND and len(search.where) <= _FEW_COMPARISONS
