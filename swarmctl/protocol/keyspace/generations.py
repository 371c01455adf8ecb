"""The generations of retired actors. Each is a slot that never changes, and adds some actors to its parent's.

Whoever names a generation has seen all that those actors wrote up to its counters. Nothing rests on their having
stopped for good: a later write of one is read and listed like any other actor's.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, cast

from swarmctl.model.encoding.packing import unpack
from swarmctl.model.errors import Unavailable
from swarmctl.model.keys.context import Context, Others
from swarmctl.model.slots import kinds, retirement
from swarmctl.model.slots.clock import Clock, covers, join
from swarmctl.model.slots.slot import Slot
from swarmctl.protocol.keyspace.key_view import tagged
from swarmctl.protocol.runtime.memos import Memo
from swarmctl.protocol.runtime.storage import SlotStore


class StoredGeneration(NamedTuple):
    number: int
    parent: str | None
    added: Clock


@dataclass(eq=False)
class Generation:
    name: str
    parent: Generation | None
    number: int
    added: Clock
    dot: Clock
    is_held: bool = False
    """The store's progress is known to cover it."""

    @property
    def clock(self) -> Clock:
        """Its actors, each with its last counter; and its own name and its ancestors', each with 1."""
        return _clock_of(self)

    def lineage(self) -> Iterator[Generation]:
        """Itself first."""
        generation: Generation | None = self
        while generation:
            yield generation
            generation = generation.parent

    def last_without(self, actors: Collection[str]) -> Generation | None:
        """Itself, or else its latest ancestor that has none of these."""
        last: Generation | None = self
        for generation in self.lineage() if actors else ():
            if not generation.added.keys().isdisjoint(actors):
                last = generation.parent
        return last


def newest_generation(store: SlotStore) -> Generation | None:
    """Of those that every replica has, so that a context or a cursor is good on any."""
    for generation in generations_in(store).values():
        if covers(store.state.collected, generation.dot) and _is_held(store, generation):
            return generation
    return None


def generation_named(store: SlotStore, name: str) -> Generation:
    generation = generations_in(store).get(name)
    if generation is None or not _is_held(store, generation):
        raise Unavailable(
            "The replica lacks writes that the context or cursor had seen, so nothing was done. Try again once it "
            "has caught up. If the swarm was restored from an earlier backup, read the key afresh."
        )
    return generation


def stand_in_for(store: SlotStore, actors: Collection[str]) -> tuple[bytes, Slot] | None:
    """If enough of these are retired."""
    if len(actors) < retirement.WORTH_NAMING or not (generation := newest_generation(store)):
        return None
    clock = generation.clock
    dots = {actor: clock[actor] for actor in actors if actor in clock}
    return retirement.dots_standing_for(generation.name, dots) if len(dots) >= retirement.WORTH_NAMING else None


def with_retired(store: SlotStore, context: Context) -> Context:
    """For one that sums up a set or a map: with the generation's actors in its clock."""
    if not (context.others and context.others.generation):
        return context
    clock = join(generation_named(store, context.others.generation).clock, context.others.clock)
    actors = {actor: counter for actor, counter in clock.items() if not retirement.is_generation(actor)}
    return context._replace(others=Others(actors, context.others.values))


def _is_held(store: SlotStore, generation: Generation) -> bool:
    if not generation.is_held:
        generation.is_held = all(covers(store.progress, each.added) for each in generation.lineage())
    return generation.is_held and not store.state.mending


def generations_in(store: SlotStore) -> dict[str, Generation]:
    """Those whose ancestors are all here, newest first."""
    if memo := store.memos.get(kinds.NO_KEY):
        return cast("dict[str, Generation]", memo.value)
    slots = tagged(store, kinds.NO_KEY, kinds.GENERATION)
    stored = [
        (StoredGeneration(*unpack(slot.values[0])), kinds.name_of(slot_id), slot.clock) for slot_id, slot in slots
    ]
    by_name: dict[str, Generation] = {}
    for (number, parent, added), name, dot in sorted(stored, key=lambda each: (each[0].number, each[1])):
        if parent is None or parent in by_name:
            by_name[name] = Generation(name, by_name.get(parent or ""), number, added, dot)
    by_name = dict(reversed(by_name.items()))
    store.memos.keep(kinds.NO_KEY, Memo(by_name, (kinds.OPERATION,), 1))
    return by_name


@lru_cache(maxsize=8)
def _clock_of(generation: Generation) -> Clock:
    clock: Clock = {}
    for each in reversed(list(generation.lineage())):
        clock |= {each.name: 1, **each.added}
    return clock
