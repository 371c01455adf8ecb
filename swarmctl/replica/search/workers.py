"""The processes that work on one mirror. They start when they are needed, and end when they have long been idle."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

from swarmctl.model.encoding.packing import unpack
from swarmctl.model.errors import Overloaded, Unavailable
from swarmctl.protocol.wire.frames import Failure, frame
from swarmctl.replica.search.jobs import WorkerJob

T = TypeVar("T")

_IDLE_SECONDS = 300.0


class MirrorLost(Unavailable):
    """It must be made afresh."""


class OutOfTime(Exception):
    """A worker's own alarm has ended it."""


class Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self.idle_since = 0.0
        self.is_in_job = False

    @property
    def is_usable(self) -> bool:
        return self._process.returncode is None and not self.is_in_job

    async def call(self, job: WorkerJob[T]) -> T:
        jobs, answers = self._process.stdin, self._process.stdout
        assert jobs and answers
        self.is_in_job = True
        try:
            if not jobs.is_closing():
                jobs.write(frame(job))
            failure, body = unpack(await answers.readexactly(int.from_bytes(await answers.readexactly(4), "big")))
        except (asyncio.IncompleteReadError, OSError):
            if (status := await self._process.wait()) == -signal.SIGALRM:
                raise OutOfTime from None
            raise MirrorLost(f"The process that ran it ended with status {status}. See `swarmctl logs`.") from None
        self.is_in_job = False
        if failure:
            error = Failure(*failure).error()
            raise MirrorLost(str(error)) if isinstance(error, Unavailable) else error
        return job.answer_decoder()(body)

    async def end(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.communicate()


class Workers:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._idle: list[Worker] = []
        self._is_closed = False

    @asynccontextmanager
    async def one(self) -> AsyncIterator[Worker]:
        """One that is left in the middle of a job is killed."""
        self._idle = [each for each in self._idle if each.is_usable]
        worker = self._idle.pop() if self._idle else await self._start()
        try:
            yield worker
        finally:
            if worker.is_usable and not self._is_closed:
                worker.idle_since = time.monotonic()
                self._idle.append(worker)
            else:
                await worker.end()

    @property
    def has_one_too_many(self) -> bool:
        return bool(self._idle) and time.monotonic() - self._idle[0].idle_since > _IDLE_SECONDS

    async def end_one(self) -> None:
        if self._idle:
            await self._idle.pop(0).end()

    async def close(self) -> None:
        self._is_closed = True
        while self._idle:
            await self.end_one()

    async def _start(self) -> Worker:
        # SQLite sorts in the mirror's folder, as /tmp may be in memory.
        found = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "SQLITE_TMPDIR": str(self._folder)}
        command, pipe = [sys.executable, "-m", f"{__package__}.worker", str(self._folder)], asyncio.subprocess.PIPE
        try:
            return Worker(
                await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, env=os.environ | found)
            )
        except OSError as error:
            raise Overloaded(f"The server can't start a process for the query: {error.strerror}.") from None
