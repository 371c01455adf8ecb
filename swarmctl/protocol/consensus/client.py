"""Having the deciders do something: find who proposes, send it the command, and go on through a failover."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from functools import reduce
from typing import NamedTuple, TypeVar, cast

from swarmctl.model import limits
from swarmctl.model.errors import OutcomeUnknown, SwarmError, Unavailable
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock, covers, join
from swarmctl.protocol.consensus.acceptor import Acceptor, majority_of
from swarmctl.protocol.consensus.proposer import Deposed, Proposer, Term
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.replication.pull import Pulls
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.runtime.timing import RoundTrip
from swarmctl.protocol.wire.consensus import (
    Ballot,
    Command,
    LeaseClock,
    Propose,
    ProposeReply,
    QuorumCheck,
    QuorumCheckReply,
    Settle,
    Stored,
    TakeOver,
    Voter,
)
from swarmctl.protocol.wire.frames import Failure, checked

_ASK_ALL_AFTER = 0.1
_PROPOSER_IS_GONE_AFTER = 1.0
_MINORITY_AFTER = 2.0
"""With no majority answering for this long, this replica is taken to be on the smaller side."""
_WAIT_WHILE_STARTING = 15.0
_SEND_AGAIN_AFTER = 1.5
_SETTLE_AFTER = 1.0
_CATCH_UP_WITHIN = 5.0
IN_DOUBT_FOR = 20.0
_STORED_AT_ONCE = 16
"""Telling of stored answers takes a commit, so fewer than this wait for the tick."""
_SINGLE_SLOTS = {kinds.MARKER, kinds.REGISTER, kinds.LEASE}

Keys = str | tuple[str, ...] | None
R = TypeVar("R")
C = TypeVar("C", bound=Command)  # type: ignore[type-arg]
_Handler = Callable[[Term, str, Propose], Coroutine[Promise[object], None, object]]


class Route(NamedTuple):
    ballot: Ballot
    dots: dict[str, Clock]


class Sent(NamedTuple):
    route: Route
    sent_at: float


class ConsensusClient:
    def __init__(
        self, env: Environment, membership: Membership, pulls: Pulls, acceptor: Acceptor, proposer: Proposer
    ) -> None:
        self._env = env
        self._scheduler = env.scheduler
        self._membership = membership
        self._pulls = pulls
        self._acceptor = acceptor
        self._proposer = proposer
        self._handlers: dict[type, _Handler] = {}
        self._round_trip = RoundTrip()
        self._last_proposer = ""
        self._dot_reporters: dict[str, Callable[[], Clock]] = {}
        self._stored: dict[bytes, int] = {}
        self._settling: Promise[LeaseClock] | None = None
        self._settled_at = env.scheduler.now
        env.network.serve(QuorumCheck, lambda _, check: QuorumCheckReply(self.voter(), self._dots_of(check.keys)))
        env.network.serve(Propose, lambda peer, propose: env.scheduler.spawn(self._on_propose(peer, propose)))
        env.network.listen(Stored, lambda _, told: self._forget(told.stored))
        self.serve(Settle, self._on_settle)

    def serve(
        self,
        kind: type[C],
        handler: Callable[[Term, str, C, dict[str, Clock]], Coroutine[Promise[object], None, object]],
    ) -> None:
        """The handler runs at the proposer, and gets who sent the command and the dots that it should have first."""
        self._handlers[kind] = lambda term, peer, propose: handler(term, peer, cast(C, propose.command), propose.dots)

    def report_dots(self, name: str, dots: Callable[[], Clock]) -> None:
        """Let commands give `name` in place of a key. They then see the writes that `dots` covers on a majority."""
        self._dot_reporters[name] = dots

    def voter(self) -> Voter | None:
        env, acceptor = self._env, self._acceptor
        if not acceptor.votes:
            return None
        return Voter(env.config.epoch, env.store.state.promised, self._proposer.term is not None, acceptor.undecided)

    @property
    def is_settled(self) -> bool:
        """It votes, and has accepted the register in this epoch."""
        accepted = self._env.store.state.accepted
        return self._acceptor.votes and accepted is not None and accepted.ballot.epoch == self._env.config.epoch

    def tick(self) -> None:
        self._acceptor.tidy()
        if self._stored and (stored := self._take_stored()):
            if self._last_proposer == self._env.name:
                self._forget(stored)
            else:
                self._env.network.send([self._last_proposer], Stored(stored))
        now, is_stuck = self._scheduler.now, self._acceptor.seconds_since_accepting > _SETTLE_AFTER
        is_due = self._acceptor.votes and (not self.is_settled or (is_stuck and self._acceptor.undecided))
        if is_due and (self._settling is None or (self._settling.done and now > self._settled_at + _ASK_ALL_AFTER)):
            self._settled_at, self._settling = now, self._scheduler.spawn(self.settle())

    def note_stored(self, name: bytes, sequence: int) -> None:
        """The answer to a write is in the store, so the deciders need keep it no longer."""
        self._stored[name] = sequence

    async def settle(self, *, raises_tokens: bool = False) -> LeaseClock:
        """Have all that may be decided be so, and get it into this store."""
        clock, sent = await self.decide(Settle(raises_tokens))
        await self.catch_up_with(sent.route)
        return clock

    async def catch_up_with(self, route: Route) -> None:
        if route.ballot.proposer != self._env.name:
            await self._pulls.pull(route.ballot.proposer)

    async def read(self) -> None:
        """Get every decided write into this store, and every plain one that a majority of the deciders has."""

        def pull(name: str) -> Promise[QuorumCheckReply]:
            async def pulled() -> QuorumCheckReply:
                return QuorumCheckReply((await self._pulls.pull(name)).sync_state.voter, {})

            return self._check_quorum(name, None) if name == self._env.name else self._scheduler.spawn(pulled())

        def is_enough(voters: dict[str, Voter]) -> bool:
            are_decided = all(covers(self._env.store.progress, each.undecided) for each in voters.values())
            return len(voters) >= self._majority and (are_decided or self._proposer_among(voters) is not None)

        await self._until_enough(pull, is_enough, self._settle_for_read)

    async def decide(
        self,
        command: Command[R],
        key: Keys = None,
        *,
        route: Route | None = None,
        is_in_doubt: bool = False,
    ) -> tuple[R, Sent]:
        """With `key`, the proposer learns which of its writes a majority holds.

        Raises Unavailable only if nothing was done, or the command `is_harmless_unseen`. Once it was sent, it is sent
        again until the proposer has been silent for `IN_DOUBT_FOR`, or has had the command's `patience` and that long.
        `is_in_doubt` if an earlier life of this replica may have sent it.
        """
        scheduler, began = self._scheduler, self._scheduler.now
        gives_up_at = began + IN_DOUBT_FOR if is_in_doubt else None
        while True:
            try:
                route = route or await self.find(key)
            except Unavailable as error:
                if gives_up_at is None or command.is_harmless_unseen:
                    raise
                if scheduler.now >= gives_up_at:
                    raise unknown_outcome(error) from None
                await scheduler.sleep(_ASK_ALL_AFTER)
                continue
            sent_at, self._last_proposer = scheduler.now, route.ballot.proposer
            timeout = self._round_trip.patience(_SEND_AGAIN_AFTER) + command.value_bytes / limits.MIB
            stored = self._take_stored() if len(self._stored) >= _STORED_AT_ONCE else {}
            propose = Propose(
                route.ballot, command, route.dots, stored, None if gives_up_at is None else timeout * 2 / 3
            )
            gives_up_at = gives_up_at or sent_at + timeout + IN_DOUBT_FOR
            try:
                reply = await self._env.network.ask(route.ballot.proposer, propose, timeout)
            except Unavailable:
                reply = None
            if reply and reply.is_pending:
                gives_up_at = max(gives_up_at, min(scheduler.now, began + command.patience) + IN_DOUBT_FOR)
            if reply is None or reply.is_pending:
                if scheduler.now >= gives_up_at:
                    silence = Unavailable(f"The deciders gave no answer in {IN_DOUBT_FOR:g} s. See `swarmctl status`.")
                    raise silence if command.is_harmless_unseen else unknown_outcome(silence)
                route = None
                await scheduler.sleep(0.01)
                continue
            if reply.failure:
                raise reply.failure.error()
            is_own = route.ballot.proposer == self._env.name
            result = cast(R, reply.result) if is_own else checked(command.answer_decoder(), reply.result, "result")
            return result, Sent(route, sent_at)

    def send_once(self, command: Command[None], route: Route, timeout: float) -> Promise[ProposeReply]:
        """For a command that decides nothing, and is slow to answer."""
        return self._env.network.ask(route.ballot.proposer, Propose(route.ballot, command, {}, {}), timeout)

    def route_again(self, ballot: Ballot, key: Keys) -> Route | None:
        """Without a look, for a command that needs to see only this replica's writes."""
        is_there = ballot.proposer == self._env.name or self._membership.is_responsive(ballot.proposer)
        return Route(ballot, {self._env.name: self._dots_of(key)}) if is_there else None

    async def get_first(self, dots: dict[str, Clock]) -> bool:
        """At the proposer, pull the writes that a command must see. Returns whether they came in time."""
        env, deadline = self._env, self._scheduler.now + _CATCH_UP_WITHIN
        while behind := [name for name, clock in dots.items() if not covers(env.store.progress, clock)]:
            if self._scheduler.now >= deadline or behind[0] not in env.peers:
                return False
            pull = self._pulls.pull(behind[0])
            await self._scheduler.first([pull], _CATCH_UP_WITHIN / 10)
            if not covers(env.store.progress, dots[behind[0]]):
                await self._scheduler.sleep(0.05)
        return True

    @property
    def _majority(self) -> int:
        return majority_of(len(self._env.config.voters))

    async def find(self, key: Keys) -> Route:
        replies = await self._until_enough(
            lambda name: self._check_quorum(name, key),
            lambda voters: self._proposer_among(voters) is not None,
            self._elect,
        )
        ballot = self._proposer_among(self._voters_in(replies))
        assert ballot
        dots = {name: reply.dots for name, reply in replies.items() if reply.voter and reply.dots}
        if own := self._dots_of(key):  # an agent's own writes count too, however few hold them
            dots[self._env.name] = own
        return Route(ballot, dots)

    async def _until_enough(
        self,
        ask: Callable[[str], Promise[QuorumCheckReply]],
        is_enough: Callable[[dict[str, Voter]], bool],
        help_out: Callable[[dict[str, Voter]], Coroutine[Promise[object], None, bool]],
    ) -> dict[str, QuorumCheckReply]:
        """Ask the deciders until their answers are enough, or `help_out` has done what was wanted in another way."""
        scheduler = self._scheduler
        began = majority_at = scheduler.now
        while True:
            due = scheduler.now + self._patience(_ASK_ALL_AFTER) + self._patience(_PROPOSER_IS_GONE_AFTER)
            replies = await self._ask_deciders(ask, is_enough)
            majority_at += max(0.0, scheduler.now - due)  # we were not running, so the silence says nothing
            voters = self._voters_in(replies)
            if is_enough(voters):
                return replies
            if len(replies) >= self._majority:
                majority_at = scheduler.now
            if len(voters) >= self._majority and await help_out(voters):
                return replies
            names = self._env.config.voters
            may_answer = [name for name in names if self._membership.state(name) != "dead"]
            if len(may_answer) < self._majority or scheduler.now - majority_at >= self._patience(_MINORITY_AFTER):
                raise Unavailable(
                    f"{self._env.name} reaches {len(replies)} of the {len(names)} deciders, and this needs a majority. "
                    "Nothing was written. `swarmctl status` shows which are away; plain writes work without them."
                )
            if scheduler.now - began >= _WAIT_WHILE_STARTING:
                raise Unavailable(
                    f"Of the {len(names)} deciders {len(voters)} vote, and no majority of them is in step. "
                    "Nothing was written. `swarmctl status` says why."
                )
            await scheduler.sleep(
                self._env.random.uniform(0, _ASK_ALL_AFTER) if len(voters) < self._majority else 0.002
            )

    async def _ask_deciders(
        self, ask: Callable[[str], Promise[QuorumCheckReply]], is_enough: Callable[[dict[str, Voter]], bool]
    ) -> dict[str, QuorumCheckReply]:
        """Ask the last proposer and the nearest others, and the rest only if that will not do."""
        env, membership = self._env, self._membership
        names = sorted(
            env.config.voters,
            key=lambda name: (
                not membership.is_responsive(name),
                name not in (env.name, self._last_proposer),
                env.server_of(name) != env.server,
            ),
        )
        asked: dict[str, Promise[QuorumCheckReply]] = {}

        def replies() -> dict[str, QuorumCheckReply]:
            return {name: answer.value for name, answer in asked.items() if answer.succeeded}

        def is_over() -> bool:
            voters = self._voters_in(replies())
            if is_enough(voters):
                return True
            # With a majority in, only a live proposer's answer is worth waiting for.
            last = max([each.promised for each in voters.values()], default=Ballot()).proposer
            is_awaited = last not in voters and last in names and membership.is_responsive(last)
            return len(voters) >= self._majority and len(asked) == len(names) and not is_awaited

        waves = ((names[: self._majority], _ASK_ALL_AFTER), (names[self._majority :], _PROPOSER_IS_GONE_AFTER))
        for wave, patience in waves:
            asked.update({name: ask(name) for name in wave})
            if await self._scheduler.until(is_over, asked.values(), self._patience(patience)):
                break
        return replies()

    def _patience(self, at_least: float) -> float:
        return self._round_trip.patience(at_least)

    def _check_quorum(self, name: str, key: Keys) -> Promise[QuorumCheckReply]:
        asked_at, answer = (
            self._scheduler.now,
            self._env.network.ask(name, QuorumCheck(_as_tuple(key)), IN_DOUBT_FOR / 2),
        )
        if name != self._env.name:
            answer.then(
                lambda _: self._round_trip.note(name, self._scheduler.now - asked_at) if answer.succeeded else None
            )
        return answer

    def _voters_in(self, replies: dict[str, QuorumCheckReply]) -> dict[str, Voter]:
        epoch = self._env.config.epoch
        return {name: reply.voter for name, reply in replies.items() if reply.voter and reply.voter.epoch == epoch}

    def _proposer_among(self, voters: dict[str, Voter]) -> Ballot | None:
        """A ballot whose proposer is ready, and beyond which no other can have had a majority when we began to ask."""
        ballot = max([each.promised for each in voters.values() if each.is_proposer], default=None)
        if ballot and sum(each.promised <= ballot for each in voters.values()) >= self._majority:
            return ballot
        return None

    async def _elect(self, voters: dict[str, Voter]) -> bool:
        """All who see the same deciders ask the same one, so that they don't outbid each other."""
        highest = max(each.promised for each in voters.values())
        name = next(name for name in (highest.proposer, *self._env.config.voters) if name in voters)
        election = self._env.network.ask(name, TakeOver(highest), self._patience(_MINORITY_AFTER))
        await self._scheduler.first([election], self._patience(_MINORITY_AFTER))
        self._last_proposer = name
        if not election.succeeded:
            await self._scheduler.sleep(self._env.random.uniform(0, _ASK_ALL_AFTER))
        return False

    async def _settle_for_read(self, _: dict[str, Voter]) -> bool:
        await self.settle()
        return True

    def _dots_of(self, keys: Keys) -> Clock:
        return {} if self._env.store.state.mending else reduce(join, map(self._dots_of_key, _as_tuple(keys)), {})

    def _dots_of_key(self, key: str) -> Clock:
        store = self._env.store
        if reporter := self._dot_reporters.get(key):
            return {actor: min(counter, store.progress.get(actor, 0)) for actor, counter in reporter().items()}
        if not (tags := store.tags(key)) <= _SINGLE_SLOTS:
            return dict(store.progress)
        dots: Clock = {}
        for tag in sorted(tags - {kinds.LEASE}):
            dots = join(dots, {each.actor: each.counter for each in store.get(key, tag).versions})
        # One past a gap in progress was never acknowledged from here, and no pull from here would bring it.
        return {actor: min(counter, store.progress.get(actor, 0)) for actor, counter in dots.items()}

    def _take_stored(self) -> dict[bytes, int]:
        stored, self._stored = self._stored, {}
        return stored

    def _forget(self, stored: dict[bytes, int]) -> None:
        if term := self._proposer.term:
            for name, sequence in stored.items():
                if name in term.applied and term.applied[name].sequence <= sequence:
                    del term.applied[name]

    async def _on_propose(self, peer: str, propose: Propose) -> ProposeReply:
        term = self._proposer.term
        if term is None or term.ballot != propose.ballot:
            raise Deposed(f"{self._env.name} does not propose under that ballot.")
        self._forget(propose.stored)
        try:
            work = self._handlers[type(propose.command)](term, peer, propose)
            if propose.answer_within is None:
                return ProposeReply(None, await work)
            # The first copy timed out. Tell the sender whether that is because the command is waiting its turn.
            result = self._scheduler.spawn(work)
            await self._scheduler.first([result], propose.answer_within)
            return ProposeReply(None, await result) if result.done else ProposeReply(None, None, is_pending=True)
        except Deposed:
            raise
        except SwarmError as error:
            return ProposeReply(Failure.of(error), None)

    async def _on_settle(self, term: Term, _: str, settle: Settle, __: dict[str, Clock]) -> LeaseClock:
        def run() -> None:
            term.must_send = True
            if settle.raises_tokens:
                self._proposer.raise_tokens(term)

        await self._proposer.submit(term, run, is_urgent=True)
        return LeaseClock(term.era, term.clock)


def _as_tuple(keys: Keys) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else keys or ()


def unknown_outcome(cause: SwarmError) -> OutcomeUnknown:
    reason = str(cause).partition(" Nothing was written.")[0]
    return OutcomeUnknown(f"The write may have been made. {reason} It is safe to repeat if it has an `op_id`.")
