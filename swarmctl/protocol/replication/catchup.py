"""Bringing a new, restored or damaged store up to date, a peer at a time.

One that is new or restored pulls from each peer, since any of them may hold the only other copy of a write that it once
acknowledged. A damaged one compares content, since its progress claims rows that it has lost and a pull would skip
them. `sync_state.py` says what the store may vouch for meanwhile.
"""

from __future__ import annotations

from functools import partial

from swarmctl.protocol.membership import Membership
from swarmctl.protocol.replication.anti_entropy import AntiEntropy
from swarmctl.protocol.replication.pull import Pulls
from swarmctl.protocol.replication.sync_state import SyncTracker
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise

_ASK_AGAIN_AFTER = 1.0


class CatchUp:
    def __init__(
        self, env: Environment, membership: Membership, sync: SyncTracker, pulls: Pulls, anti_entropy: AntiEntropy
    ) -> None:
        self._env = env
        self._membership = membership
        self._sync = sync
        self._pulls = pulls
        self._anti_entropy = anti_entropy
        self._round: Promise[None] | None = None
        self._asked: dict[str, tuple[float, int]] = {}  # when, and how often in a row
        self._compared: set[str] = set()

    def tick(self) -> None:
        if self._round and not self._round.done:
            return
        if self._sync.is_mending:
            self._round = self._env.scheduler.spawn(self._mend())
        elif wanted := self._sync.wanted():
            self._sync.review()
            self._round = self._env.scheduler.spawn(self._pull_from(wanted))
        elif self._asked:
            self._asked.clear()

    async def _pull_from(self, peers: list[str]) -> None:
        scheduler = self._env.scheduler
        self._env.random.shuffle(peers)
        for peer in peers:
            at, times = self._asked.get(peer, (0.0, 0))
            is_due = not times or scheduler.now - at >= min(0.1 * 2**times, _ASK_AGAIN_AFTER * len(peers))
            if is_due and await self._pulls.wait_for_turn(partial(self._membership.is_responsive, peer)):
                self._asked[peer] = (scheduler.now, min(times + 1, 5))
                self._pulls.nudge(peer)

    async def _mend(self) -> None:
        """Compare content with every peer that is there, and at least with a majority."""
        for peer in list(self._membership.alive):
            if peer not in self._compared:
                await self._anti_entropy.reconcile(peer)
                self._compared.add(peer)
        peers = self._env.peers
        left = [peer for peer in peers if peer not in self._compared]
        if not any(map(self._membership.may_answer, left)) and 2 * len(left) <= len(peers):
            self._sync.mended()
            self._env.report("the damaged rows are refilled from peers")
