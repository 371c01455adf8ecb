"""Moving the collected point on. The first replica of the configuration asks all the others, and tells them.

A round notes that replica's progress as the next `point`, and the join of everybody's as what it `needs`. If at the
next round every replica covers those needs, the point is announced.

- *Every* replica must answer, with progress that is on its disk. One that was away could else bring back a value whose
  tombstone is gone. So no election is needed: while any replica is away, the first or another, nothing may be
  collected.
- The needs reach past the point for the sake of leases. A released lease names the replica whose writes the next holder
  must fetch. Its slot may go only when those writes are everywhere, and that replica had them when it was asked.
- A change of the configuration during a round voids it, since a new member was not asked.

The answers also show which actors no replica writes as any longer, for `retirement.py`.
"""

from __future__ import annotations

from typing import NamedTuple

from swarmctl.model.errors import Unavailable
from swarmctl.model.slots.clock import Clock, covers, join
from swarmctl.protocol.forgetting.retirement import Retirement
from swarmctl.protocol.keyspace.collected import Collected
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.wire.forgetting import Collect, ProgressReport, ShowProgress

COLLECT_EVERY = 10.0
"""Each round goes as far as progress was at the one before, so history is there to inspect for this long at least."""
_TIMEOUT = 2.0


class _Candidate(NamedTuple):
    point: Clock
    needs: Clock
    """The join of all the replicas' progress, just after the point was noted."""


class CollectionRounds:
    def __init__(self, env: Environment, membership: Membership, collected: Collected, retirement: Retirement) -> None:
        self._env = env
        self._store = env.store
        self._membership = membership
        self._collected = collected
        self._retirement = retirement
        self._candidate = _Candidate({}, {})
        self._due = env.scheduler.now
        self._round: Promise[None] | None = None
        env.network.serve(ShowProgress, lambda *_: self._report())
        env.network.listen(Collect, lambda _, message: collected.offer(message.point))

    def tick(self) -> None:
        env = self._env
        if env.scheduler.now < self._due or env.config.members[0].name != env.name:
            return
        if (self._round is None or self._round.done) and all(map(self._membership.may_answer, env.peers)):
            self._due = env.scheduler.now + COLLECT_EVERY
            if sum(self._store.progress.values()) > self._collected.total:
                self._round = env.scheduler.spawn(self._ask_all())

    async def _ask_all(self) -> None:
        env, config, earlier = self._env, self._env.config, self._candidate
        point, at_work = self._report()
        needs = point
        is_everywhere = covers(point, earlier.needs)
        for answer in [env.network.ask(peer, ShowProgress(), _TIMEOUT) for peer in env.peers]:
            progress, actors = await answer
            at_work += actors
            is_everywhere &= covers(progress, earlier.needs)
            needs = join(needs, progress)
        self._candidate = _Candidate(point, needs)
        if is_everywhere and earlier.point and env.config is config:
            self._collected.offer(earlier.point)
            env.network.send(env.peers, Collect(earlier.point))
            idle = {actor: n for actor, n in earlier.point.items() if n == needs[actor]}
            self._retirement.note_finished({actor: n for actor, n in idle.items() if actor not in at_work})

    def _report(self) -> ProgressReport:
        self._env.check_storage()
        if self._store.state.mending or self._env.is_held:
            raise Unavailable(f"{self._env.name} is refilling damaged rows, or being upgraded.")
        state = self._store.state
        return ProgressReport(dict(self._store.progress), [*state.proposed, *filter(None, [state.actor])])
