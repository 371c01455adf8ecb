"""A block is the rows of many registers that one actor wrote at once, in columns, with what they do to the indexes.

It names each row that it replaces by its checksum. A store that holds just those rows would come to the same result as
the writer, so it hands the columns to SQLite as they are. Any other store merges the block's `rows`, like any others.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

from swarmctl.model.encoding.packing import pack, pack_each, packed_list, unpack
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import with_dot
from swarmctl.model.slots.digests import digests_of
from swarmctl.model.slots.history import has_history
from swarmctl.model.slots.rows import Bundle, Row, register_checksums, row_around
from swarmctl.model.slots.slot import EMPTY, Version, depth_of, unpacked
from swarmctl.model.slots.traits import BACK, DATA

ABSENT = 0
"""Where there is no row, its id and its checksum."""
NO_BODY = pack(EMPTY)


class StoredRegisters(NamedTuple):
    """What a store's tables hold of some keys, in columns."""

    ids: Sequence[int]
    bodies: Sequence[bytes]
    checksums: Sequence[int]


class Block(NamedTuple):
    """Each write saw all of its slot, is the only version in it, and does not expire."""

    actor: str
    first: int
    """The counter of its first row. The others follow on."""
    time: float
    first_depth: int
    """Of the rows that replace none. Each other is one deeper than the row that it replaces."""
    digests: Sequence[tuple[str, int, int]]
    """By actor and range, what to XOR into the store's digests."""

    keys: Sequence[str]
    bodies: Sequence[bytes]
    checksums: Sequence[int]
    shelves: Sequence[int]
    histories: Sequence[int]
    """From `keys` to here, a column for each of these fields of a `Row`."""
    replaced_checksums: Sequence[int]
    replaced_counters: Sequence[int]
    """The actor's in the clock of each replaced row, or 0. The rest of that clock stays."""

    @staticmethod
    def out_of(bundle: Bundle) -> Block:
        return Block(*unpack(bundle.packed))

    @property
    def last(self) -> int:
        return self.first + len(self.keys) - 1

    def rows(self) -> list[Row]:
        stored = zip(self.keys, self.bodies, self.checksums, strict=True)
        return [row_around(key, kinds.REGISTER, body, summed, unpacked(body)) for key, body, summed in stored]


def block_of(
    first: Version, keys: Sequence[str], values: Sequence[bytes | None], before: StoredRegisters
) -> tuple[Block, list[int]]:
    """With the depth of each write. `first` has the first dot, and the depth of a write to an empty slot."""
    actor, start, time, writer, first_depth, _, _ = first
    old_clocks, old_versions = zip(*unpack(packed_list(before.bodies)), strict=True)
    counters = range(start, start + len(keys))
    clocks = list(map(with_dot, old_clocks, repeat(actor), counters))
    depths = [depth_of(versions) + 1 if versions else first_depth for versions in old_versions]
    versions = zip(repeat(actor), counters, repeat(time), repeat(writer), depths, values)
    bodies = pack_each(zip(clocks, zip(versions, strict=True), strict=True))
    checksums = register_checksums(keys, bodies)
    digests = digests_of([*clocks, *old_clocks], [*checksums, *before.checksums])
    histories = [
        int(value is None or (len(clock) > 1 and has_history(kinds.REGISTER, unpacked(body))))
        for value, clock, body in zip(values, clocks, bodies, strict=True)
    ]
    block = Block(
        actor,
        start,
        time,
        first_depth,
        [(*where, digest) for where, digest in digests.items()],
        keys,
        bodies,
        checksums,
        [BACK if value is None else DATA for value in values],
        histories,
        before.checksums,
        [clock.get(actor, 0) for clock in old_clocks],
    )
    return block, depths
