"""One replica's whole protocol, behind the few calls that a driver makes.

A driver sets the time, gives the node any number of messages and requests, and calls `flush`, which commits and returns
a `Ready`: what to send before that commit is on the disk, and what after. It comes back by `next_due` at the
latest. If the store raises, the node is finished: the driver drops it with all that it had yet to send, opens the store
again and makes a new one, as after a crash.
"""

from __future__ import annotations

from collections.abc import Callable
from random import Random

from swarmctl.model.errors import SwarmError
from swarmctl.model.recording.attempt import Attempt
from swarmctl.model.swarm.config import QuorumSize, SwarmConfig
from swarmctl.model.swarm.status import ReplicaStatus
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.replication.gossip import GOSSIP_EVERY, TICK_WHEN_CALM_EVERY
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.network import Network
from swarmctl.protocol.runtime.outbox import Answered, Outbox, Ready
from swarmctl.protocol.runtime.scheduler import Scheduler, Timer, detached
from swarmctl.protocol.runtime.storage import Storage
from swarmctl.protocol.swarm_time import Timekeeper
from swarmctl.protocol.wire.messages import Message
from swarmctl.protocol.wire.queries import ReadKey, SlotPage
from swarmctl.protocol.wire.replication import Behind, Progress, Span
from swarmctl.protocol.wire.requests import Request
from swarmctl.protocol.wiring import ConsensusParts, ForgettingParts, KeyspaceParts, ReplicationParts, ServiceParts


class Node:
    def __init__(
        self,
        name: str,
        config: SwarmConfig,
        store: Storage,
        random: Random,
        now: float,
        wall: float,
        observe: Callable[[Attempt], None] = lambda attempt: None,
        report: Callable[[str], None] = lambda line: None,
    ) -> None:
        self._scheduler = scheduler = Scheduler(now)
        self._outbox = outbox = Outbox(store)
        self._network = network = Network(name, scheduler, outbox, random.getrandbits(48))
        server = config.by_name[name].server
        self._env = env = Environment(name, config, store, outbox, random, observe, server, scheduler, network, report)
        self._waiting_for_time: list[tuple[object, str | None, Request[object]]] = []

        self._membership = membership = Membership(env)
        self._timekeeper = timekeeper = Timekeeper(env, membership, wall)
        # Two calls go up a floor, to parts that are made later.
        self._keyspace = keyspace = KeyspaceParts(env, lambda: self._replication.pacing.between_steps())
        self._forgetting = forgetting = ForgettingParts(env, membership, keyspace)
        self._replication = replication = ReplicationParts(
            env, membership, keyspace, forgetting, lambda: self._consensus.client.voter()
        )
        self._consensus = consensus = ConsensusParts(env, membership, keyspace, replication)
        self._services = ServiceParts(env, membership, timekeeper, keyspace, forgetting, replication, consensus)
        self._slow_tick: Timer | None = None
        scheduler.later(random.uniform(0, GOSSIP_EVERY), self._tick)

    @property
    def next_due(self) -> float:
        return self._scheduler.next_due

    @property
    def is_pulling_pages(self) -> bool:
        """If so, the store holds part of what a peer does, and perhaps part of a decided batch."""
        return self._replication.pulls.is_long_pull_under_way

    def set_time(self, now: float, wall: float) -> None:
        """`now` is monotonic, and `wall` is seconds since the epoch."""
        self._scheduler.now = now
        self._timekeeper.advance(wall)
        self._env.store.now = self._env.time.now

    def receive(self, peer: str, message: Message) -> None:
        if peer not in self._env.config.by_name:
            return
        self._membership.heard_from(peer)
        self._timekeeper.heard_from(peer)
        if not (self._env.store.error and isinstance(message, Span | Progress | Behind)):
            self._network.receive(peer, message)
        elif isinstance(message, Progress):  # stay a member, but fetch nothing that can't be stored
            self._membership.compare(peer, message.view_digest)

    def request(self, token: object, agent: str | None, request: Request[object]) -> None:
        """From an agent, or with None from the operator. Its reply comes out of some later `flush`."""
        if agent is not None and (self._timekeeper.is_finding_out or self._waiting_for_time):
            self._waiting_for_time.append((token, agent, request))
            return
        try:
            result = self._services.requests.handle(agent, request)
        except SwarmError as error:
            result = detached(error)
        self._outbox.reply(token, result, request.waits_for)

    def confirmed_replies(self) -> list[Answered]:
        """To writes that are on the disk and have their copies now. These need not wait for the next commit."""
        self._scheduler.run_ready()
        return self._outbox.take_confirmed()

    def note_sync(self) -> None:
        self._outbox.note_sync()

    def read_at_once(self, read: ReadKey) -> SlotPage | None:
        """The reply, if it need wait for no peer and no commit. If not, make the `request`."""
        return None if self._timekeeper.is_finding_out else self._services.reader.read_at_once(read)

    def is_ready_for_read(self, r: QuorumSize | None) -> bool:
        """Whether `AwaitQuorum` would wait for no peer."""
        return not self._timekeeper.is_finding_out and self._services.reader.asks_no_peer(r)

    def drain(self) -> None:
        """Take no more writes."""
        self._services.admission.is_draining = True

    def hold(self, is_held: bool) -> None:
        self._env.is_held = is_held

    def leave(self) -> None:
        """Tell the peers, with the next `flush`, that this replica is stopping."""
        self._membership.leave()

    def succeed(self, predecessor: Node) -> None:
        """Take over what belongs to the process, from a node that it had to drop."""
        self._services.admission.is_draining = predecessor._services.admission.is_draining
        self._env.counters.update(predecessor._env.counters)

    def link_down(self, peer: str) -> None:
        """A connection to the peer broke, or could not be made."""
        self._membership.link_down(peer)
        self._network.link_down(peer)
        self._replication.quorum.link_down(peer)

    def reconfigure(self, config: SwarmConfig) -> None:
        """It must still list this replica."""
        self._env.config = config
        self._env.server = config.by_name[self._env.name].server
        self._membership.reconfigure()
        self._timekeeper.review()
        self._replication.quorum.reconfigure()
        self._replication.sync.review()

    def flush(self) -> Ready:
        """Run what is due, commit, and hand over what may now be sent. Encode it before the node's next call."""
        scheduler = self._scheduler
        scheduler.run_due()
        if self._waiting_for_time and not self._timekeeper.is_finding_out:
            waiting, self._waiting_for_time = self._waiting_for_time, []
            for each in waiting:
                self.request(*each)
            scheduler.run_ready()
        while self._replication.quorum.flush():
            scheduler.run_ready()
        self._replication.push.flush(self._keyspace.author.issued)
        if self._slow_tick and not self._replication.gossip.is_calm:
            self._slow_tick.cancel()
            self._set_tick()
        scheduler.end_flush()
        return self._outbox.commit()

    def describe(self) -> ReplicaStatus:
        """Without the fields that only the process knows."""
        env, actor = self._env, self._env.store.state.actor
        return ReplicaStatus(
            name=env.name,
            server=env.server,
            config_number=env.config.number,
            actor=actor,
            synced=self._replication.sync.is_synced,
            draining=self._services.admission.is_draining,
            pending=sum(run.last - run.first + 1 for run in self._replication.quorum.pending()),
            members=self._membership.states(),
            progress=dict(env.store.progress),
            issued=env.store.progress.get(actor or "", 0),
            applied=self._keyspace.merger.applied,
            lag_seconds=self._replication.gossip.lag_seconds,
            storage_error=env.store.error,
            counters=dict(env.counters),
            swarm_time=self._timekeeper.state,
            clock_offset=self._timekeeper.clock_offset,
            held=env.is_held,
            uncollected=env.store.count_history(),
            epoch=env.config.epoch,
            votes=self._consensus.client.is_settled,
        )

    def _set_tick(self) -> None:
        if self._replication.gossip.is_calm:
            self._slow_tick = self._scheduler.later(TICK_WHEN_CALM_EVERY, self._tick)
        else:
            self._slow_tick = None
            self._scheduler.later(GOSSIP_EVERY, self._tick)

    def _tick(self) -> None:
        self._set_tick()
        self._membership.tick()
        self._timekeeper.tick()
        self._keyspace.feed.tick()
        self._forgetting.expiry.tell_watchers()
        if self._env.store.error:
            return
        may_write = not (self._services.admission.is_draining or self._env.is_held)
        self._replication.tick()
        self._keyspace.pruner.tick()
        self._consensus.tick()
        self._services.tick(may_write=may_write)
        self._forgetting.tick(may_write=may_write)
        self._env.store.maintain(self._scheduler.now)
