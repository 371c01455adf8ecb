"""An agent's first instants, as its own user and already confined. It ends by becoming the agent's program.

Its spec comes on standard input, because a unit's environment is there for any user to read.
"""

import os
import signal
import socket
import sys
import time
from typing import NoReturn

from swarmctl.fleet.supervisor.confined import ERROR, INFO, WARNING, invocation
from swarmctl.fleet.supervisor.confined.fallocate import keep_fallocate_to_memory
from swarmctl.fleet.supervisor.confined.output import copy_to_journal
from swarmctl.fleet.supervisor.process_spec import MaskedLines, ProcessSpec, link_build

CANNOT_START = 127


def start(build: str, folder: str) -> NoReturn:
    spec = ProcessSpec.from_json(sys.stdin.buffer.read())
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log, program = os.dup(2), None
    try:
        spec = spec.invoked(invocation())
        _wait_for_turn(spec)
        link_build(os.readlink(build) if os.path.islink(build) else build, folder)  # a unit of 0.2 names the build
        os.write(log, f"<{INFO}>started, pid {os.getpid()}\n".encode())
        _guard_the_disk(log)
        _mask_output(spec)
        os.chdir(folder)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that is inherited
            signal.signal(number, signal.SIG_DFL)
        program = spec.command[0]
        os.execvpe(program, spec.command, spec.environment(folder))
    except OSError as error:
        what = program or f"from {error.filename}"
        os.write(log, f"<{ERROR}>can't start {what}: {error.strerror}\n".encode(errors="replace"))
        sys.exit(CANNOT_START)


def _wait_for_turn(spec: ProcessSpec) -> None:
    """Sit out the backoff, which systemd can do itself only from version 254, and wait for the replica."""
    time.sleep(max(0, float(os.environ.pop("SWARMCTL_NOT_BEFORE", 0)) - time.monotonic()))
    while not spec.replica_listens():
        time.sleep(0.1)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.sendto(b"READY=1", os.environ.pop("NOTIFY_SOCKET").replace("@", "\0", 1))


def _guard_the_disk(log: int) -> None:
    try:
        keep_fallocate_to_memory()
    except OSError as error:
        os.write(log, f"<{WARNING}>its calls of fallocate can't be filtered here: {error}\n".encode())


def _mask_output(spec: ProcessSpec) -> None:
    """From here on, output reaches the journal through a second process, which ends when the agent's last does."""
    source, sink = os.pipe()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the agent still prints during its grace
            if not os.fork():  # an orphan, so that the agent never waits for it
                os.close(sink)
                copy_to_journal(source, MaskedLines(spec))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    os.dup2(sink, 1)
    os.dup2(sink, 2)


if __name__ == "__main__":
    start(*sys.argv[1:])
