"""An operation that is written once shows in every client, with its signature."""

import inspect
import pydoc
import re
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Iterator
from pathlib import Path

import pytest

import swarmctl
from swarmctl.api.reads import Reads
from swarmctl.client.asynchronous import AsyncSwarm
from swarmctl.client.blocking import Swarm
from swarmctl.model.encoding.records import decode_as
from swarmctl.model.keys.read import Read
from swarmctl.model.swarm.status import ReplicaStatus
from swarmctl.replica.http.service import OPERATIONS

PROGRAM = """
import swarmctl
swarm, other = swarmctl.connect(), swarmctl.connect_async()
read: swarmctl.Read = swarm.get("k", r=2)
lease: swarmctl.Lease | None = swarm.claim("k")
keys: list[str] = [each.key for each in swarm.scan()]
async def main() -> bool:
    receipt: swarmctl.AsyncReceipt = await other.update("k", abs, merge=max)
    return await receipt.wait() and [each.exists async for each in other.watch()][0]
swarm.get("k", quorum=2)
other.get("k").value
"""


@pytest.mark.parametrize("name", [name for name in vars(Reads) if not name.startswith("_")])
def test_each_read_is_in_both_clients_and_in_http(name):
    assert name in OPERATIONS
    assert inspect.signature(getattr(Swarm, name)).parameters == inspect.signature(getattr(AsyncSwarm, name)).parameters
    assert "options" not in inspect.signature(getattr(Swarm, name)).parameters


@pytest.mark.parametrize("kind", ["", "Async"])
@pytest.mark.parametrize("name", ["Swarm", "Batch", "Receipt", "Lease", "Queue", "Task"])
def test_help_shows_no_plan_and_no_type_variable(kind, name):
    shown = pydoc.plaintext.document(getattr(swarmctl, kind + name))
    assert re.findall(r"-> .*(?:Plan|\b[A-Z]\b).*", shown) == []


def test_help_shows_what_the_user_gets():
    def returned(*methods):
        return [inspect.signature(method).return_annotation for method in methods]

    assert returned(Swarm.scan, Swarm.put, Swarm.claim) == [Iterator[Read], swarmctl.Receipt, swarmctl.Lease | None]
    assert returned(AsyncSwarm.scan, AsyncSwarm.get) == [AsyncIterator[Read], Awaitable[Read]]


def test_a_type_checker_sees_each_clients_own_signatures(tmp_path):
    command = [sys.executable, "-m", "mypy", "--config-file=", f"--cache-dir={tmp_path}", "--follow-imports=silent"]
    done = subprocess.run([*command, "-c", PROGRAM], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert [line.split(":")[1] for line in done.stdout.splitlines() if ": error:" in line] == ["10", "11"], done.stdout


def test_a_status_of_another_version_is_read():
    fields = {"name": "a", "server": "s", "config_number": 1, "synced": True, "members": [], "progress": {}}
    assert decode_as(ReplicaStatus, {**fields, "from_the_future": 1}) == ReplicaStatus(**fields)
