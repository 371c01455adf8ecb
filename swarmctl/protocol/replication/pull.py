"""Pulling from a peer every slot whose clock exceeds our progress, in pages.

The first page names the peer's progress. We take that on only after the last, so our progress never claims a write that
has yet to come. The peer goes on working meanwhile, and each thing that it might do has its rule:

- It overwrites a slot. The new slot's clock covers the old one's, so it is still picked, and stands for both.
- It restarts, perhaps from an older store. The id of its process (`life`) differs, and the pull is given up.
- It prunes entries or collects tombstones that we had yet to get. Another round follows, which brings what stands for
  them.

A peer can't send the tombstones that it has collected. So a store that is behind the peer's collected point takes on
the peer's progress only after a purge (`forgetting/purge.py`), and takes on the point with it.

Pages after the first come *packed*: the rows as the peer stores them, which new keys take without being decoded.
That fills an empty store for a third of the CPU. A first page does not, since most pulls have only that one, and the
packed path has the store indexed at both ends and tells no watcher which keys changed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from swarmctl.model.errors import Unavailable
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock, covers, join
from swarmctl.model.slots.slot import PackedRecord, Record
from swarmctl.protocol.forgetting.purge import Purge
from swarmctl.protocol.keyspace.changes import ChangeFeed
from swarmctl.protocol.keyspace.collected import Collected, Place
from swarmctl.protocol.keyspace.key_view import PAGE_BYTES, PAGE_SLOTS
from swarmctl.protocol.keyspace.merge import Merger
from swarmctl.protocol.keyspace.pruning import Pruner
from swarmctl.protocol.keyspace.sharded_slots import add_companions, has_marker
from swarmctl.protocol.replication.sync_state import SyncTracker
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.runtime.storage import Storage
from swarmctl.protocol.runtime.timing import RoundTrip
from swarmctl.protocol.wire.replication import Page, Pull, SyncState

PAGE_TIMEOUT = 10.0
_PRESUMED_LOST_AFTER = 0.5


class PullResult(NamedTuple):
    changed: int
    sync_state: SyncState


def page_since(store: Storage, after: Mapping[str, int]) -> tuple[list[Record], Clock | None]:
    """One page of the slots past these counters, and the counters to go on from if more are left."""
    records_by_place: dict[tuple[str, bytes], Record] = {}
    room, rest = PAGE_BYTES, dict(after)
    for actor, start in after.items():
        for counter, record in store.since(actor, start):
            if room <= 0:
                return add_companions(store, list(records_by_place.values())), rest
            key, slot_id, slot = record
            records_by_place[key, slot_id] = record
            room -= max(slot.size + len(key), PAGE_BYTES // PAGE_SLOTS)
            rest[actor] = counter
        del rest[actor]
    return add_companions(store, list(records_by_place.values())), None


def packed_page_since(
    store: Storage, after: Mapping[str, int]
) -> tuple[list[Record], list[PackedRecord], Clock | None]:
    """As `page_since`. Only the slots of sharded keys are unpacked, to find their companions."""
    packed: list[PackedRecord] = []
    room, rest = PAGE_BYTES, dict(after)
    for actor, start in after.items():
        for counter, record in store.packed_since(actor, start):
            if room <= 0:
                break
            packed.append(record)
            room -= max(len(record[0]) + len(record[2]), PAGE_BYTES // PAGE_SLOTS)
            rest[actor] = counter
        else:
            del rest[actor]
            continue
        break
    sharded = {key for key in {record[0] for record in packed} if has_marker(store, key)} if store.state.marked else ()
    records = [Record(key, slot_id, store.get(key, slot_id)) for key, slot_id, _ in packed if key in sharded]
    return add_companions(store, records), [record for record in packed if record[0] not in sharded], rest or None


def _registers_of_sharded(records: list[Record], earlier: dict[str, Clock]) -> dict[str, Clock]:
    """For the sharded keys in this page, the clock of the register that came with it or with an earlier one."""
    clocks = earlier | {key: slot.clock for key, slot_id, slot in records if slot_id == kinds.REGISTER}
    return {key: clocks[key] for key, slot_id, _ in records if slot_id == kinds.MARKER and key in clocks}


class Pulls:
    def __init__(
        self,
        env: Environment,
        merger: Merger,
        pruner: Pruner,
        collected: Collected,
        sync: SyncTracker,
        feed: ChangeFeed,
    ) -> None:
        self._env = env
        self._merger = merger
        self._pruner = pruner
        self._collected = collected
        self._sync = sync
        self._feed = feed
        self._life = env.random.getrandbits(62)
        self._purge = Purge(env, merger, self._life)
        self._long_pull: Promise[None] | None = None
        self.pages = 0
        """Rises with each page of a long pull."""
        self._round_trip = RoundTrip()
        self._nudged: tuple[float, Promise[PullResult]] | None = None
        env.network.serve(Pull, lambda _, pull: env.scheduler.spawn(self._on_pull(pull)))

    @property
    def is_busy(self) -> bool:
        """Whether a nudge, or any pull of many pages, is under way. Another would fetch much the same slots."""
        return self._holding_the_turn() is not None

    @property
    def is_long_pull_under_way(self) -> bool:
        return self._long_pull is not None

    async def _on_pull(self, pull: Pull) -> Page:
        if not pull.is_first:
            await self._env.scheduler.sleep()
        page, held = self._page(pull.after, pull.is_first, is_packed=not pull.is_first), pull.registers
        if not held:
            return page
        known = [each for each in page.records if each.slot_id == kinds.REGISTER and each.key in held]
        needless = {each[:2] for each in known if covers(held[each.key], each.slot.clock)}
        return page._replace(records=[each for each in page.records if each[:2] not in needless])

    def _page(self, after: Clock, is_first: bool, *, is_packed: bool) -> Page:
        store, vector, lags, collected = self._env.store, {}, {}, self._collected.point
        if is_first:
            vector = {actor: counter for actor, counter in store.progress.items() if counter > after.get(actor, 0)}
            lags = {actor: ours for actor, theirs in after.items() if (ours := store.progress.get(actor, 0)) < theirs}
            if self._sync.is_mending:  # our progress has holes, except for what we wrote since
                vector = {actor: counter for actor, counter in vector.items() if actor == store.state.actor}
            if covers(after, collected):
                collected = {}
            after = {actor: after.get(actor, 0) for actor in vector}
        if self._sync.is_mending:  # what we lack may be lost and not deleted, so nobody may purge against us
            collected = {}
        if is_packed:
            records, packed, rest = packed_page_since(store, after)
        else:
            (records, rest), packed = page_since(store, after), []
        rounds, sync_state = self._pruner.rounds, self._sync.state()
        return Page(records, rest, vector, self._life, rounds, sync_state, lags, collected, packed)

    def dump(self, after: Clock, is_first: bool) -> Page:
        self._collected.pause()
        return self._page(after, is_first, is_packed=False)

    def pull(self, peer: str) -> Promise[PullResult]:
        """Get all that the peer holds as of now, or later."""
        return self._env.scheduler.spawn(self._pull(peer))

    def nudge(self, peer: str) -> Promise[PullResult]:
        """A pull that no client waits for. These take turns: call it only when not `is_busy`."""
        self._nudged = (self._env.scheduler.now, pull := self.pull(peer))
        return pull

    async def wait_for_turn(self, is_needed: Callable[[], bool]) -> bool:
        """Returns False as soon as the pulls of others have made this one needless."""
        while is_needed():
            if (other := self._holding_the_turn()) is None:
                return True
            await self._env.scheduler.first([other], _PRESUMED_LOST_AFTER)
        return False

    def _holding_the_turn(self) -> Promise[None] | Promise[PullResult] | None:
        if self._long_pull or not self._nudged:
            return self._long_pull
        started, pull = self._nudged
        is_lost = self._env.scheduler.now - started >= self._round_trip.patience(_PRESUMED_LOST_AFTER)
        return None if pull.done or is_lost else pull

    async def _pull(self, peer: str) -> PullResult:
        self._env.check_storage()
        while True:
            await self._wait_while_pages_come()
            started = self._env.scheduler.now
            first = await self._ask(peer, asked := dict(self._env.store.progress), is_first=True)
            theirs = asked | first.vector | first.lags
            # During a purge, part of a page may be left out as collected, so its progress can't be taken on yet.
            if first.rest is None and not first.collected and not self._merger.is_fenced:
                changed = self._merger.take(first.records, theirs)
                self._merger.adopt(first.vector)
                break
            if not self._long_pull:
                finished: Promise[None] = self._env.scheduler.promise()
                self._long_pull = finished
                # A purge need look only at what the store had before, and at what others send it meanwhile.
                suspects = self._purge.few_places() if first.collected else None
                try:
                    with self._merger.noting(suspects):
                        changed = await self._finish(peer, first, theirs, suspects)
                finally:
                    self._long_pull = None
                    finished.resolve(None)
                break
        self._env.counters["pulls"] += 1
        self._sync.pulled_from(peer, first.sync_state, started)
        return PullResult(changed, first.sync_state)

    async def _wait_while_pages_come(self) -> None:
        """Wait for a long pull, which brings much of what ours would. Stop if its pages do, as its peer may be gone."""
        pages = None
        while self._long_pull and pages != self.pages:
            pages = self.pages
            await self._env.scheduler.first([self._long_pull], self._round_trip.patience(_PRESUMED_LOST_AFTER))

    async def _finish(self, peer: str, first: Page, theirs: Clock, suspects: set[Place] | None) -> int:
        store, merger, vector = self._env.store, self._merger, first.vector
        changed, point = 0, first.collected
        page = start = first
        registers: dict[str, Clock] = {}
        while True:
            if page.life != first.life:
                raise Unavailable(f"{peer} restarted in the middle of a transfer.")
            point = join(point, page.collected)
            if page.rest is not None:
                registers = _registers_of_sharded(page.records, registers)
                following = self._env.scheduler.spawn(self._ask(peer, page.rest, is_first=False, registers=registers))
                await self._env.scheduler.after_sending()  # the peer fills that page while we store this one
                changed += self._take(page, theirs)
                page = await following
                continue
            changed += self._take(page, theirs)
            if page.prune_rounds == start.prune_rounds and covers(theirs, point):
                break
            # It dropped what we had yet to get. Another round brings the summaries and values that stand for that.
            page = start = await self._ask(peer, asked := join(store.progress, vector), is_first=True)
            theirs, vector = asked | page.vector | page.lags, join(vector, page.vector)
            suspects = None  # it may have deleted and collected values that it sent us itself
        if not covers(store.progress, point):
            changed += await self._purge.against(peer, first.life, point, suspects)
        merger.adopt(vector)
        self._collected.advance(point)
        self._feed.restart()  # entries from the earlier pages show only now
        return changed

    def _take(self, page: Page, theirs: Clock) -> int:
        self.pages += 1
        with self._merger.noting(None):
            return self._merger.take(page.records, theirs) + self._merger.take_packed(page.packed, theirs)

    async def _ask(self, peer: str, after: Clock, *, is_first: bool, registers: dict[str, Clock] | None = None) -> Page:
        asked_at, timeout = self._env.scheduler.now, self._round_trip.patience(PAGE_TIMEOUT)
        answer = await self._env.network.ask(peer, Pull(after, is_first, registers), timeout)
        self._round_trip.note(peer, self._env.scheduler.now - asked_at)
        return answer
