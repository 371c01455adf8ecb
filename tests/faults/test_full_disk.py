"""One replica keeps its store on a small tmpfs, in a mount namespace that ends with the test."""

import errno
import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from swarmctl.model.errors import StorageFailed, SwarmError
from swarmctl.model.limits import KIB
from tests.faults.meddling import replica_command, status, sync
from tests.support.waiting import wait_for

VICTIM = "agent-3"


@contextmanager
def small_disk(folder):
    """Gives the pid of a process that sees a tmpfs at `folder`."""
    script = 'mount -t tmpfs -o size=16m small "$0" && echo mounted && exec cat'
    if os.geteuid() != 0:
        pytest.skip("mounting a tmpfs needs root")
    command = ["unshare", "--mount", "--propagation", "private", "sh", "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if holder.stdout.readline() != b"mounted\n":
            pytest.skip("this machine lets no one mount a tmpfs")
        yield holder.pid


def fill(path, leaving=0):
    with path.open("ab", buffering=0) as file, pytest.raises(OSError) as raised:
        while True:
            file.write(bytes(64 * KIB))
    assert raised.value.errno == errno.ENOSPC
    os.truncate(path, path.stat().st_size - leaving)


def test_a_full_disk_refuses_writes_serves_reads_and_recovers_by_itself(trio, ledger):
    folder, client = trio.data_dir(VICTIM), trio.connect(VICTIM)

    def answers():
        try:
            return status(trio, VICTIM)
        except SwarmError:
            return None

    with small_disk(folder) as holder, ExitStack() as replicas:

        def start():
            command = ["nsenter", "--mount", "--target", str(holder), *replica_command(trio, VICTIM)]
            replica = replicas.enter_context(subprocess.Popen(command))
            replicas.callback(replica.kill)
            wait_for(answers, "the replica to start")
            return replica

        trio.kill(VICTIM, signal=signal.SIGTERM)
        replica, ballast = start(), Path(f"/proc/{holder}/root{folder}/ballast")
        wait_for(lambda: answers().synced, "the replica to sync")
        ledger.start(*trio.agents)
        ledger.advance()

        fill(ballast, leaving=800 * KIB)
        acknowledged = []
        with pytest.raises(StorageFailed, match=r"disk is full.*Free some space"):
            for number in range(100):
                client.put(f"large/{number:03}", bytes(200 * KIB))
                acknowledged.append(f"large/{number:03}")
        assert client.get(ledger.keys[0]).exists
        receipt = trio.connect("agent-1").put("elsewhere", 1, w="all")
        assert not receipt.committed and "s3" not in receipt.servers
        assert not sync(trio).converged

        replica.kill()
        replica.wait()
        fill(ballast)
        start()
        wait_for(lambda: "disk is full" in (answers().storage_error or ""), "the disk to be reported")
        assert [each.key for each in client.keys("large/")] == acknowledged

        ballast.unlink()
        assert receipt.wait(30)
        assert client.put("afterwards", 1).wait(30)
        ledger.stop()
        assert sync(trio).converged
        ledger.check(client)
        assert {type(error) for _, error in ledger.errors} <= {StorageFailed}
        assert client.get("ledger-total").value == ledger.acknowledged  # so no refused increment was made
        assert [each.key for each in trio.connect("agent-1").keys("large/")] == acknowledged
