"""What this store can vouch for.

A store that is new, restored or rebooted may lack writes that it once acknowledged, and can't tell. It is `synced`
again once it has pulled from every peer. Until then it counts toward a read of R replicas only when it has pulled from
R synced ones: if W + R > N, one of those holds each write that it may have lost.
"""

from __future__ import annotations

from collections.abc import Callable

from swarmctl.protocol.membership import Membership
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.wire.consensus import Voter
from swarmctl.protocol.wire.replication import SyncState

ACK_LIFETIME = 10.0
"""An acknowledgement older than this counts toward no quorum, so one from a lost store stops mattering."""


class SyncTracker:
    def __init__(self, env: Environment, membership: Membership, describe_voter: Callable[[], Voter | None]) -> None:
        self._env = env
        self._store = store = env.store
        self._membership = membership
        self._started = env.scheduler.now
        self._pulled: set[str] = set()
        self._vouched: set[str] = set()
        self._is_refreshed = store.provenance == "unbroken"
        self._describe_voter = describe_voter
        if store.provenance != "unbroken":
            store.state.synced = False
        if store.provenance in ("replaced", "damaged"):
            store.state.filled, store.state.was_lost = False, True
        if store.provenance == "damaged":
            store.state.mending = True
        self.review()

    @property
    def is_synced(self) -> bool:
        return self._store.state.synced

    @property
    def is_mending(self) -> bool:
        """Damaged rows were removed, so its progress claims more than it holds."""
        return self._store.state.mending

    @property
    def counts_for(self) -> int:
        config = self._env.config
        if self.is_synced:
            return len(config.members)
        # A read of one replica promises nothing unless W = N. It only should not come from a store that is yet empty.
        reads_alone = (
            self._store.state.filled
            and (self._is_refreshed or not any(map(self._membership.may_answer, self._env.peers)))
            and config.replicas_for(config.quorum.write) < len(config.members)
        )
        return max(len(self._vouched), 1 if reads_alone else 0)

    def state(self) -> SyncState:
        state, total = self._store.state, sum(self._store.progress.values())
        return SyncState(
            self.counts_for, state.synced, state.filled, state.mending, total, state.was_lost, self._describe_voter()
        )

    def wanted(self) -> list[str]:
        """The peers that a pull from would let it vouch for more."""
        if self.is_synced:
            return []
        is_early = self._env.scheduler.now < self._started + ACK_LIFETIME
        return [peer for peer in self._env.peers if peer not in self._pulled or not (is_early or peer in self._vouched)]

    def pulled_from(self, peer: str, theirs: SyncState, started: float) -> None:
        if theirs.is_mending or self.is_mending or self.is_synced:
            return
        self._pulled.add(peer)
        if theirs.is_synced and started >= self._started + ACK_LIFETIME:
            self._vouched.add(peer)
        if theirs.is_filled:
            self._fill()
        self.review()

    def mended(self) -> None:
        self._store.state.mending = False
        self._fill()
        self.review()

    def review(self) -> None:
        peers = self._env.peers
        self._pulled.intersection_update(peers)
        self._vouched.intersection_update(peers)
        if self.is_mending:
            return
        if 1 + len(self._pulled) > len(self._env.config.members) // 2:
            self._fill()
        if not self.is_synced and len(self._pulled) == len(peers):
            self._store.state.synced, self._store.state.was_lost = True, False

    def _fill(self) -> None:
        self._is_refreshed = True
        if not self._store.state.filled:
            self._store.state.filled = True
