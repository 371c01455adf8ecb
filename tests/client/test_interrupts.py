"""What leaving `with task` early does to the task, in real programs that get real signals."""

import subprocess
import sys

import pytest

from swarmctl.protocol.wire.handshake import http_token

PROGRAM = """\
import asyncio, os, signal, sys, time
import swarmctl

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

def interrupt(name):
    os.kill(os.getpid(), getattr(signal, name))

def blocking(queue, work):
    with swarmctl.connect().queue(queue).take(wait=30):
        work()
        time.sleep(60)

async def waiting(queue, work):
    async with await swarmctl.connect_async().queue(queue).take(wait=30):
        asyncio.get_running_loop().call_soon(work)
        await asyncio.sleep(60)

async def timing_out(queue):
    worker = asyncio.create_task(waiting(queue, lambda: worker.cancel()))
    await asyncio.wait([worker])

queue = sys.argv[1]
"""


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("blocking(queue, lambda: interrupt('SIGTERM'))", None),
        ("asyncio.run(waiting(queue, lambda: interrupt('SIGINT')))", None),
        ("asyncio.run(waiting(queue, lambda: interrupt('SIGTERM')))", None),
        ("blocking(queue, sys.exit)", "SystemExit"),
        ("asyncio.run(timing_out(queue))", "CancelledError"),
    ],
)
def test_an_exit_or_a_cancellation_releases_a_task_only_in_a_stop(replicas, a, key, line, error):
    queue, endpoint = a.queue(key), replicas.endpoint("a1")
    queue.put(None, max_attempts=1).wait(30)
    env = {
        "SWARMCTL_AGENT": "a1",
        "SWARMCTL_URL": f"http://{endpoint.host}:{endpoint.port}",
        "SWARMCTL_TOKEN": http_token(endpoint.secret, "a1"),
    }
    subprocess.run([sys.executable, "-c", PROGRAM + line, queue.name], env=env, capture_output=True, timeout=50)
    (task,) = queue.tasks()
    if error:
        assert task.state == "dead" and error in task.error
    else:
        assert (task.state, task.attempts, task.holder) == ("ready", 0, "a1")
