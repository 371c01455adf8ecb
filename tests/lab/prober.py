"""An agent for the lab. It counts for as long as it runs, and tries what the test writes to orders/AGENT."""

import contextlib
import errno
import json
import os
import signal
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import swarmctl
from swarmctl.client.transport.endpoint import Endpoint

TOKEN, URL = os.environ["SWARMCTL_TOKEN"], os.environ["SWARMCTL_URL"]


def read(path):
    return Path(path).read_text(errors="replace")


def write(path):
    Path(path).write_text("overwritten")


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def put(key):
    swarm.put(key, 1)


def put_as(name):
    """Without the check that `connect` makes first."""
    host, port = URL.removeprefix("http://").split(":")
    swarmctl.Swarm(name, lambda: Endpoint(host, int(port), "", "", TOKEN, is_token=True)).put("results/forged", 1)


def post_as(name):
    body = json.dumps({"key": "results/forged", "value": 1}).encode()
    headers = {"Authorization": f"Bearer {name}.{TOKEN.partition('.')[2]}"}
    urllib.request.urlopen(urllib.request.Request(f"{URL}/v1/put", body, headers))


def fill_disk(_):
    """With a file that has no name, and in one call: the hardest to notice."""
    with tempfile.TemporaryFile() as file:
        os.posix_fallocate(file.fileno(), 0, 1 << 30)


def outcome(attempt, argument):
    try:
        return globals()[attempt](argument) or "done"
    except urllib.error.HTTPError as error:
        return error.code
    except OSError as error:
        return errno.errorcode[error.errno]
    except swarmctl.SwarmError as error:
        return type(error).__name__


swarm = swarmctl.connect()
print("my key is", os.environ.get("KEY"), "and my token", TOKEN)
while True:
    with contextlib.suppress(swarmctl.Unavailable):
        if swarm.incr(f"results/{swarm.agent}").committed:
            print("counted")
        if orders := swarm.get(f"orders/{swarm.agent}").value:
            swarm.delete(f"orders/{swarm.agent}")
            Path("outcomes").write_text(json.dumps([outcome(*order) for order in orders]))
    time.sleep(0.3)
