"""Rolling logs up into summaries, and raising their floors. Any replica may do it, as often as it likes."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from functools import cache, partial

from swarmctl.model.encoding.packing import pack
from swarmctl.model.errors import Unavailable, WrongKind
from swarmctl.model.keys.rollup import Summary, window_number
from swarmctl.model.slots import kinds
from swarmctl.model.slots.bookkeeping import Floor, floor_in
from swarmctl.model.slots.clock import Clock, covers, is_provisional, join
from swarmctl.model.slots.slot import Version
from swarmctl.model.swarm.config import HOURLY_COUNT, RollupRule
from swarmctl.protocol.keyspace import key_view, log_base
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.keyspace.pruning import Pruner
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.replication.sync_state import SyncTracker
from swarmctl.protocol.rollups.base_rollups import BaseRollups
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.swarm_time import Timekeeper

_ENTRIES_AT_ONCE = 2000
_MOST_REMEMBERED = 50_000


class Rollups:
    def __init__(
        self,
        env: Environment,
        author: Author,
        membership: Membership,
        pruner: Pruner,
        sync: SyncTracker,
        timekeeper: Timekeeper,
    ) -> None:
        self._env = env
        self._store = env.store
        self._author = author
        self._membership = membership
        self._pruner = pruner
        self._sync = sync
        self._timekeeper = timekeeper
        self._bases = BaseRollups(env, author)
        self._last_run: dict[RollupRule, float] = {}
        self._scheduled: Promise[None] | None = None
        # By log, rule and actor: how far this replica has itself seen every entry counted. The newest summary can't
        # say that, because an earlier window's may not have arrived.
        self._verified: dict[tuple[str, str, str], int] = {}

    def rules_for(self, key: str) -> list[RollupRule]:
        return self._env.config.rules_for(key) or [HOURLY_COUNT]

    def tick(self) -> None:
        if self._scheduled and not self._scheduled.done:
            return
        now, rules = self._env.scheduler.now, (*self._env.config.rollups, HOURLY_COUNT)
        if due := {rule for rule in rules if now - self._last_run.setdefault(rule, now) >= rule.every}:
            self._last_run.update(dict.fromkeys(due, now))
            self._scheduled = self._env.scheduler.spawn(self._run_due(due))

    async def force(self, key: str | None) -> list[str]:
        self._env.check_storage()
        if key is not None and not self._is_log(key):
            kind_held = key_view.kind_of(self._store, key)
            raise WrongKind(
                f"{key!r} is a {kind_held}, and only a log can be rolled up."
                if kind_held
                else f"There is no log named {key!r}. `swarmctl keys` lists what there is."
            )
        logs = self._store.logs() if key is None else [key]
        if any(rule.keep is not None for log in logs for rule in self.rules_for(log)):
            await self._timekeeper.compare()
        rolled = []
        for log in filter(self._is_log, logs):
            await self._roll(log)
            rolled.append(log)
        await self._pruner.finish()
        return rolled

    def _is_log(self, key: str) -> bool:
        return not self._store.tags(key).isdisjoint(kinds.TAGS["log"]) or log_base.is_sharded(self._store, key)

    async def _run_due(self, due: set[RollupRule]) -> None:
        for number, key in enumerate(self._store.logs()):
            if self._is_ours(key) and self._is_due(key, due):
                await self._roll(key)
            elif number % 200 == 199:
                await self._env.scheduler.sleep()

    def _is_due(self, key: str, due: set[RollupRule]) -> bool:
        """A log with no rule is due only while it has deleted entries that wait to be counted."""
        if rules := self._env.config.rules_for(key):
            return not due.isdisjoint(rules)
        for slot_id, slot in key_view.tagged(self._store, key, kinds.FLOOR) if HOURLY_COUNT in due else ():
            actor, floor = kinds.name_of(slot_id), floor_in(slot)
            if any(
                self._store.scan(key, kinds.entry_id(actor, floor.pruned + 1), kinds.entry_id(actor, floor.hidden + 1))
            ):
                return True
        return False

    def _is_ours(self, key: str) -> bool:
        """One live replica takes each log. That only saves work: two would write the same summaries."""
        live = sorted([self._env.name, *self._membership.alive])
        return live[zlib.crc32(key.encode()) % len(live)] == self._env.name

    async def _roll(self, key: str) -> None:
        rules = self.rules_for(key)
        for actor in list(key_view.log_actors(self._store, key)):
            self._check_whole()
            if len(self._verified) > _MOST_REMEMBERED:
                self._verified.clear()
            counted = []
            for rule in rules:
                place = (key, rule.id, actor)
                through, more = self._verified.get(place, 0), True
                while more:
                    through, more = self._count_window(key, actor, rule, through)
                    if more:
                        await self._env.scheduler.sleep()
                self._verified[place] = through
                counted.append(through)
            await self._bases.note_moved(key, actor)
            await self._raise_floor(key, actor, rules, min(counted))
            await self._env.scheduler.sleep()
        if log_base.is_sharded(self._store, key):
            self._check_whole()
            await self._bases.roll(key, rules)
        await self._env.scheduler.sleep()

    def _check_whole(self) -> None:
        if self._sync.is_mending:
            raise Unavailable(f"{self._env.name} is refilling damaged rows, and can't roll up until it has.")

    def _count_window(self, key: str, actor: str, rule: RollupRule, after: int) -> tuple[int, bool]:
        """Bring the summary for the next entry's window up to date. Returns how far that is, and if more may follow."""
        first = next(key_view.entries_of(self._store, key, actor, after), None)
        if first is None:
            return after, False
        number = window_number(rule, first[1].versions[0].time)
        slot_id = kinds.summary_id(rule.id, actor, number)
        summary = Summary.best_in(self._store.get(key, slot_id)) or Summary.empty(rule, number)
        entries, more, room = list[Version](), False, 8 * key_view.PAGE_BYTES
        for _, slot in key_view.entries_of(self._store, key, actor, max(after, summary.through)):
            entry = slot.versions[0]
            if window_number(rule, entry.time) != number or room <= 0 or len(entries) >= _ENTRIES_AT_ONCE:
                more = True
                break
            entries.append(entry)
            room -= slot.size
        if entries:
            summary.add(entries)
            self._author.replace(key, slot_id, summary.packed(), self._env.name)
            self._env.counters["rolled_up"] += len(entries)
        return summary.through, more

    async def _raise_floor(self, key: str, actor: str, rules: Sequence[RollupRule], counted: int) -> None:
        """Prune what every rule has counted and either none keeps or a delete has hidden."""
        keeps = [rule.keep for rule in rules if rule.keep is not None]
        time = self._env.time
        expiry = time.now - max(keeps) if len(keeps) == len(rules) and time.is_agreed else -math.inf
        counted_at = cache(partial(self._counted_at, key, actor, rules[0]))
        slot_id = kinds.named(kinds.FLOOR, actor)
        floor = floor_in(self._store.get(key, slot_id))
        summaries: set[tuple[str, int]] = set()
        through, more = self._pruner.may_drop(key, actor)[0], True
        while more:
            page, more = key_view.page_of(key_view.entries_of(self._store, key, actor, through))
            for _, slot in page:
                entry = slot.versions[0]
                has_expired = entry.time < expiry
                if has_expired and is_provisional(actor):
                    has_expired = counted_at(window_number(rules[0], entry.time)) < expiry
                if entry.counter > counted or not (has_expired or entry.counter <= floor.hidden):
                    more = False
                    break
                through = entry.counter
                summaries.update((rule.id, window_number(rule, entry.time)) for rule in rules)
            if more:
                await self._env.scheduler.sleep()
        floor = floor_in(self._store.get(key, slot_id))
        if summaries and through >= floor.pruned:
            # If we can't apply the old floor, the summaries that it needs may be lost for good, and would hold up the
            # new one too. So that needs our own progress instead, which has a summary for each entry that we dropped.
            needs = floor.needs if self._pruner.may_drop(key, actor)[1] else self._store.progress
            needs = join(needs, {actor: through})
            for rule_id, number in sorted(summaries):
                needs = join(needs, self._vouch_for(key, kinds.summary_id(rule_id, actor, number)))
            self._author.replace(key, slot_id, pack(Floor(floor.hidden, through, needs)), self._env.name)

    def _counted_at(self, key: str, actor: str, rule: RollupRule, number: int) -> float:
        """A sure time by which the window's counted entries had all been written."""
        slot_id = kinds.summary_id(rule.id, actor, number)
        slot = self._store.get(key, slot_id)
        if not (summary := Summary.best_in(slot)):
            return math.inf
        if any(is_provisional(version.actor) for version in slot.versions):
            self._author.replace(key, slot_id, summary.packed(), self._env.name)
            return math.inf
        return max(version.time for version in slot.versions)

    def _vouch_for(self, key: str, slot_id: bytes) -> Clock:
        """Dots such that whoever covers them holds this summary.

        A dot past a gap in our progress may never be covered by anyone. Then we write the summary again, under ours.
        """
        slot = self._store.get(key, slot_id)
        dots = {version.actor: version.counter for version in slot.versions}
        if covers(self._store.progress, dots) or not (summary := Summary.best_in(slot)):
            return dots
        version = self._author.replace(key, slot_id, summary.packed(), self._env.name)
        return {version.actor: version.counter}
