"""Having the deciders do something: send the proposer a command, and go on through a failover.

Every replica has one of these, decider or not. It is also where a command arrives, if this replica is the proposer.

- A command is sent only once a majority has been found (`finder.py`). So `Unavailable` means that nothing was done.
- It names a ballot, and is void under any other. So a copy that was long on its way can't reach a later proposer.
- Once it was sent, silence says nothing: its batch may have been decided, may yet be by the next proposer, or may be
  gone. So it is sent again, to whoever proposes then, until there is an answer or the outcome is called unknown.
- A resend is harmless. The register lists each write that was made (`RegisterState.applied`) in the very batch that
  makes it, so the next proposer has both or neither. The entry goes when the sender has the answer on its own disk.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import NamedTuple, TypeVar, cast

from swarmctl.model import limits
from swarmctl.model.errors import OutcomeUnknown, SwarmError, Unavailable
from swarmctl.model.slots.clock import Clock, covers, join
from swarmctl.protocol.consensus.acceptor import Acceptor
from swarmctl.protocol.consensus.finder import Keys, NoMajority, ProposerFinder, Route
from swarmctl.protocol.consensus.proposer import Deposed, Proposer, Term
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.replication.pull import Pulls
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.wire.consensus import (
    Command,
    LeaseClock,
    Propose,
    ProposeReply,
    QuorumCheckReply,
    Settle,
    Stored,
    Voter,
)
from swarmctl.protocol.wire.frames import Failure, checked

_TRY_AGAIN_AFTER = 0.1
_SEND_AGAIN_AFTER = 1.5
_SETTLE_AFTER = 1.0
"""A batch that stays undecided for this long has lost its proposer, and a decider has another finish it."""
_CATCH_UP_WITHIN = 5.0
_READ_WHILE_CATCHING_UP = 20.0
IN_DOUBT_FOR = 20.0
"""How long a command that was sent and not answered is sent again, before its outcome is called unknown."""
_STORED_AT_ONCE = 32
"""Telling the proposer which answers we have stored takes a commit. So it waits for the tick, or for this many."""

R = TypeVar("R")
C = TypeVar("C", bound=Command)  # type: ignore[type-arg]
_Handler = Callable[[Term, str, Propose], Coroutine[Promise[object], None, object]]


class Sent(NamedTuple):
    route: Route
    sent_at: float


class ConsensusClient:
    def __init__(
        self, env: Environment, membership: Membership, pulls: Pulls, acceptor: Acceptor, proposer: Proposer
    ) -> None:
        self._env = env
        self._scheduler = env.scheduler
        self._pulls = pulls
        self._acceptor = acceptor
        self._proposer = proposer
        self._handlers: dict[type, _Handler] = {}
        self._finder = ProposerFinder(env, membership, acceptor, proposer)
        self.find, self.before_next_check = self._finder.find, self._finder.before_next_check
        self.route_again, self.route_by_own_vote = self._finder.route_again, self._finder.route_by_own_vote
        self._stored: dict[bytes, int] = {}
        self._settling: Promise[LeaseClock] | None = None
        self._settled_at = env.scheduler.now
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
        self._finder.report_dots(name, dots)

    def voter(self) -> Voter | None:
        return self._finder.voter()

    @property
    def is_settled(self) -> bool:
        """It votes, and has accepted the register in this epoch."""
        accepted = self._env.store.state.accepted
        return self._acceptor.votes and accepted is not None and accepted.ballot.epoch == self._env.config.epoch

    def tick(self) -> None:
        """Tell the proposer which answers are stored, and have a batch finished that was left undecided."""
        self._acceptor.tidy()
        self._tell_stored()
        now, is_stuck = self._scheduler.now, self._acceptor.seconds_since_accepting > _SETTLE_AFTER
        is_due = self._acceptor.votes and (not self.is_settled or (is_stuck and self._acceptor.undecided))
        if is_due and (self._settling is None or (self._settling.done and now > self._settled_at + _TRY_AGAIN_AFTER)):
            self._settled_at, self._settling = now, self._scheduler.spawn(self.settle())

    def note_stored(self, name: bytes, sequence: int) -> None:
        """The answer to a write is in the store, so the deciders need keep it no longer."""
        self._stored[name] = sequence
        if len(self._stored) == _STORED_AT_ONCE:
            self._scheduler.soon(self._tell_stored)

    async def settle(self, *, raises_tokens: bool = False) -> LeaseClock:
        """Have all that may be decided be so, and get it into this store."""
        clock, sent = await self.decide(Settle(raises_tokens))
        await self.catch_up_with(sent.route)
        return clock

    async def catch_up_with(self, route: Route) -> None:
        if route.ballot.proposer != self._env.name:
            await self._pulls.pull(route.ballot.proposer)

    async def read(self) -> None:
        """Get every decided write into this store, and every plain one that a majority of the deciders has.

        A decided batch was accepted by one of any majority, which has it in its store or reports it as undecided. In
        the second case we need the proposer's store. That has all but the batch under way, which another decider may
        have stored and shown already, so we need that one too.
        """

        under_way: dict[str, Promise[QuorumCheckReply]] = {}

        def pull(name: str) -> Promise[QuorumCheckReply]:
            async def pulled() -> QuorumCheckReply:
                return QuorumCheckReply((await self._pulls.pull(name)).sync_state.voter, ())

            if name == self._env.name:
                return self._finder.check_quorum(name, ())
            # One that is slow for its many pages is not lost, and asking again would only add to the work.
            if name not in under_way or under_way[name].done or not self._pulls.is_long_pull_under_way:
                under_way[name] = self._scheduler.spawn(pulled())
            return under_way[name]

        def is_enough(voters: dict[str, Voter]) -> bool:
            ballot = self._finder.proposer_among(voters)
            wanted = [voters[ballot.proposer]] if ballot else voters.values()
            return len(voters) >= self._finder.majority and all(self._has_batch_of(each) for each in wanted)

        deadline = self._scheduler.now + _READ_WHILE_CATCHING_UP
        while self._scheduler.now < deadline:
            pages = self._pulls.pages
            try:
                await self._finder.until_enough(pull, is_enough, self._settle_for_read)
                return
            except NoMajority:
                if self._pulls.pages == pages:  # or else they do answer, and have much to send
                    raise
        raise Unavailable(
            f"{self._env.name} is still catching up with the others. Try again, or read through another replica."
        )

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
                await scheduler.sleep(_TRY_AGAIN_AFTER)
                continue
            sent_at = scheduler.now
            self._finder.note_proposer(route.ballot.proposer)
            timeout = self._finder.patience(_SEND_AGAIN_AFTER) + command.value_bytes / limits.MIB
            propose = Propose(route.ballot, command, route.dots, None if gives_up_at is None else timeout * 2 / 3)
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

    def send_once(self, command: Command[R], route: Route, timeout: float) -> Promise[ProposeReply]:
        """For a command that decides nothing, and is slow to answer."""
        return self._env.network.ask(route.ballot.proposer, Propose(route.ballot, command, {}), timeout)

    async def get_first(self, dots: dict[str, Clock]) -> bool:
        """At the proposer, pull the writes that a command's job must see. Returns whether they came in time."""
        env, deadline = self._env, self._scheduler.now + _CATCH_UP_WITHIN
        while behind := [name for name, clock in dots.items() if not self._will_hold(clock)]:
            if self._scheduler.now >= deadline or behind[0] not in env.peers:
                return False
            pull = self._pulls.pull(behind[0])
            await self._scheduler.first([pull], _CATCH_UP_WITHIN / 10)
            if not self._will_hold(dots[behind[0]]):
                await self._scheduler.sleep(0.05)
        return True

    async def get_before_reading(self, term: Term, dots: dict[str, Clock]) -> bool:
        """The same for a command that reads the store, with no job. An acceptor may have shown the batch under way."""
        is_caught_up = await self.get_first(dots)
        if polling := self._proposer.polling:
            await polling
        if term is not self._proposer.term:
            raise Deposed(f"{self._env.name} no longer proposes.")
        return is_caught_up

    def _will_hold(self, clock: Clock) -> bool:
        """By the time that the next job runs. The batch under way is in the store by then, or else the term is over."""
        progress = self._env.store.progress
        return covers(progress, clock) or bool(
            self._proposer.polling and covers(join(progress, self._acceptor.undecided), clock)
        )

    def _has_batch_of(self, voter: Voter) -> bool:
        return covers(self._env.store.progress, voter.undecided)

    async def _settle_for_read(self, voters: dict[str, Voter]) -> bool:
        if (ballot := self._finder.proposer_among(voters)) and ballot.proposer != self._env.name:
            with suppress(Unavailable):
                await self._pulls.pull(ballot.proposer)  # its batch is most likely decided by now
            if self._has_batch_of(voters[ballot.proposer]):
                return True
        await self.settle()
        return True

    def _tell_stored(self) -> None:
        stored, self._stored = self._stored, {}
        if self._finder.last_proposer == self._env.name:
            self._forget(stored)
        elif stored:
            self._env.network.send([self._finder.last_proposer], Stored(stored))

    def _forget(self, stored: dict[bytes, int]) -> None:
        if stored and (term := self._proposer.term):
            for name, sequence in stored.items():
                if name in term.applied and term.applied[name].sequence <= sequence:
                    del term.applied[name]

    async def _on_propose(self, peer: str, propose: Propose) -> ProposeReply:
        term = self._proposer.term
        if term is None or term.ballot != propose.ballot:
            raise Deposed(f"{self._env.name} does not propose under that ballot.")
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


def unknown_outcome(cause: SwarmError) -> OutcomeUnknown:
    reason = cause.reason if isinstance(cause, NoMajority) else cause
    return OutcomeUnknown(f"The write may have been made. {reason} It is safe to repeat if it has an `op_id`.")
