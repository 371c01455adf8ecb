from types import SimpleNamespace

from swarmctl.model.slots import kinds
from swarmctl.model.slots.slot import Record, Slot, Version
from swarmctl.protocol.forgetting.shedding import Shedding


def test_a_busy_slot_keeps_an_actor_until_every_replica_has_what_replaced_its_version():
    def swept(point, clock, *dots):
        slot = Slot(clock, tuple(Version(*dot, 0.0, "a", 1, b"1") for dot in dots))
        return sorted(shedding.swept(Record("k", kinds.REGISTER, slot), point, {"a": 1, "b": 1}).clock)

    shedding, old = Shedding(SimpleNamespace(shed={})), {"a": 1, "b": 1}
    assert swept(old, old | {"c": 1}, ("b", 1), ("c", 1)) == ["a", "b", "c"]
    assert swept(old, old | {"c": 2}, ("c", 2)) == ["a", "b", "c"]
    assert swept(old | {"c": 1}, old | {"c": 3}, ("c", 3)) == ["b", "c"]
