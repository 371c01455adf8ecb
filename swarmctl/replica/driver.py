"""Running a node on the event loop. All that arrives in one turn of the loop, or during an fsync, shares one commit."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial
from random import Random
from typing import NamedTuple, Protocol, TypeVar, cast

from swarmctl.model.encoding.records import UnknownTag
from swarmctl.model.errors import AccessDenied, ProtocolError, StorageFailed, SwarmError
from swarmctl.model.recording.attempt import Attempt
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.model.swarm.groups import group_of
from swarmctl.model.swarm.scopes import Scope
from swarmctl.model.swarm.status import ReplicaStatus
from swarmctl.protocol.node import Node
from swarmctl.protocol.runtime.outbox import Answered, Outgoing
from swarmctl.protocol.stand_in import StandIn
from swarmctl.protocol.wire.frames import Frame, checked, frame
from swarmctl.protocol.wire.messages import Message
from swarmctl.protocol.wire.queries import ReadKey
from swarmctl.protocol.wire.requests import MakeWrite, Request
from swarmctl.protocol.wire.searches import SEARCH_REQUESTS
from swarmctl.replica.askers import Asker, Narrowed, Share, Waiter
from swarmctl.replica.scopes import ScopeGuard
from swarmctl.replica.settings import Settings
from swarmctl.replica.storage.recovery import STORE_TROUBLE, StoreFile, is_corruption
from swarmctl.replica.storage.store import Store
from swarmctl.replica.storage.syncer import Syncer

T = TypeVar("T")
Framed = tuple[Sequence[str], Message, bytes]

LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5)

_LONGEST_SILENCE = 0.25
"""If the store takes longer to open again, a stand-in answers the peers meanwhile."""

_logger = logging.getLogger(__name__)


class TimeSource(Protocol):
    """The `time` module, but in `swarmctl.testing`. Its monotonic time keeps pace with the event loop's."""

    def monotonic(self) -> float: ...

    def time(self) -> float: ...


class Hooks(NamedTuple):
    """What a driver calls in the rest of the process. It calls none of them while it is being made."""

    send: Callable[[list[Framed]], None]
    observe: Callable[[Attempt], None]
    on_new_node: Callable[[], None]
    each_second: Callable[[], None]
    """It shares the node's timer, because waking up is most of what an idle replica costs."""
    on_fatal: Callable[[SwarmError], None]
    search: Callable[[Asker, str | None, Scope | None, Request[object]], None]


class Driver:
    def __init__(
        self,
        name: str,
        settings: Settings,
        file: StoreFile,
        random: Random,
        hooks: Hooks,
        clock: TimeSource = time,
    ) -> None:
        self._clock = clock
        self._name = name
        self._config, self._is_held = settings.config, settings.held
        self._file = file
        self._random = random
        self._hooks = hooks
        self._loop = asyncio.get_running_loop()
        self._askers: dict[Asker, float | None] = {}  # for a single write, when it came
        self._flush_is_set = self._is_flush_put_off = False
        self._is_running = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._next_second = self._clock.monotonic()
        self.shares: defaultdict[str | None, Share] = defaultdict(Share)
        """By agent."""
        self._scope_guard = ScopeGuard()
        self._syncer = Syncer(file.sync, self.recover)
        self.write_latency = [0] * (len(LATENCY_BUCKETS) + 1)
        """How many writes took up to each of LATENCY_BUCKETS and more than the one before; then the rest."""
        self.write_seconds = 0.0
        self._stand_in: StandIn | None = None
        self._reopening: asyncio.Task[None] | None = None
        self._deferred: list[Callable[[], None]] = []
        """What came for the node while there was none."""
        self.store, self.node = self._open(file.open())

    @property
    def _front(self) -> Node | StandIn:
        return self._stand_in or self.node

    @property
    def is_reopening(self) -> bool:
        """If so, another thread has the store's file."""
        return self._stand_in is not None

    @property
    def has_open_requests(self) -> bool:
        return bool(self._askers)

    async def reopened(self) -> None:
        while self._stand_in and self._reopening:
            await asyncio.shield(self._reopening)

    def describe(self) -> ReplicaStatus:
        try:
            return self._front.describe()
        except STORE_TROUBLE as trouble:
            self.recover(trouble)
            return self._front.describe()

    @property
    def refusals(self) -> dict[str, int]:
        return {agent: self._scope_guard.refusals[agent] for agent in self._config.by_name[self._name].agents}

    def start(self) -> None:
        self._is_running = True
        self._guarded(lambda: setattr(self, "node", self._new_node(self.store)))  # its timers count from now
        self._wake()

    def stop(self) -> None:
        """Tell the peers that this replica has left, and leave the store tidy."""
        self._syncer.finish()
        self.node.set_time(self._clock.monotonic(), self._clock.time())
        self.node.leave()
        self._flush()
        self._syncer.finish()
        self._is_running = False
        try:
            self.store.close()
        except STORE_TROUBLE as trouble:
            _logger.warning("the journal stays as it is, to be indexed at the next start: %s", trouble)

    def receive(self, peer: str, raw: Frame) -> None:
        """Raises ProtocolError if the peer is at fault."""
        try:
            message = checked(Message.decoded, raw, "message")
        except UnknownTag:
            return
        self._wake()
        try:
            (self._stand_in or self.node).receive(peer, message)
        except ProtocolError:
            raise
        except Exception as trouble:
            self.recover(trouble)

    def request(self, asker: Asker, agent: str | None, request: Request[object], *, as_deputy: bool = False) -> None:
        scope = None
        if (scopes := self._config.scopes) and agent and not as_deputy and (scope := scopes.get(group_of(agent))):
            try:
                narrowing = self._scope_guard.check(agent, scope, request)
            except AccessDenied as refusal:
                self._loop.call_soon(asker.answer, refusal, None)
                return
            if narrowing:
                asker = Narrowed(asker, partial(narrowing, scope), partial(self.request, asker, agent))
        if type(request) in SEARCH_REQUESTS:
            self._hooks.search(asker, agent, scope, request)
            return
        if self._stand_in:
            self._deferred.append(partial(self.request, asker, agent, request, as_deputy=True))
            return
        self.node.set_time(now := self._clock.monotonic(), self._clock.time())
        self._askers[asker] = now if type(request) is MakeWrite else None
        try:
            if type(request) is not ReadKey or (page := self.node.read_at_once(request)) is None:
                if not self._flush_is_set:
                    self._set_flush()
                self.node.request(asker, agent, request)
                return
        except Exception as trouble:
            self.recover(trouble)
        else:
            del self._askers[asker]
            asker.answer(None, page)

    def is_ready_for_read(self, r: QuorumSize | None) -> bool:
        """If so, the store holds all that a read with this `r` must see, and its time is the present."""
        if self._stand_in:
            return False
        self.node.set_time(self._clock.monotonic(), self._clock.time())
        return self.node.is_ready_for_read(r)

    async def ask(self, request: Request[T]) -> T:
        """As the operator would, for the process's own work. Each reply must be one that the node does not reuse."""
        self.request(waiter := Waiter(), None, request)
        return cast(T, await waiter.reply)

    def link_down(self, peer: str) -> None:
        self._wake()
        self._guarded(lambda: self._front.link_down(peer))

    def reconfigure(self, settings: Settings) -> None:
        self._config, self._is_held = settings.config, settings.held
        if self._stand_in:  # the next node starts with them
            return
        self._wake()
        self.node.hold(settings.held)
        self._guarded(lambda: self.node.reconfigure(settings.config))

    def check_untouched(self) -> None:
        if not self._stand_in:
            self._guarded(self.store.end_snapshot)
        if not self._stand_in:
            self._guarded(self._file.check_untouched)

    def tend_store(self) -> None:
        """Each second: notice what others did to the file, and take writes again if there is room now."""
        if self._stand_in or not self.store.error:
            self.check_untouched()
        else:
            try:
                self._file.check_room(self.store.room_needed)
                self.store.try_writing()
            except STORE_TROUBLE as trouble:
                if is_corruption(trouble):
                    self.recover(trouble)
                return
            _logger.info("the store takes writes again")
            self.check_untouched()
            self._wake()

    def recover(self, trouble: Exception) -> None:
        if not isinstance(trouble, STORE_TROUBLE):
            _logger.error("starting afresh from the store, after a fault in swarmctl", exc_info=trouble)
        self._syncer.finish()
        if self._stand_in:
            return
        executor = futures.ThreadPoolExecutor(1)
        opening = executor.submit(self._file.open, trouble)
        executor.shutdown(wait=False)
        if futures.wait([opening], _LONGEST_SILENCE).done:
            self._take_over(opening)
            return
        self._stand_in = StandIn(self._name, self._config, self.store, Random(), self._clock.monotonic())
        self._reopening = self._loop.create_task(self._take_over_later(opening))
        self._wake()

    async def _take_over_later(self, opening: futures.Future[Store]) -> None:
        await asyncio.to_thread(futures.wait, [opening])
        self._stand_in = None
        self._take_over(opening)
        deferred, self._deferred = self._deferred, []
        for request in deferred if self._is_running else ():
            request()

    def _take_over(self, opening: futures.Future[Store]) -> None:
        old = self.node
        try:
            self.store, self.node = self._open(opening.result())
        except SwarmError as error:
            self._is_running = False
            self._hooks.on_fatal(error)
            return
        if self.store.error:
            _logger.error("refusing writes: %s", self.store.error)
        self.node.succeed(old)
        askers, self._askers = self._askers, {}
        for asker in askers:
            asker.abandon()
        self._hooks.on_new_node()
        self._wake()

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as trouble:
            self.recover(trouble)

    def _open(self, store: Store) -> tuple[Store, Node]:
        for _ in range(3):
            try:
                return store, self._new_node(store)
            except STORE_TROUBLE as further:
                store, trouble = self._file.open(further), further
        raise StorageFailed(f"{self._file.path} can't be read: {trouble}. Check its disk.")

    def _new_node(self, store: Store) -> Node:
        now, wall = self._clock.monotonic(), self._clock.time()
        node = Node(self._name, self._config, store, self._random, now, wall, self._hooks.observe, _logger.info)
        node.hold(self._is_held)
        return node

    def _wake(self) -> None:
        (self._stand_in or self.node).set_time(self._clock.monotonic(), self._clock.time())
        if not self._flush_is_set:
            self._set_flush()

    def _set_flush(self) -> None:
        self._flush_is_set = True
        self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        """At the node's time, which whatever asked for this flush has just set."""
        self._flush_is_set = False
        if not self._is_running:
            return
        front = self._stand_in or self.node
        try:
            if not self._stand_in and (confirmed := self.node.confirmed_replies()):
                self._answer(confirmed)
            if self._syncer.is_busy:
                return
            before_sync, after_sync, replies = front.flush()
            if before_sync:
                self._hooks.send(_framed(before_sync))
            framed = _framed(after_sync) if after_sync else []
        except Exception as trouble:
            self.recover(trouble)
            return
        if self._stand_in or not self.store.needs_sync:
            self._release(framed, replies)
        else:
            is_shared = self._config.by_name[self._name].is_shared
            self._syncer.start(partial(self._release, framed, replies), has_other_work=is_shared)
            self._is_flush_put_off = self._syncer.is_busy

    def _release(self, framed: list[Framed], replies: list[Answered]) -> None:
        """What waited for the disk."""
        if not self._stand_in:
            self.node.note_sync()
        if self._is_flush_put_off:
            self._is_flush_put_off = False
            self._wake()
        if framed:
            self._hooks.send(framed)
        if replies:
            self._answer(replies)
        if (due := min((self._stand_in or self.node).next_due, self._next_second + 1)) < self._timer_due:
            if self._timer:
                self._timer.cancel()
            # uvloop rounds to milliseconds, and a timer that fired early would find nothing due.
            now = self._clock.monotonic()
            self._timer = self._loop.call_later(due - now + 0.001 if due > now else 0, self._on_timer)
            self._timer_due = due

    def _answer(self, replies: list[Answered]) -> None:
        now = self._clock.monotonic()
        for token, error, result in replies:
            started = self._askers.pop(asker := cast(Asker, token), None)
            asker.answer(error, result)
            if started is not None and error is None:
                self.write_seconds += now - started
                self.write_latency[bisect_left(LATENCY_BUCKETS, now - started)] += 1

    def _on_timer(self) -> None:
        self._timer, self._timer_due = None, math.inf
        self._front.set_time(self._clock.monotonic(), self._clock.time())
        self._flush()
        if self._is_running and (now := self._clock.monotonic()) >= self._next_second:
            self._next_second = now + 0.95
            self._hooks.each_second()


def _framed(messages: Sequence[Outgoing]) -> list[Framed]:
    return [(peers, message, frame(message)) for peers, message in messages]
