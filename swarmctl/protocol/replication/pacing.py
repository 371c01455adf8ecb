"""Keeping work that writes very many slots from running far ahead of the deciders.

Writing a tombstone is quicker than storing it elsewhere, and a peer takes an actor's writes in order. So the deciders
would fall minutes behind, and this replica's next write, and every fresh read, would wait until they had caught up.
"""

from __future__ import annotations

from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.replication.quorum import WriteQuorum
from swarmctl.protocol.runtime.environment import Environment

_MOST_AHEAD = 4000
"""Slots, or two steps if those are more. It waits for the first half, so that the peers store some as it writes on."""
_PATIENCE, _PATIENCE_ONCE_LET_DOWN = 5.0, 1.0
"""A decider that stores nothing slows the work down, and must not hold a batch past its client's timeout."""


class Pacing:
    def __init__(self, env: Environment, membership: Membership, author: Author, quorum: WriteQuorum) -> None:
        self._env = env
        self._membership = membership
        self._author = author
        self._quorum = quorum
        self._issued_at_mark = 0
        self._mark = ("", 0)
        """An actor and its counter, which the deciders must reach before the work goes past the next mark."""
        self._patience = _PATIENCE

    async def between_steps(self) -> None:
        env, issued, actor = self._env, self._author.issued, self._env.store.state.actor
        if actor and issued - self._issued_at_mark >= _MOST_AHEAD // 2:
            mark, last = self._mark, env.store.progress.get(actor, 0)
            self._mark, self._issued_at_mark = (actor, last), issued
            await self._wait_for_deciders(actor, mark[1] if mark[0] == actor else last)
        await env.scheduler.after_sending()

    async def _wait_for_deciders(self, actor: str, counter: int) -> None:
        env, deadline = self._env, self._env.scheduler.now + self._patience
        while counter and env.scheduler.now < deadline:
            others = [it for it in env.config.deciders if it != env.name and self._membership.is_responsive(it)]
            if (await self._quorum.confirm(actor, counter, 1 + len(others))).committed:
                self._patience = _PATIENCE
                return
            self._patience = _PATIENCE_ONCE_LET_DOWN
            await env.scheduler.sleep(0.01)
