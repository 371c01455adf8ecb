"""Ctrl-C and SIGTERM end a command that is waiting on a frozen replica."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.waiting import is_running, wait_for

COMMANDS = [
    (["status"], signal.SIGINT),
    (["sync"], signal.SIGTERM),
    (["inspect", "key", "key"], signal.SIGTERM),
    (["put", "key", "1", "--agent", "agent-1"], signal.SIGINT),
    (["contention-report"], signal.SIGINT),
    (["backup", "backup.swarm"], signal.SIGTERM),
]


def connections_to(swarm):
    """To the port or the Unix socket of its one replica. Those that wait to be accepted count too."""
    on_port = Path("/proc/net/tcp").read_text().count(f":{swarm.config.members[0].port:04X} ")
    return on_port + Path("/proc/net/unix").read_text().count(str(swarm.runtime_dir("agent-1")))


def in_session(leader):
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(ProcessLookupError):
            if os.getsid(int(pid)) == leader and is_running(pid):
                found.append(pid)
    return found


@pytest.fixture(scope="module")
def frozen(make_module_swarm):
    swarm = make_module_swarm(1, servers=1)
    swarm.kill("agent-1", signal=signal.SIGSTOP)
    return swarm


@pytest.mark.parametrize(("command", "number"), COMMANDS, ids=[command[0] for command, _ in COMMANDS])
def test_a_signal_ends_a_command_that_waits_for_a_frozen_replica(frozen, command, number):
    before = connections_to(frozen)
    process = frozen.cli.spawn(*command, start_new_session=True)
    wait_for(lambda: connections_to(frozen) > before, "the command to connect")
    process.send_signal(number)
    stdout, stderr = process.communicate(timeout=30)
    assert (process.returncode, stdout) == (128 + number, "") and "Traceback" not in stderr
    assert in_session(process.pid) == []
    assert [path.name for path in frozen.path.parent.iterdir()] == ["swarm.yaml"]
