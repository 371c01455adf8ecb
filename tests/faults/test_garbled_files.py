"""Whichever bytes of a store are garbled, what is read from it afterwards is what was written, or nothing."""

import asyncio
import logging
import os
import re
from contextlib import closing
from random import Random

from swarmctl.model.release import STORE_FORMAT
from swarmctl.model.slots import kinds
from swarmctl.model.slots.slot import EMPTY, Version, written
from swarmctl.protocol.runtime.storage import DedupRecord
from swarmctl.replica.storage import checksums
from swarmctl.replica.storage.recovery import STORE_TROUBLE, StoreFile
from swarmctl.replica.storage.schema import RowsDamaged
from swarmctl.replica.storage.witness import WitnessFile
from tests.faults.old_store import STORES

WHOLE = (STORES / f"format-{STORE_FORMAT}.sqlite3").read_bytes()
TRIALS = int(os.environ.get("FUZZ_EXAMPLES", "50"))
_USER_VERSION = range(60, 64)  # garbled, it reads as a newer format, which is refused and left alone


def contents_after_start(folder, data):
    """Opens, audits, reads and writes it as a replica does. Returns its slots, and whether damage was found."""
    folder.mkdir()
    (path := folder / "store.sqlite3").write_bytes(data)
    with (
        closing(WitnessFile(folder / "witness")) as witness,
        closing(StoreFile(path, witness, "old-store", Random(1))) as keeper,
    ):
        trouble = None
        for _ in range(3):
            store = keeper.open(trouble)
            assert store.error is None
            try:
                if trouble is None and asyncio.run(checksums.count_damage(path)):
                    raise RowsDamaged
                slots = {(key, at): slot for key in store.keys("") for at, slot in store.scan(key, b"", kinds.END)}
                store.put("new", b"e", written(EMPTY, Version("new#1", 1, 0.0, "new", 0, b"\1"), None, ()))
                store.remember(b"name", store.operation(b"name") or DedupRecord(1, "new#1", 1))
                store.close()
                return slots, bool(keeper.damage_found or store.provenance == "damaged")
            except STORE_TROUBLE as further:
                trouble = further
    raise AssertionError(f"It never recovers from {trouble!r}")


def test_a_garbled_byte_is_harmless_or_found(tmp_path, caplog):
    caplog.set_level(logging.CRITICAL)
    whole, is_damaged = contents_after_start(tmp_path / "whole", WHOLE)
    assert whole and not is_damaged
    random, found = Random(1), 0
    in_use = [offset for offset, byte in enumerate(WHOLE) if byte and offset not in _USER_VERSION]
    in_primary_keys = [match.start() for match in re.finditer(b"RIMARY", WHOLE)]
    for offset in [*range(16, 24), *in_primary_keys, *random.sample(in_use[24:], TRIALS)]:
        garbled = bytearray(WHOLE)
        garbled[offset] ^= 1 << random.randrange(8)
        slots, is_damaged = contents_after_start(tmp_path / str(offset), garbled)
        if not is_damaged:
            assert slots == whole, offset
        found += is_damaged
    assert found > TRIALS // 4
