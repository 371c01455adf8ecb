"""Tasks as 0.2 stored them, byte for byte."""

import pytest

from swarmctl.model.keys import tasks
from swarmctl.model.keys.tasks import StoredTask
from swarmctl.model.slots.leases import Grant
from swarmctl.model.slots.slot import Slot, Version

STORED = {
    "waiting": "dc0013a777616974696e6700c400c402a176cb400000000000000005cb3ff0000000000000cb40f5180000000000cb40"
    "5900000000000007cb406040000000000000c0c0c0cb000000000000000000cb0000000000000000cb403e0000000000"
    "00",
    "running": "dc0013a772756e6e696e6709c4056c65617365c402a176cb400000000000000005cb3ff0000000000000cb40f5180000"
    "000000cb405900000000000007cb406040000000000002a26e6fa76167656e742d31cb4061800000000000cb403e0000"
    "0000000004cb4029000000000000cb403e000000000000",
    "dead": "dc0013a46465616409c4056c65617365c402a176cb400000000000000005cb3ff0000000000000cb40f5180000000000"
    "cb405900000000000007cb406040000000000002a26e6fa76167656e742d31cb4061800000000000cb403e0000000000"
    "0004cb4029000000000000cb403e000000000000",
    "done": "93a4646f6e6509c4056c65617365",
}
WAITING = StoredTask("waiting", None, b"\xa1v", 2.0, 5, 1.0, 86400.0, 100.0, 7, due=130.0, delay=30.0)
LEASE = Grant(9, b"lease", "agent-1", 30.0, False, era=4, granted_at=12.5, renewed_at=12.5)
RUNNING = WAITING._replace(stage="running", lease=LEASE, attempts=2, error="no", taken=140.0)
EXPECTED = {
    "waiting": WAITING,
    "running": RUNNING,
    "dead": RUNNING._replace(stage="dead", lease=LEASE._replace(released=True)),
    "done": StoredTask("done", Grant(9, b"lease", "", 0.0, True, ending="done")),
}


def task_in(packed):
    return tasks.current(Slot({"a#1": 1}, (Version("a#1", 1, 100.0, "agent-1", 0, packed),)), 200.0).task


@pytest.mark.parametrize("stage", STORED)
def test_a_task_of_the_last_release_opens_whole_and_can_be_stored_again(stage):
    task = task_in(bytes.fromhex(STORED[stage]))
    assert task == EXPECTED[stage] == task_in(task.packed)
