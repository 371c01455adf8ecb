"""Real replicas, of which libfaketime gives one the wrong time of day."""

import time
from pathlib import Path

import pytest

from swarmctl.model.swarm.config import RollupRule
from tests.support.replicas import Replicas
from tests.support.waiting import wait_for

DAY = 86400
LIBRARY = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
pytestmark = pytest.mark.skipif(LIBRARY is None, reason="needs libfaketime")


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    rules = [RollupRule("events/*", keep=7 * DAY), RollupRule("brief", keep=0.001)]
    with Replicas(tmp_path_factory.mktemp("clocks"), rules) as replicas:
        yield replicas


def boot(replicas, name, days):
    replicas.stop(name)
    (replicas.folder / "run" / f"{name}.witness").unlink()
    faked = {"LD_PRELOAD": str(LIBRARY), "FAKETIME": f"{days:+}d", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    # The workaround for a fault in glibc's timed waits makes Python's threads spin.
    replicas.environments[name] = {**faked, "FAKETIME_FORCE_MONOTONIC_FIX": "0"} if days else {}
    replicas.start(name)


@pytest.mark.parametrize("wrong", Replicas.names)
def test_with_any_server_a_month_off_nothing_is_pruned_early_and_the_later_put_wins(replicas, wrong):
    clients = [replicas.connect(f"{name}1") for name in replicas.names]
    for days in (30, -30):
        boot(replicas, wrong, days)
        log, began = f"events/{wrong}{days}", time.time()
        for number, client in enumerate(clients):
            client.append(log, number, w="all").wait(30)
        for name in replicas.names:
            replicas.admin(name, "rollup", log)
        replicas.sync()
        for client in clients:
            entries = list(client.entries(log))
            assert [entry.value for entry in entries] == [0, 1, 2]
            assert all(began - 2 < entry.time < time.time() + 2 for entry in entries)

        unseen = clients[0].get(key := f"siblings/{wrong}{days}").context
        for number, index in enumerate([0, 1, 2, 1, 0, 2, 0] * 3):
            clients[index].put("status", number, own=True, w="all").wait(30)
            assert clients[index].get("status").value == number
            clients[index].put(key, number, context=unseen, w="all").wait(30)
            assert clients[index].get(key).value == number

        offsets = {name: round(replicas.admin(name, "status").clock_offset / DAY) for name in replicas.names}
        assert offsets == {name: days * (name == wrong) for name in replicas.names}

    clients[0].append("brief", "is pruned on time", w="all").wait(30)
    wait_for(lambda: replicas.admin(wrong, "rollup", "brief") and not clients[0].get("brief").exists, "the pruning")
    boot(replicas, wrong, 0)
