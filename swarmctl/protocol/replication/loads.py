"""Taking rows from outside the swarm: an import, a restore, or a store that is salvaged."""

from __future__ import annotations

from swarmctl.model.errors import Unavailable
from swarmctl.model.keys.write import Outcome
from swarmctl.model.slots.rows import NO_ROWS
from swarmctl.protocol.keyspace.changes import ChangeFeed
from swarmctl.protocol.keyspace.merge import Merger
from swarmctl.protocol.replication.quorum import WriteQuorum
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.wire.requests import Load

_MOST_ACTORS_PUSHED = 4
"""Each takes a span of its own, where one pull brings them all."""


class Loads:
    def __init__(self, env: Environment, merger: Merger, feed: ChangeFeed, quorum: WriteQuorum, life: int) -> None:
        self._env = env
        self._merger = merger
        self._feed = feed
        self._quorum = quorum
        self._life = life
        self._pushed: list[Promise[Outcome]] = []

    async def take(self, load: Load) -> int:
        """Rows that come with their progress go on to the deciders at once, while they are still in memory.

        The reply waits until those have the load before this one, so that a long import does not run ahead of them.
        """
        env = self._env
        if load.life not in (None, self._life):
            raise Unavailable(f"{env.name} restarted in the middle of it.")
        applied = self._merger.applied
        self._merger.take_rows(self._merger.take_whole_blocks(load.blocks) + load.bundle.rows())
        changed = self._merger.applied - applied
        news = {actor: n for actor, n in load.progress.items() if n > env.store.progress.get(actor, 0)}
        self._merger.adopt(load.progress)
        if load.progress:
            self._feed.restart()
        earlier, self._pushed = self._pushed, []
        has_rows = load.blocks or load.bundle != NO_ROWS
        if has_rows and len(news) <= _MOST_ACTORS_PUSHED and not env.store.state.mending:
            copies = len({env.name, *env.config.deciders})
            self._pushed = [self._quorum.confirm(actor, counter, copies) for actor, counter in news.items()]
        for pushed in earlier:
            await pushed
        return changed
