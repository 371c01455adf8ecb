"""Starting replica processes."""

from __future__ import annotations

import asyncio
import gc
import importlib
import logging
import os
import resource
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from swarmctl.model import limits
from swarmctl.model.errors import SwarmError
from swarmctl.replica.process import Folders, run_replica

try:
    from uvloop import run as run_loop
except ImportError:
    run_loop = asyncio.run  # type: ignore[assignment]

_READY = "ready"
_LARGEST_LOG = 8 * limits.MIB
_LAZY_MODULES = ("swarmctl.replica.contention.store", "concurrent.futures.thread", "encodings.idna")

_logger = logging.getLogger(__name__)


class _OutputFile(logging.StreamHandler):  # type: ignore[type-arg]  # not subscriptable in Python 3.10
    """Takes all of this process's output, a crash's too, and keeps one older file."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        self._reopen()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            if os.fstat(2).st_size > _LARGEST_LOG:
                with suppress(FileNotFoundError):
                    self._path.replace(f"{self._path}.1")
                self._reopen()
        super().emit(record)

    def _reopen(self) -> None:
        with self._path.open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)


def run_in_foreground(
    name: str, folders: Folders, tell: Callable[[str], None] = lambda outcome: None, log: Path | None = None
) -> int:
    """Returns the exit status."""
    formatter = logging.Formatter("%(asctime)s.%(msecs)03dZ %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S")
    formatter.converter = time.gmtime
    (handler := _OutputFile(log) if log else logging.StreamHandler()).setFormatter(formatter)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.raiseExceptions = False  # a full disk must not stop the replica by way of its log
    _allow_connections()
    # Replicas make many small tuples and few cycles, so collecting as often as usual is wasted work.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    sys.setswitchinterval(0.0005)  # how long a busy thread may hold up the event loop, or the end of an fsync
    try:
        run_loop(run_replica(name, folders, lambda: tell(_READY)))
    except SwarmError as error:
        _logger.error("%s", error)
        tell(str(error))
        return 1
    return 0


def detach(names: Sequence[str], folders: Folders) -> int:
    """Forking from one loaded process starts fifty in well under a second, and they share most of their memory."""
    for module in _LAZY_MODULES:
        importlib.import_module(module)
    gc.collect()
    gc.freeze()
    outcomes = {}
    for name in names:
        outcomes[name], child_end = os.pipe()
        if os.fork() == 0:
            _run_child(name, folders, child_end, outcomes.values())
        os.close(child_end)
    failures = 0
    for name, descriptor in outcomes.items():
        with open(descriptor, encoding="utf-8") as pipe:
            if (outcome := pipe.read()) != _READY:
                failures += 1
                print(outcome or f"{name} died while starting; see {folders.data / name}/replica.log", file=sys.stderr)
    return 1 if failures else 0


def _run_child(name: str, folders: Folders, pipe: int, inherited: Iterable[int]) -> NoReturn:
    pipes = [pipe]

    def tell(outcome: str) -> None:
        if pipes:
            os.setsid()  # Only now: until it holds its lock, killing the launcher's group is the one way to stop it.
            with suppress(OSError), open(pipes.pop(), "w", encoding="utf-8") as file:
                file.write(outcome)

    status = 1
    try:
        for descriptor in inherited:
            os.close(descriptor)
        os.chdir("/")
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        status = run_in_foreground(name, folders, tell, folders.data / name / "replica.log")
    except OSError as error:
        tell(f"{name} can't write {error.filename}: {error.strerror}.")
    except Exception:
        _logger.exception("%s has crashed", name)
    finally:
        os._exit(status)


def _allow_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * (limits.CONNECTIONS + limits.STRANGERS)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
        )
