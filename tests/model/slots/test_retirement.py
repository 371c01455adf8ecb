from random import Random

import pytest

from swarmctl.model.encoding.packing import pack
from swarmctl.model.keys.read import fold
from swarmctl.model.slots import kinds
from swarmctl.model.slots.retirement import generation_name, shards_standing_for
from swarmctl.model.slots.slot import Slot, Version

_NUMBERS = (0, 1, -7, 2**53 + 1, 2**63 - 1, -(2**63), 0.1, -0.1, 1e-300, 1e299, -1e299, 2.0**53, 0.0)


def shards(numbers):
    versions = [Version(f"r{n}#1", 1, 0.0, "a", 0, pack(number)) for n, number in enumerate(numbers)]
    return {kinds.named(kinds.SHARD, each.actor): Slot({each.actor: 1}, (each,)) for each in versions}


@pytest.mark.parametrize("pool", [_NUMBERS, _NUMBERS[:6], _NUMBERS[6:]], ids=["mixed", "integers", "floats"])
def test_a_counter_reads_the_same_to_the_last_bit_whichever_shards_are_summed_up(pool):
    random = Random(1)
    for _ in range(300):
        numbers = random.choices(pool, k=random.randint(1, 12))
        cut = random.randint(0, len(numbers))
        summed = shards_standing_for(generation_name(1), numbers[:cut], 1, Version("a", 1, 0.0, "a", 0, b"")) | shards(
            numbers[cut:]
        )
        assert repr(fold("n", summed).value) == repr(fold("n", shards(numbers)).value)
