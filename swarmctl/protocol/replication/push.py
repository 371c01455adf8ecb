"""Pushing new writes out, as spans: every slot that an actor wrote between two of its counters.

A replica sends its own to one hub on each server, and a hub passes all that it gets to the others on its server, in
batches. The receiver's progress advances only if the span joins on to it; at a gap, it pulls from the sender. Hubs are
just the first live replica of each server, and nothing breaks when replicas disagree about them: gossip fills in.

- A span is whole: for its ranges it has every slot, or what replaced it. So it never starts under the collected point
  or a log's pruned entries, where some are gone. A receiver that far behind sees a gap.
- An acknowledgement (`Held`) gives the receiver's progress, and leaves only when that is on its disk. A store that is
  mending gives none, since its progress claims more than it holds.
- Nothing is sent twice from here. `quorum.py` asks again for what a client's write needs, and gossip finds the rest.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter

from swarmctl.model.slots.blocks import Block
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.rows import NO_ROWS, Bundle
from swarmctl.protocol.keyspace.merge import Merger
from swarmctl.protocol.keyspace.pruning import Pruner
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.replication.pull import Pulls, page_since
from swarmctl.protocol.replication.sync_state import SyncTracker
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.timing import Pacer
from swarmctl.protocol.wire.replication import Held, Range, Span

# Waking a replica costs as much as applying twenty writes, so under load what no quorum waits for goes in batches.
FEED_EVERY = 0.2
RELAY_EVERY_PER_FOLLOWER = 0.01
RELAY_AT_LEAST_EVERY = 0.2
_SENT_AT_ONCE = 1000
"""So many rows wait no longer, or a bulk write would outgrow a span."""
PAGES_IN_A_SPAN = 4
"""It must hold all that a step of bulk work writes, or the peers would pull that, and it would be read back."""
_MOST_SPANS = 2
"""In one push. A relay is read from the store once, where each follower's pull would read it again."""

_actor_of = itemgetter(0)


class Push:
    def __init__(
        self,
        env: Environment,
        membership: Membership,
        merger: Merger,
        pruner: Pruner,
        pulls: Pulls,
        sync: SyncTracker,
    ) -> None:
        self._env = env
        self._store = env.store
        self._membership = membership
        self._merger = merger
        self._pruner = pruner
        self._pulls = pulls
        self._sync = sync
        self._offered: dict[tuple[str, str], int] = {}  # by peer and actor
        self._relayed: Clock = dict(env.store.progress)
        self._fed_at_dot = self._relayed_at_change = self._relayed_at_row = 0
        self._feeding, self._relaying = Pacer(env.scheduler), Pacer(env.scheduler)
        self._routed_at = -1  # which version of the membership
        self._hubs: list[str] = []
        """The other ones."""
        self._followers: list[str] = []
        """If this replica is a hub, those that it relays to."""
        self._gaps: dict[str, Span] = {}
        self.received_at = -math.inf
        env.network.listen(Span, self._on_span)

    def offer(self, peers: Sequence[str], actor: str, *, wants_ack: bool) -> None:
        """Send each peer what this replica wrote as `actor` since it was last sent any."""
        last = self._store.progress[actor]
        by_start: dict[int, list[str]] = {}
        for peer in peers:
            start = self._offered.get((peer, actor), 0)
            if wants_ack or start < last:
                by_start.setdefault(start, []).append(peer)
                self._offered[peer, actor] = last
        for start, group in by_start.items():
            self._send(group, {actor: start}, self._env.scheduler.now if wants_ack else None)

    def note_offered(self, peers: Sequence[str], actor: str, last: int) -> None:
        """They were sent these writes in another way."""
        for peer in peers:
            self._offered[peer, actor] = last

    def acknowledge(self, peer: str, actors: Iterable[str], stamp: float | None) -> None:
        if stamp is not None and not self._sync.is_mending:
            for actor in actors:
                self._env.network.send((peer,), Held(actor, self._store.progress.get(actor, 0), stamp))

    def flush(self, dots_issued: int) -> None:
        if self._routed_at != self._membership.version:
            self._find_routes()
        is_bulk = (unfed := dots_issued - self._fed_at_dot) >= _SENT_AT_ONCE
        if unfed and (is_bulk or not self._feeding.is_holding_back) and self._feed_hubs(may_wait=not is_bulk):
            self._fed_at_dot = dots_issued
        if self._followers:
            changes, rows = dots_issued + self._merger.advances, dots_issued + self._merger.applied
            is_bulk = rows - self._relayed_at_row >= _SENT_AT_ONCE
            if changes != self._relayed_at_change and (is_bulk or self._may_relay()):
                self._relayed_at_change, self._relayed_at_row = changes, rows
                self._relay()

    def _feed_hubs(self, *, may_wait: bool) -> bool:
        """Send this replica's writes to the hubs that their quorum left out. Returns False if that must wait."""
        actor = self._store.state.actor or ""
        last = self._store.progress.get(actor, 0)
        hubs = [hub for hub in self._hubs if self._offered.get((hub, actor), 0) < last]
        if hubs:
            if may_wait and not self._feeding.allows(FEED_EVERY):
                return False
            self.offer(hubs, actor, wants_ack=False)
        return True

    def _may_relay(self) -> bool:
        every = min(RELAY_EVERY_PER_FOLLOWER * len(self._followers), RELAY_AT_LEAST_EVERY)
        return not self._relaying.is_holding_back and self._relaying.allows(every)

    def _relay(self) -> None:
        if self._sync.is_mending:
            return
        progress, active = self._store.progress, sorted({*self._merger.take_advanced(), self._store.state.actor or ""})
        news = {actor: start for actor in active if progress.get(actor, 0) > (start := self._relayed.get(actor, 0))}
        self._relayed.update({actor: progress[actor] for actor in news})
        if news:
            self._send(self._followers, news, None)

    def _find_routes(self) -> None:
        if not self._followers:  # or else, on becoming a hub, it would relay the whole past
            self._relayed = dict(self._store.progress)
            self._merger.take_advanced()
        self._routed_at, self._hubs, self._followers = self._membership.version, [], []
        for members in self._env.config.by_server.values():
            live = [each.name for each in members if self._membership.is_responsive(each.name)]
            if live and live[0] == self._env.name:
                self._followers = live[1:]
            elif live:
                self._hubs.append(live[0])

    def _send(self, peers: Sequence[str], after: Mapping[str, int], stamp: float | None) -> None:
        progress, horizon, collected = self._store.progress, self._pruner.horizon, self._store.state.collected
        after = {
            actor: min(max(start, horizon.get(actor, 0), collected.get(actor, 0)), progress[actor])
            for actor, start in after.items()
        }
        for _ in range(_MOST_SPANS):  # each actor whole in one, as only a whole span can advance progress
            blocks: list[Block] = []
            rows, rest = page_since(self._store, after, PAGES_IN_A_SPAN, blocks)
            whole = [
                Range(actor, start, progress[actor]) for actor, start in after.items() if actor not in (rest or ())
            ]
            if not whole:
                break
            self._env.network.send(peers, Span(whole, Bundle.of(rows), stamp, list(map(Bundle.of, blocks))))
            if rest is None:
                return
            after = {actor: after[actor] for actor in rest}
        # Too much to push: show the gap, and let them pull.
        gaps = [Range(actor, progress[actor], progress[actor]) for actor in after]
        self._env.network.send(peers, Span(gaps, NO_ROWS, stamp))

    def _on_span(self, peer: str, span: Span) -> None:
        progress, ranges, rows = self._store.progress, span.ranges, span.bundle.rows()
        if span.blocks:
            rows += self._merger.take_whole_blocks(span.blocks)
        joining = {}
        if not self._merger.is_doubtful(rows):  # a doubtful span counts as a gap, and a pull settles it
            self._merger.take_rows(rows)
            joining = {actor: last for actor, start, last in ranges if progress.get(actor, 0) >= start}
        self._merger.adopt(joining)
        if len(joining) == len(ranges):
            self.received_at = self._env.scheduler.now
            self._acknowledge(peer, span)
            return
        is_filling = peer in self._gaps
        if span.stamp is not None or not is_filling:
            self._gaps[peer] = Span(ranges, NO_ROWS, span.stamp)
        if not is_filling:
            self._env.scheduler.spawn(self._fill_gap(peer))

    async def _fill_gap(self, peer: str) -> None:
        def is_open() -> bool:
            return any(self._store.progress.get(actor, 0) < last for actor, _, last in self._gaps[peer].ranges)

        handled = None
        while self._gaps[peer] is not handled:
            must_pull = await self._pulls.wait_for_turn(is_open)
            handled = self._gaps[peer]
            if must_pull:
                await self._env.scheduler.first([self._pulls.nudge(peer)], 0.5)
            self._acknowledge(peer, handled)
        del self._gaps[peer]

    def _acknowledge(self, peer: str, span: Span) -> None:
        if span.stamp is not None:
            self.acknowledge(peer, map(_actor_of, span.ranges), span.stamp)
