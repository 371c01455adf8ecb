"""Does one job after another, until its input ends."""

from __future__ import annotations

import os
import select
import signal
import sys
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import apsw

from swarmctl.model.encoding.packing import unpack
from swarmctl.model.errors import StorageFailed, SwarmError, Unavailable
from swarmctl.protocol.wire.frames import Failure, frame
from swarmctl.replica.search import jobs
from swarmctl.replica.search.worker import indexes, schema
from swarmctl.replica.search.worker.filling import Filler
from swarmctl.replica.search.worker.selecting import Selector


class _Jobs:
    def __init__(self, folder: Path) -> None:
        self._path = folder / jobs.FILE

    @cached_property
    def _db(self) -> apsw.Connection:
        return schema.connect(self._path)

    @cached_property
    def _filler(self) -> Filler:
        return Filler(self._db)

    @cached_property
    def _selector(self) -> Selector:
        return Selector(self._db, schema.connect(self._path, apsw.SQLITE_OPEN_READONLY))

    def do(self, job: object) -> object:
        match job:
            case jobs.CreateMirror():
                schema.create(self._path)
            case jobs.CopyKeys():
                self._filler.copy_keys(job)
            case jobs.CopyTasks():
                self._filler.copy_tasks(job)
            case jobs.ListExpired():
                return self._filler.expired(job.now)
            case jobs.CommitMirror():
                return self._filler.commit()
            case jobs.BuildIndexes():
                indexes.build(self._db, job.indexes)
            case jobs.SelectRows():
                return self._selector.start(job)
            case jobs.SelectMore():
                return self._selector.next_page()
        return None

    def answer(self, job: object) -> tuple[Failure | None, object]:
        try:
            return None, self.do(job)
        except SwarmError as error:
            return Failure.of(error), None
        except apsw.FullError:
            return Failure.of(StorageFailed(schema.NO_ROOM)), None
        except (apsw.Error, OSError) as error:
            return Failure.of(Unavailable(f"{self._path} can't be used: {error}.")), None


def _end_with_the_replica() -> None:
    """Or a statement would run on to its timeout after the replica was killed."""
    hanging_up = select.poll()
    hanging_up.register(sys.stdin, select.POLLHUP)
    hanging_up.poll()
    os._exit(0)


def main() -> None:
    # When the server is short of CPU or of memory, its replica comes first.
    os.nice(5)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_end_with_the_replica, daemon=True).start()
    worker, source, sink = _Jobs(Path(sys.argv[1])), sys.stdin.buffer, sys.stdout.buffer
    while (size := int.from_bytes(source.read(4), "big")) and len(packed := source.read(size)) == size:
        sink.write(frame(worker.answer(jobs.WorkerJob.decoded(unpack(packed)))))
        sink.flush()
    os._exit(0)  # closing would tidy up a file that nobody will read again


if __name__ == "__main__":
    main()
