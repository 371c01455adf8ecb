import shutil
from types import SimpleNamespace

import pytest

from swarmctl.fleet.machine import stores


def test_what_is_put_back_is_the_store_and_the_witness_as_they_were_and_nothing_newer(tmp_path):
    (home := tmp_path / "agent-1").mkdir()
    store, wal, witness = home / "store.sqlite3", home / "store.sqlite3-wal", tmp_path / "agent-1.witness"
    for path in (store, witness):
        path.write_text("old")
    stores.save(home, witness)
    for path in (store, wal, witness):
        path.write_text("new")
    for _ in range(2):
        stores.put_back(home, witness)
        assert (store.read_text(), witness.read_text(), list(home.iterdir())) == ("old", "old", [store])


def test_an_upgrade_is_refused_without_room_for_the_copies(tmp_path, monkeypatch):
    (tmp_path / "store.sqlite3").write_bytes(bytes(1 << 20))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=17 << 20))
    with pytest.raises(SystemExit, match=f"needs 18 MiB in {tmp_path}, where 17 are free"):
        stores.measure(tmp_path, [tmp_path])
