"""Getting batches decided. Any decider can take over as the proposer, and stays it until another does.

Its time under one ballot is a *term*. Other parts submit *jobs*, which read and write a *draft* on top of the store.
The draft's slots become a batch, and the jobs' results come out when a majority has accepted that.

- A new proposer first has a majority promise its ballot, and has the greatest batch that they report accepted again.
  Any batch that was decided is that one or in its base, since two majorities overlap. One that only a minority had
  accepted is so either finished or dropped for good, and before any new job runs.
- One batch is under way at a time, and one that fails ends the term. So each job sees all the jobs before it, and no
  result that is given out rests on a batch that was dropped.
- It votes first itself, and that vote's commit also holds `state.proposed`. So after a crash it knows the last dot that
  it sent out. Unless that was decided it takes a new actor, and no dot ever names two values.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar, cast

from swarmctl.model import limits
from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.encoding.records import decode_as
from swarmctl.model.errors import SwarmError, Unavailable
from swarmctl.model.recording.attempt import Attempt
from swarmctl.model.slots.clock import Clock, actor_name, covers, is_proposers, is_provisional, join
from swarmctl.model.slots.rows import NO_ROWS, Bundle, row_of
from swarmctl.model.swarm.status import CLOCK_TOLERANCE
from swarmctl.protocol.consensus.acceptor import Acceptor, majority_of, order, two_are_a_majority
from swarmctl.protocol.consensus.recovery import VOTE_LIFETIME
from swarmctl.protocol.keyspace.collected import Collected
from swarmctl.protocol.keyspace.draft import Draft, DraftAuthor, Savepoint
from swarmctl.protocol.keyspace.sharded_slots import add_companions
from swarmctl.protocol.replication.pull import Pulls
from swarmctl.protocol.replication.quorum import WriteQuorum
from swarmctl.protocol.runtime.environment import EditEnvironment, Environment
from swarmctl.protocol.runtime.scheduler import Promise, Scheduler, Timer, detached
from swarmctl.protocol.wire.consensus import (
    Accept,
    Accepted,
    AcceptorState,
    Applied,
    Ballot,
    Decided,
    Prepare,
    RegisterState,
    SlotBatch,
    TakeOver,
    Vote,
)
from swarmctl.protocol.wire.messages import Question

_BATCH_BYTES = limits.MIB
_BATCH_JOBS = 250
_NEXT_JOB_WITHIN, _LONGEST_OPEN = 0.005, 0.03
"""How long a batch waits for the next of a line of `update`s, and for all of them."""
_ASK_AGAIN_AFTER = 0.15
_ELECTION_TIMEOUT = 1.5
_ANNOUNCE_AFTER = 0.005
"""How long `Decided` waits, if the acceptors can tell by themselves. Under load the next batch's base says it."""

T = TypeVar("T")
V = TypeVar("V", Vote, AcceptorState)


class Deposed(Unavailable):
    """The ballot is over. What was under way may have been decided or not."""


class _Job(NamedTuple):
    run: Callable[[], object]
    result: Promise[object]


_Done = tuple[_Job, SwarmError | None, object]


@dataclass(eq=False)
class Term:
    """What a proposer knows under one ballot. A batch that fails ends the term, so jobs change it directly."""

    ballot: Ballot
    actor: str
    """Whose dots its batches have."""
    number: int
    """Of the last batch."""
    base: Clock
    """The last dots of all batches so far, less those that every replica has."""
    era: int
    token: int
    applied: dict[bytes, Applied]
    clock_offset: float
    scheduler: Scheduler
    ended: Promise[None]
    urgent: deque[_Job] = field(default_factory=deque)
    jobs: deque[_Job] = field(default_factory=deque)
    is_busy: bool = False
    must_send: bool = False
    """Have the next batch accepted even if it has no slots."""
    open_until: float = 0.0
    next_job: Promise[None] | None = None

    @property
    def clock(self) -> float:
        """The register's own, on which leases run."""
        return self.scheduler.now + self.clock_offset


class Proposer:
    def __init__(
        self, env: Environment, pulls: Pulls, quorum: WriteQuorum, collected: Collected, acceptor: Acceptor
    ) -> None:
        self._env = env
        self._scheduler = env.scheduler
        self._state = env.store.state
        self._pulls = pulls
        self._quorum = quorum
        self._acceptor = acceptor
        self._term: Term | None = None
        self._election: Promise[None] | None = None
        self._announcement: Timer | None = None
        self._attempts: list[Attempt] = []
        self.polling: Promise[None] | None = None
        """While a batch is under way. It is resolved when that is in the store, or has failed."""
        self.draft = Draft(env.store)
        self.drafting = EditEnvironment(
            env.name, env.config, self.draft, env.outbox, env.random, self._attempts.append, time=env.time
        )
        """Where jobs read and write."""
        self.author = DraftAuthor(self.drafting, None, collected, None, env.scheduler.sleep)
        if env.store.provenance != "unbroken":
            self._state.proposed = {}
        env.network.serve(TakeOver, lambda _, asked: self._take_over(asked.beyond))

    @property
    def term(self) -> Term | None:
        if self._term and not (self._acceptor.votes and self._state.promised == self._term.ballot and self._is_current):
            self._end(self._term)
        return self._term

    @property
    def _is_current(self) -> bool:
        return self._state.promised.epoch == self._env.config.epoch

    def submit(self, term: Term, run: Callable[[], T], *, is_urgent: bool = False) -> Promise[T]:
        """Have `run` write to the draft. What it returns or raises comes out once its batch is decided."""
        result: Promise[object] = self._scheduler.promise()
        if term is not self.term:
            result.fail(self._deposed())
        else:
            (term.urgent if is_urgent else term.jobs).append(_Job(run, result))
            if term.next_job:
                term.next_job.resolve(None)
            if not term.is_busy:
                term.is_busy = True
                self._scheduler.soon(lambda: self._scheduler.spawn(self._work(term)))  # later jobs can join the batch
        return cast("Promise[T]", result)

    def savepoint(self) -> tuple[Savepoint, int, float]:
        """For a job that may fail halfway."""
        return self.draft.savepoint(), len(self._attempts), self.drafting.counters["chained_writes"]

    def roll_back(self, savepoint: tuple[Savepoint, int, float]) -> None:
        """The draft and the contention log are then as they were."""
        drafted, observed, self.drafting.counters["chained_writes"] = savepoint
        self.draft.roll_back(drafted)
        del self._attempts[observed:]

    def expect_more(self, term: Term, is_expected: bool) -> None:
        """From a job: whether another is about to follow it, which the batch should wait for."""
        term.open_until = self._scheduler.now + _NEXT_JOB_WITHIN if is_expected else 0.0

    def raise_tokens(self, term: Term) -> None:
        term.token = self._past_any_token(term.token)

    def _past_any_token(self, last_known: int) -> int:
        """No swarm grants a lease each microsecond, so the time in those is past every token so far."""
        return max(last_known, int(self._env.time.latest * 1e6))

    def _take_over(self, beyond: Ballot) -> Promise[None] | None:
        if (term := self.term) and term.ballot >= beyond:
            return None
        if self._election is None or self._election.done:
            self._election = self._scheduler.spawn(self._get_elected(max(beyond, self._state.promised)))
        return self._election

    async def _get_elected(self, beyond: Ballot) -> None:
        env, config = self._env, self._env.config
        if self._term:
            self._end(self._term)
        ballot = Ballot(config.epoch, beyond.round + 1, env.name, env.random.getrandbits(32))
        promises = await self._poll(ballot, lambda *_: Prepare(ballot, self._state.serial), _ELECTION_TIMEOUT)
        source = max(promises, key=lambda name: (order(promises[name].accepted), name == env.name))
        latest = promises[source].accepted
        is_forced = latest is not None and latest.ballot.epoch < config.forced_epoch
        # If a majority of that batch's own deciders were not heard, they may have decided a later one without us.
        if latest and not is_forced and len({*latest.deciders} - {*promises}) >= majority_of(len(latest.deciders)):
            # `up` changes them one at a time. So if none of us has a batch of the epochs between, disks were put back.
            is_forced = len(promises) == len(config.deciders) and latest.ballot.epoch < config.epoch - 1
            if not is_forced:
                raise Unavailable("The deciders were changed too far at once. Run `swarmctl up`.")
        if latest is None:
            batch = SlotBatch(0, {}, {}, NO_ROWS, pack(RegisterState(env.random.getrandbits(62) + 1, 0, {})))
            clock = self._acceptor.seconds_since_accepting
        else:
            batch = latest.batch
            # Each who holds this batch has run its clock on since. A clock that came with an older one may be ahead.
            clock = max(
                m.accepted.clock for m in promises.values() if m.accepted and order(m.accepted) == order(latest)
            )
        register = decode_as(RegisterState, unpack(batch.state))
        if is_forced or any(each.may_have_forgotten for each in promises.values()):
            # Tokens may have been granted that the register does not know of. They are raised in this very batch,
            # because accepting it clears `may_have_forgotten`, and the next proposer would see no reason to.
            register = register._replace(token=self._past_any_token(register.token))
            batch = batch._replace(state=pack(register))
        clock_offset = clock - self._scheduler.now
        self._acceptor.learn(batch.base)
        if not covers(env.store.progress, batch.base):
            await self._pulls.pull(source)
        await self._get_accepted(Accepted(ballot, batch, config.deciders, self._scheduler.now + clock_offset))

        era, token, applied = register
        proposed = self._state.proposed
        actor = next(iter(proposed), None)
        if actor is None or not covers(env.store.progress, proposed) or not self._may_go_on_as(actor):
            actor = actor_name(env.name, env.random.getrandbits(48), provisional=not env.time.is_sure, proposes=True)
            self._state.proposed_time = 0.0
        base, ended = join(batch.base, batch.last), cast(Promise[None], self._scheduler.promise())
        self._term = Term(ballot, actor, batch.number, base, era, token, applied, clock_offset, self._scheduler, ended)
        env.counters["takeovers"] += 1
        env.report(f"proposing, in epoch {ballot.epoch} and round {ballot.round}")

    def _may_go_on_as(self, actor: str) -> bool:
        """As for any actor, its times must never decrease, and its name must say whether they can be trusted."""
        time = self._env.time
        has_stepped_back = self._state.proposed_time > time.now + CLOCK_TOLERANCE
        return is_proposers(actor) and is_provisional(actor) != time.is_sure and not has_stepped_back

    async def _work(self, term: Term) -> None:
        done: list[_Done] = []
        try:
            while (term.urgent or term.jobs) and term is self.term:
                done = []
                await self._fill_draft(term, done)
                await self._send_draft(term)
                for attempt in self._attempts:
                    self._env.observe(attempt)
                self._env.counters["chained_writes"] += self.drafting.counters["chained_writes"]
                for job, error, result in done:
                    job.result.fail(error) if error else job.result.resolve(result)
        except SwarmError:
            self._end(term)
            for job, _, _ in done:
                job.result.fail(self._deposed())
        term.is_busy = False

    async def _fill_draft(self, term: Term, done: list[_Done]) -> None:
        scheduler, closes_at = self._scheduler, self._scheduler.now + _LONGEST_OPEN
        self.drafting.config = self._env.config
        self.drafting.counters.clear()
        self._attempts.clear()
        if not (self._may_go_on_as(term.actor) or is_provisional(term.actor)):
            raise self._deposed()  # the next term takes a new actor
        self.draft.start(term.actor, self._state.proposed_time)
        while len(done) < _BATCH_JOBS and self.draft.size < _BATCH_BYTES:
            if term.urgent or term.jobs:
                closes_at = 0.0 if term.urgent else closes_at
                job = (term.urgent or term.jobs).popleft()
                try:
                    done.append((job, None, job.run()))
                except SwarmError as error:
                    done.append((job, detached(error), None))
                continue
            if (left := min(term.open_until, closes_at) - scheduler.now) <= 0:
                return
            term.next_job = scheduler.promise()
            await scheduler.first([term.next_job], left + 1e-6)
            if term is not self.term:
                raise self._deposed()
            if not self.draft.resume():
                return

    async def _send_draft(self, term: Term) -> None:
        records = add_companions(self.drafting.store, self.draft.records())
        if not (records or term.must_send):
            return
        last = {term.actor: self.draft.progress[term.actor]} if records else {}
        if last:
            self._state.proposed, self._state.proposed_time = last, self.draft.state.last_time
        term.number, term.must_send = term.number + 1, False
        bundle = Bundle.of([row_of(*record) for record in records])
        batch = SlotBatch(term.number, term.base, last, bundle, pack(RegisterState(term.era, term.token, term.applied)))
        polling = self.polling = self._scheduler.promise()
        try:
            await self._get_accepted(accepted := Accepted(term.ballot, batch, self._env.config.deciders, term.clock))
        finally:
            self.polling = None if self.polling is polling else self.polling
            polling.resolve(None)
        if last:
            self._quorum.expect_acks(accepted.deciders, term.actor, last[term.actor])
        everywhere = self._state.collected  # every replica has these, and one that loses them pulls before it votes
        term.base = {actor: n for actor, n in join(term.base, last).items() if n > everywhere.get(actor, 0)}

    async def _get_accepted(self, accepted: Accepted) -> None:
        if self._announcement:
            self._announcement.cancel()
        size = len(accepted.batch.bundle.packed)
        state, stamp = self._state, self._scheduler.now

        def accept(name: str, has_voted: bool) -> Accept:
            return Accept(accepted, state.serial, stamp, state.serials_seen.get(name, 0) if has_voted else 0)

        await self._poll(accepted.ballot, accept, VOTE_LIFETIME, size)
        if last := accepted.batch.last:
            self._acceptor.learn(last)
            others = [name for name in accepted.deciders if name != self._env.name]
            delay = _ANNOUNCE_AFTER if two_are_a_majority(accepted.deciders) else 0.0
            self._announcement = self._scheduler.later(delay, lambda: self._env.network.send(others, Decided(last)))
        if self._state.promised != accepted.ballot:
            raise self._deposed()

    async def _poll(
        self, ballot: Ballot, question: Callable[[str, bool], Question[V]], timeout: float, size: int = 0
    ) -> dict[str, V]:
        """The answers of a majority in favour, this decider first among them. Raises if there is none in time.

        `question` gets whom it is for, and whether this decider has voted.
        """
        env, scheduler = self._env, self._scheduler
        deadline, pause = scheduler.now + timeout, _ASK_AGAIN_AFTER + size / limits.MIB / 2
        deciders, changed = env.config.deciders, cast("Promise[None]", scheduler.promise())
        favourable: dict[str, V] = {}
        is_outbid = False

        def count(name: str, answer: Promise[V]) -> None:
            nonlocal is_outbid
            if answer.succeeded:
                vote = answer.value.vote if isinstance(answer.value, AcceptorState) else answer.value
                self._acceptor.note_serial(name, vote.serial)
                is_outbid |= vote.promised != ballot
                if vote.promised == ballot:
                    favourable[name] = answer.value
                if is_outbid or len(favourable) >= majority_of(len(deciders)):
                    changed.resolve(None)

        own = env.network.ask(env.name, question(env.name, False), timeout)
        await own
        count(env.name, own)
        while len(favourable) < majority_of(len(deciders)):
            if is_outbid or self._state.promised != ballot or not self._is_current or scheduler.now >= deadline:
                raise self._deposed()
            for name in deciders:
                if name not in favourable:
                    answer = env.network.ask(name, question(name, env.name in favourable), deadline - scheduler.now)
                    answer.then(partial(count, name))
            await scheduler.first([changed], pause)
            pause = min(2 * pause, max(pause, 1.0))
        if scheduler.now > deadline or env.name not in favourable:
            raise self._deposed()
        return dict(favourable)

    def _end(self, term: Term) -> None:
        if term is self._term:
            self._term = None
        term.ended.resolve(None)
        for job in (*term.urgent, *term.jobs):
            job.result.fail(self._deposed())

    def _deposed(self) -> Deposed:
        return Deposed(f"{self._env.name} no longer has a majority of the deciders behind it.")
