"""Rolling up a log's base: the items that a list held when it was sharded, which are still in its register."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from hashlib import blake2b

from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.keys.rollup import BASE, MOVED, BaseSummary
from swarmctl.model.keys.sharding import fits
from swarmctl.model.slots import kinds
from swarmctl.model.slots.bookkeeping import floor_in
from swarmctl.model.slots.clock import is_provisional
from swarmctl.model.slots.slot import Slot, Version
from swarmctl.model.swarm.config import RollupRule
from swarmctl.protocol.keyspace import key_view, log_base
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.runtime.environment import Environment

_ITEMS_AT_ONCE = 2000
_PARTS = 16
"""A rule's summary is spread over this many slots by fingerprint, which keeps that of the longest list in bounds."""
_MOST_REMEMBERED = 50_000

_Items = dict[bytes, list[Version]]
"""Equal items, by their fingerprint."""


class BaseRollups:
    def __init__(self, env: Environment, author: Author) -> None:
        self._env = env
        self._store = env.store
        self._author = author
        self._counted: dict[tuple[str, str], list[tuple[str, int]]] = {}
        """By log and rule, the dots of the register as it was last counted. Saves decoding it at every run."""

    async def roll(self, key: str, rules: Sequence[RollupRule]) -> None:
        register = self._store.get(key, kinds.REGISTER)
        dots = [version[:2] for version in register.live]
        if not dots or not self._knows_what_was_moved(key):
            return
        if due := [rule for rule in rules if self._counted.get((key, rule.id)) != dots]:
            moved = sum((_moved_in(slot)[1] for _, slot in key_view.tagged(self._store, key, MOVED)), Counter[bytes]())
            items = await self._items_of(register)
            if len(self._counted) > _MOST_REMEMBERED:
                self._counted.clear()
            for rule in due:
                await self._count(key, rule, items, moved)
                self._counted[key, rule.id] = dots
        if self._store.get(key, kinds.REGISTER) == register and log_base.is_sharded(self._store, key):
            self._prune(key, rules, register)

    async def note_moved(self, key: str, actor: str) -> None:
        """An undo moves entries into the list and hides them. They count as entries, so a later base must omit them.

        Call it just before hidden entries are pruned, since only they say which items those are.
        """
        if kinds.MARKER not in self._store.tags(key):
            return
        slot_id, items = kinds.named(MOVED, actor), None
        through, moved = _moved_in(self._store.get(key, slot_id))
        before, register = moved.total(), None
        while page := self._hidden_after(key, actor, through):
            if items is None or register != self._store.get(key, kinds.REGISTER):
                items = await self._items_of(register := self._store.get(key, kinds.REGISTER))
                continue
            if not items:
                break
            moved.update(each for each in map(_fingerprint, page) if each in items)
            through = page[-1].counter
            await self._env.scheduler.sleep()
        if moved.total() > before:
            self._author.replace(key, slot_id, pack((through, dict(sorted(moved.items())))), self._env.name)

    def _hidden_after(self, key: str, actor: str, after: int) -> list[Version]:
        end = min(key_view.hidden_through(self._store, key, actor), self._store.progress.get(actor, 0)) + 1
        page, _ = key_view.page_of(self._store.scan(key, kinds.entry_id(actor, after + 1), kinds.entry_id(actor, end)))
        return [slot.versions[0] for _, slot in page]

    def _knows_what_was_moved(self, key: str) -> bool:
        """True once every hidden entry has arrived and been pruned, since `note_moved` sees each before it goes."""
        for slot_id, slot in key_view.tagged(self._store, key, kinds.FLOOR):
            actor, floor = kinds.name_of(slot_id), floor_in(slot)
            if self._store.progress.get(actor, 0) < floor.hidden or self._hidden_after(key, actor, floor.pruned):
                return False
        return True

    async def _items_of(self, register: Slot) -> _Items:
        items: _Items = defaultdict(list)
        for item in log_base.Items(register):
            items[_fingerprint(item)].append(item)
            if item.counter % _ITEMS_AT_ONCE == 0:
                await self._env.scheduler.sleep()
        return items

    async def _count(self, key: str, rule: RollupRule, items: _Items, moved: Counter[bytes]) -> None:
        parts = defaultdict(list)
        for fingerprint in items:
            parts[fingerprint[0] % _PARTS].append(fingerprint)
        for part, fingerprints in sorted(parts.items()):
            slot_id = kinds.summary_id(rule.id, BASE, part)
            summary = BaseSummary.union_in(self._store.get(key, slot_id)) or BaseSummary.empty(rule)
            if new := sum(summary.include(it, items[it][0], len(items[it]) - moved[it]) for it in fingerprints):
                self._author.replace(key, slot_id, summary.packed(), self._env.name)
                self._env.counters["rolled_up"] += new
            await self._env.scheduler.sleep()

    def _prune(self, key: str, rules: Sequence[RollupRule], register: Slot) -> None:
        """The base goes whole, once no rule keeps its last write, and every replica has the summaries that count it."""
        keeps = [rule.keep for rule in rules if rule.keep is not None]
        if len(keeps) < len(rules) or not self._env.time.is_agreed:
            return
        slots = [self._store.get(key, kinds.summary_id(rule.id, BASE, n)) for rule in rules for n in range(_PARTS)]
        summaries = [version for slot in slots for version in slot.versions]
        if not all(version.is_covered_by(self._store.state.collected) for version in summaries):
            return
        lists = [version for version in register.live if fits("log", version)]
        times = [version.time for version in lists]
        if any(
            is_provisional(version.actor) for version in lists
        ):  # its time was a guess, so go by when it was counted
            times.append(max([it.time for it in summaries if not is_provisional(it.actor)], default=self._env.time.now))
        if lists and max(times) < self._env.time.now - max(keeps):
            others = [version for version in register.live if version not in lists]
            self._author.write(key, kinds.REGISTER, register, None, self._env.name, register.depth, None, others)


def _fingerprint(item: Version) -> bytes:
    return blake2b(item.value or b"", digest_size=8).digest()


def _moved_in(slot: Slot) -> tuple[int, Counter[bytes]]:
    """The counter of the last entry that was looked at, and how many entries of each fingerprint were moved."""
    through, moved = max(map(unpack, slot.values), key=lambda each: each[0], default=(0, {}))
    return through, Counter(moved)
