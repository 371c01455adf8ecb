import shutil
from types import SimpleNamespace

import pytest

from swarmctl.fleet.local.machine import LocalMachine
from swarmctl.fleet.machine import stores
from swarmctl.fleet.machine.calls import CallFailed


@pytest.fixture
def machine(tmp_path):
    machine = LocalMachine("s1", tmp_path, tmp_path)
    machine.write_files({})
    (machine.folders.data / "agent-1").mkdir()
    return machine


def test_what_is_put_back_is_the_store_and_the_witness_as_they_were_and_nothing_newer(machine):
    home = machine.folders.data / "agent-1"
    store, wal, witness = home / "store.sqlite3", home / "store.sqlite3-wal", machine.folders.witness("agent-1")
    for path in (store, witness):
        path.write_text("old")
    stores.save(machine, ["agent-1"])
    for path in (store, wal, witness):
        path.write_text("new")
    for _ in range(2):
        stores.put_back(machine, ["agent-1"])
        assert (store.read_text(), witness.read_text(), list(home.iterdir())) == ("old", "old", [store])


def test_an_upgrade_is_refused_without_room_for_the_copies(machine, monkeypatch):
    (machine.folders.data / "agent-1/store.sqlite3").write_bytes(bytes(1 << 20))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=17 << 20))
    with pytest.raises(CallFailed, match=f"needs 18 MiB in {machine.folders.data}, where 17 are free"):
        stores.measure(machine, ["agent-1"])
