"""Retired actors, as reads, contexts and cursors show them.

A *generation* is a clock of actors that have stopped writing, with a short name that every replica can look up. Where a
key has many of them, a replica sends a *stand-in* slot under that name, and a context or a cursor keeps only the name.
Nothing that is stored changes: a retired actor's shard stays, since a store that is put back may bring a later one.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from hashlib import blake2b

from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.encoding.values import INTEGERS
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.slot import Slot, Version

WRITER = "(retired)"
WORTH_NAMING = 8
"""Fewer actors than this are not retired yet, and not summed up."""


def generation_name(random_bits: int) -> str:
    """It takes an actor's place, and is no replica's."""
    return f"#{random_bits:012x}"


def is_generation(actor: str) -> bool:
    return actor[:1] == "#"


def generation_in(stand_in: str) -> str:
    return stand_in.partition("+")[0]


def digest_of(items: object) -> int:
    """In the form of a counter, so that it fits wherever a dot does."""
    return int.from_bytes(blake2b(pack(items), digest_size=7).digest(), "big") + 1


def shards_standing_for(name: str, gains: Sequence[int | float], digest: int, last: Version) -> dict[bytes, Slot]:
    """Usually one. Together they add up to exactly what the gains do, however large or fine those are."""
    actors = {f"{name}+{n}" if n else name: term for n, term in enumerate(_exact_terms(gains))}
    return {
        kinds.named(kinds.SHARD, actor): _stand_in(actor, digest, term, last.time, last.writer)
        for actor, term in actors.items()
    }


def dots_standing_for(name: str, dots: Clock, digest: int = 1) -> tuple[bytes, Slot]:
    """Says which of a key's entries, elements or fields a context may leave to the generation."""
    return kinds.named(kinds.GENERATION, name), _stand_in(name, digest, dots)


def dots_in(slots: Mapping[bytes, Slot]) -> tuple[Version | None, Clock]:
    """That stand-in, if it is among a read's slots, and its dots."""
    found = next((slot.versions[0] for slot_id, slot in slots.items() if slot_id[:1] == kinds.GENERATION), None)
    return found, unpack(found.value) if found and found.value else {}


def _stand_in(actor: str, digest: int, value: object, time: float = 0.0, writer: str = WRITER) -> Slot:
    return Slot({actor: digest}, (Version(actor, digest, time, writer, 0, pack(value)),))


def _exact_terms(numbers: Sequence[int | float]) -> list[int | float]:
    whole, floats = sum(n for n in numbers if type(n) is int), [n for n in numbers if type(n) is float]
    terms: list[int | float] = []
    if len(floats) < len(numbers):
        most = INTEGERS[0 if whole < 0 else -1]
        full, rest = divmod(whole, most)
        terms += [rest, *[most] * int(full)]
    while floats:
        terms.append(rounded := math.fsum(floats))
        floats = [*floats, -rounded] if math.fsum([*floats, -rounded]) else []
    return terms
