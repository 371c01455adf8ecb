"""Telling a random peer how far we have got. One that finds a difference pulls from us.

Pushes may be lost and are not repeated, so convergence rests on this alone. Only a sum and a digest of progress are
sent. If those are equal and the digests of the content are not, anti-entropy follows.

It runs ten times a second while it finds differences that pushes are not mending. Otherwise it runs once a second, and
goes to the peer that membership is probing just then, so that an idle peer wakes once and not twice.
"""

from __future__ import annotations

import math
from hashlib import blake2b
from itertools import islice
from operator import mul

from swarmctl.model.slots.clock import covers
from swarmctl.protocol.forgetting.collection import GarbageCollector
from swarmctl.protocol.keyspace.collected import Collected
from swarmctl.protocol.keyspace.pruning import Pruner
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.replication.anti_entropy import AntiEntropy
from swarmctl.protocol.replication.pull import Pulls
from swarmctl.protocol.replication.push import RELAY_AT_LEAST_EVERY, Push
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.wire.forgetting import Collect
from swarmctl.protocol.wire.replication import Progress

GOSSIP_EVERY = 0.1
TICK_WHEN_CALM_EVERY = 0.5
_CALM_AFTER = 2.0
_PULL_EVERY_WHILE_PUSHED = 2.0
"""While spans flow, progress always differs a little, and what is missing is mostly on its way."""
_PUSHES_LAPSE_AFTER = 2 * RELAY_AT_LEAST_EVERY
_SPOT_CHECK_EVERY = 30.0
_RECONCILE_AT_MOST_EVERY = 2.0


class Gossip:
    def __init__(
        self,
        env: Environment,
        membership: Membership,
        pulls: Pulls,
        push: Push,
        anti_entropy: AntiEntropy,
        pruner: Pruner,
        collected: Collected,
        collector: GarbageCollector,
    ) -> None:
        self._env = env
        self._scheduler = env.scheduler
        self._membership = membership
        self._pulls = pulls
        self._push = push
        self._anti_entropy = anti_entropy
        self._pruner = pruner
        self._collected = collected
        self._collector = collector
        self._summary = (-1, b"")
        self._weights: list[int] = []  # for each actor, in the order of progress
        self._stirred_at = env.scheduler.now
        self._membership_version = membership.version
        self._pulled_at = self._compared_at = -math.inf
        self._comparison: Promise[int] | Promise[None] | None = None
        self._next_spot_check = env.scheduler.now + env.random.uniform(1, 2) * _SPOT_CHECK_EVERY
        self._behind: tuple[str, int, float] | None = None  # which peer, its total, and since when
        env.network.listen(Progress, self._on_gossip)

    @property
    def is_calm(self) -> bool:
        if self._membership.version != self._membership_version:
            self._membership_version, self._stirred_at = self._membership.version, self._scheduler.now
        return self._scheduler.now - self._stirred_at > _CALM_AFTER

    @property
    def lag_seconds(self) -> float:
        """New writes soon make up a sum, so a few large ones that are slow to come show only in their pull."""
        peer, dots, since = self._pulls.wanted or ("", {}, 0.0)
        is_fetching = not covers(self._env.store.progress, dots) and self._membership.is_responsive(peer)
        return max(self._seconds_behind_sum(), self._scheduler.now - since if is_fetching else 0.0)

    def _seconds_behind_sum(self) -> float:
        if self._behind:
            peer, total, since = self._behind
            if self._progress()[0] < total and self._membership.is_responsive(peer):
                return self._scheduler.now - since
            self._behind = None
        return 0.0

    def tick(self) -> None:
        peer, alive = self._membership.just_probed, self._membership.alive
        if not alive or (peer is None and self.is_calm):
            return
        if peer is None or peer not in alive:
            peer = self._env.random.choice(alive)
        self._env.network.send(
            (peer,), Progress(*self._progress(), self._root(), self._membership.digest, self._collected.total)
        )
        if self._scheduler.now >= self._next_spot_check and self._may_compare():
            self._next_spot_check = self._scheduler.now + _SPOT_CHECK_EVERY
            self._comparison = self._scheduler.spawn(self._anti_entropy.spot_check(peer))

    def _on_gossip(self, peer: str, theirs: Progress) -> None:
        self._membership.compare(peer, theirs.view_digest)
        total, digest, root = theirs.total, theirs.digest, theirs.root
        now, (own_total, own_digest) = self._scheduler.now, self._progress()
        if theirs.collected != self._collected.total and self._collected.total:
            self._env.network.send((peer,), Collect(self._collected.point))
        if digest != own_digest:
            if total > own_total and not self._seconds_behind_sum():
                self._behind = (peer, total, now)
            is_pushed = now - self._push.received_at < _PUSHES_LAPSE_AFTER
            if not is_pushed:
                self._stirred_at = now
            # A peer that is behind may yet have something new, but that can wait until it has caught up.
            is_urgent = not is_pushed and total >= own_total
            if not self._pulls.is_busy and (is_urgent or now - self._pulled_at >= _PULL_EVERY_WHILE_PUSHED):
                self._pulled_at = now
                self._pulls.nudge(peer).then(lambda pull: self._caught_up_with(peer) if pull.succeeded else None)
        elif (
            theirs.collected == self._collected.total
            and root is not None
            and self._root() not in (None, root)
            and self._may_compare()
        ):
            self._compared_at = now
            self._comparison = self._scheduler.spawn(self._anti_entropy.reconcile(peer))

    def _caught_up_with(self, peer: str) -> None:
        if self._behind and self._behind[0] == peer:
            self._behind = None

    def _may_compare(self) -> bool:
        is_running = self._comparison is not None and not self._comparison.done
        return not is_running and self._scheduler.now - self._compared_at >= _RECONCILE_AT_MOST_EVERY

    def _root(self) -> int | None:
        return self._env.store.settled_root() if self._pruner.is_idle and self._collector.is_idle else None

    def _progress(self) -> tuple[int, bytes]:
        progress = self._env.store.progress
        total = sum(progress.values())
        if total != self._summary[0]:  # progress only rises
            # Sorting and hashing every actor that there ever was would soon cost more than the writes do.
            for actor in islice(progress, len(self._weights), None):
                self._weights.append(int.from_bytes(blake2b(actor.encode(), digest_size=7).digest(), "big"))
            digest = sum(map(mul, self._weights, progress.values())) % 2**64
            self._summary = (total, digest.to_bytes(8, "big"))
        return self._summary
