"""Pulling from a peer every slot whose clock exceeds our progress, in pages.

The first page names the peer's progress. We take that on only after the last, so our progress never claims a write that
has yet to come. The peer goes on working meanwhile, and each thing that it might do has its rule:

- It overwrites a slot. The new slot's clock covers the old one's, so it is still picked, and stands for both.
- It restarts, perhaps from an older store. The id of its process (`life`) differs, and the pull is given up.
- It prunes entries or collects tombstones that we had yet to get. Another round follows, which brings what stands for
  them.

A peer can't send the tombstones that it has collected. So a store that is behind the peer's collected point takes on
the peer's progress only after a purge (`forgetting/purge.py`), and takes on the point with it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from swarmctl.model.errors import Unavailable
from swarmctl.model.slots import kinds
from swarmctl.model.slots.blocks import Block
from swarmctl.model.slots.clock import Clock, covers, join
from swarmctl.model.slots.rows import Bundle, Row
from swarmctl.model.slots.slot import Place
from swarmctl.protocol.forgetting.purge import Purge
from swarmctl.protocol.keyspace.changes import ChangeFeed
from swarmctl.protocol.keyspace.collected import Collected
from swarmctl.protocol.keyspace.key_view import PAGE_BYTES, PAGE_SLOTS
from swarmctl.protocol.keyspace.merge import Merger
from swarmctl.protocol.keyspace.pruning import Pruner
from swarmctl.protocol.keyspace.sharded_slots import add_companion_rows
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


def page_since(
    store: Storage, after: Mapping[str, int], pages: int = 1, blocks: list[Block] | None = None
) -> tuple[list[Row], Clock | None]:
    """So many pages of the rows past these counters, and the counters to go on from if more are left.

    Given `blocks`, it adds to them those that the store still has, in place of their rows.
    """
    by_place: dict[Place, Row] = {}
    room, least, rest = pages * PAGE_BYTES, PAGE_BYTES // PAGE_SLOTS, dict(after)
    for actor, start in after.items():
        for counter, row in store.since(actor, start) if blocks is None else _with_blocks(store, actor, start):
            if room <= 0:
                return add_companion_rows(store, list(by_place.values())), rest
            if not isinstance(row, Block):
                by_place[row[:2]] = row
                room -= size if (size := len(row.key) + len(row.body)) > least else least
            elif blocks is not None:
                blocks.append(row)
                room -= max(sum(map(len, [*row.keys, *row.bodies])), least * len(row.keys))
            rest[actor] = counter
        del rest[actor]
    return add_companion_rows(store, list(by_place.values())), None


def _with_blocks(store: Storage, actor: str, after: int) -> Iterator[tuple[int, Row | Block]]:
    """As `Storage.since`. A block's rows may have been replaced since, as those of a slow message may."""
    for block in store.blocks_since(actor, after):
        for counter, row in store.since(actor, after) if block.first > after + 1 else ():
            if counter >= block.first:
                break
            yield counter, row
        yield (after := block.last), block
    yield from store.since(actor, after)


def _still_lacking(rest: Clock, vector: Clock, progress: Clock) -> Clock:
    """Spans may have brought it meanwhile. A pull would otherwise follow a busy writer for ever, and get all twice."""
    return {actor: max(n, held) for actor, n in rest.items() if (held := progress.get(actor, 0)) < vector[actor]}


def _registers_of_sharded(rows: list[Row], earlier: dict[str, Clock]) -> dict[str, Clock]:
    """For the sharded keys in this page, the clock of the register that came with it or with an earlier one."""
    if not (sharded := [row.key for row in rows if row.slot_id == kinds.MARKER]):
        return {}
    clocks = earlier | {row.key: row.clock for row in rows if row.slot_id == kinds.REGISTER}
    return {key: clocks[key] for key in sharded if key in clocks}


def _is_among(row: Row, registers: Mapping[str, Clock]) -> bool:
    return row.slot_id == kinds.REGISTER and row.key in registers and covers(registers[row.key], row.clock)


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
        self.life = env.random.getrandbits(62)
        """Tells this node from those that ran on the same store before it."""
        self._purge = Purge(env, merger, self.life)
        self._long_pull: Promise[None] | None = None
        self.pages = 0
        """Rises with each page of a long pull."""
        self.wanted: tuple[str, Clock, float] | None = None
        """Of the first long pull since one ended well: its peer, the dots that it is to bring, and when it began."""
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
        return self._page(pull.after, pull.is_first, pull.registers)

    def _page(self, after: Clock, is_first: bool, held: Mapping[str, Clock] | None = None) -> Page:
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
        rows, rest = page_since(store, after)
        bundle = Bundle.of([row for row in rows if not _is_among(row, held)] if held else rows)
        return Page(bundle, rest, vector, self.life, self._pruner.rounds, self._sync.state(), lags, collected)

    def dump(self, after: Clock, is_first: bool) -> Page:
        self._collected.pause()
        return self._page(after, is_first)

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
                changed = self._merger.take_rows(first.bundle.rows(), theirs)
                self._merger.adopt(first.vector)
                break
            if not self._long_pull:
                finished: Promise[None] = self._env.scheduler.promise()
                self._long_pull = finished
                if not self.wanted or covers(self._env.store.progress, self.wanted[1]):
                    self.wanted = (peer, first.vector, started)
                # A purge need look only at what the store had before, and at what others send it meanwhile.
                suspects = self._purge.few_places() if first.collected else None
                try:
                    with self._merger.noting(suspects):
                        changed = await self._finish(peer, first, theirs, suspects)
                finally:
                    self._long_pull = None
                    finished.resolve(None)
                break
        self.wanted = None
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
            point, rows = join(point, page.collected), page.bundle.rows()
            if page.rest is not None:
                registers = _registers_of_sharded(rows, registers)
                rest = _still_lacking(page.rest, vector, store.progress)
                following = self._env.scheduler.spawn(self._ask(peer, rest, is_first=False, registers=registers))
                await self._env.scheduler.after_sending()  # the peer fills that page while we store this one
                changed += self._take(rows, theirs)
                page = await following
                continue
            changed += self._take(rows, theirs)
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

    def _take(self, rows: list[Row], theirs: Clock) -> int:
        self.pages += 1
        with self._merger.noting(None):
            return self._merger.take_rows(rows, theirs)

    async def _ask(self, peer: str, after: Clock, *, is_first: bool, registers: dict[str, Clock] | None = None) -> Page:
        asked_at, timeout = self._env.scheduler.now, self._round_trip.patience(PAGE_TIMEOUT)
        answer = await self._env.network.ask(peer, Pull(after, is_first, registers), timeout)
        self._round_trip.note(peer, self._env.scheduler.now - asked_at)
        return answer
