"""Transactions at the proposer: each is run once, in its turn, on all that a majority holds of its keys.

Why once:

- A copy that comes again in this term finds the first one's promise, by its ticket.
- One that comes in a later term finds its name among the `applied` of the deciders' register. The name stays there
  until the agent's replica has the answer on disk, and from then on that replica does not send it again.
- A copy that was sent for an earlier term is void, since a command names its ballot.

A refusal for a client that will try again leaves early, with the keys as the draft has them: a *preview*. Then a line
of writers can go on from each other within one batch. What is made of a preview counts only in the same term, and a
term ends with any batch that fails. So it is decided together with what it went on from, or not at all.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from functools import partial
from typing import NamedTuple

from swarmctl.model import limits
from swarmctl.model.errors import SwarmError, Unavailable
from swarmctl.model.keys.transaction import TransactionSpec
from swarmctl.model.keys.write import Outcome
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.slot import Record, Slot, as_of
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.protocol.consensus.client import ConsensusClient
from swarmctl.protocol.consensus.proposer import Deposed, Proposer, Term
from swarmctl.protocol.decided.transactions import large_keys
from swarmctl.protocol.decided.transactions.job import CheckFailed, Executor, Job, call_of
from swarmctl.protocol.decided.transactions.turns import PlaceInLine, Turns
from swarmctl.protocol.forgetting.clearing import Clearing
from swarmctl.protocol.keyspace import key_view, op_ids
from swarmctl.protocol.replication.quorum import WriteQuorum
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.runtime.timing import Recent
from swarmctl.protocol.wire.consensus import Applied
from swarmctl.protocol.wire.frames import Failure
from swarmctl.protocol.wire.transaction_commands import Decision, Decisions, Submission, Transact
from swarmctl.protocol.writes.edit import Findings
from swarmctl.protocol.writes.sharded import becomes_plain

_SHORTEST_TURN, _LONGEST_TURN = 0.1, 2.0
_MOST_KEPT = 5
"""One that plain writes keep turning back goes to the end of the line, so that it holds up nobody for long."""
_LONG_LINE = 3
_SHARDED = Decision("sharded")


class _TermTransactions(NamedTuple):
    """All that the proposer knows of transactions besides the register. The next term starts without it."""

    term: Term
    id: int
    turns: Turns
    decisions: Recent[tuple[bytes, int], Promise[Decision]]
    """By ticket."""
    applied: Recent[bytes, Applied]
    """The register's list loses a name as soon as its replica has the answer, and a late copy may yet come."""
    refused_at: Recent[Hashable, float]
    locks: dict[str, Promise[None]]
    """By key, for as long as a transaction is looking at all of it. See `large_keys.py`."""


class _Arrival(NamedTuple):
    state: _TermTransactions
    submission: Submission
    replica: str
    time: float
    is_caught_up: bool
    """Whether the store has the writes that the submission must see."""
    answer: Promise[Decision]
    findings: Findings | None = None
    """If it has locked its key."""


class _MustWait(SwarmError):
    """One of the keys is locked, or is so large that the transaction must lock it."""


class TransactionProposer:
    def __init__(
        self,
        env: Environment,
        quorum: WriteQuorum,
        clearing: Clearing,
        proposer: Proposer,
        consensus: ConsensusClient,
        executor: Executor,
    ) -> None:
        self._env = env
        self._scheduler = env.scheduler
        self._quorum = quorum
        self._clearing = clearing
        self._proposer = proposer
        self._draft = proposer.drafting.store
        self._consensus = consensus
        self._executor = executor
        self._current: _TermTransactions | None = None
        self._confirming: tuple[object, Promise[Outcome]] | None = None
        consensus.serve(Transact, self._on_transact)

    def tick(self) -> None:
        if (state := self._current) and state.term.ended.done:
            self._current = None
        elif state:
            for recent in (state.decisions, state.applied, state.refused_at):
                recent.tick()
            expiry, applied = state.term.clock - limits.OP_ID_SECONDS, state.term.applied
            for name in [name for name, each in applied.items() if each.clock < expiry]:
                del applied[name]

    async def _on_transact(self, term: Term, replica: str, command: Transact, dots: dict[str, Clock]) -> Decisions:
        if (state := self._current) is None or state.term is not term:
            id, turns = self._env.random.getrandbits(62), Turns(self._scheduler, term.ended)
            state = self._current = _TermTransactions(term, id, turns, Recent(), Recent(), Recent(), {})
        arrived, promises = self._scheduler.now, []
        is_caught_up = not dots or await self._consensus.get_first(dots)
        for submission in command.submissions:
            if (promise := state.decisions.get(submission.ticket)) is None:
                state.decisions.put(submission.ticket, promise := self._scheduler.promise())
                self._await_keys(_Arrival(state, submission, replica, arrived, is_caught_up, promise))
            promises.append(promise)
        decisions = [await promise for promise in promises]
        if decisions[0].registers:  # they are whole values, and a late copy of the request can do without
            promises[0].value = decisions[0]._replace(registers=None, preview=None)
            return Decisions(decisions, ())
        decisions = await self._with_copies(command.submissions, decisions)
        is_there = all(it.outcome and self._quorum.is_held_by(replica, *it.outcome[:2]) for it in decisions)
        return Decisions(decisions, None if is_there else self._records_of(command.submissions))

    # A submission waits for its keys, for its turn, and for its batch. Each step calls the next when it is over.

    def _await_keys(self, arrival: _Arrival) -> None:
        for key in arrival.submission.transaction.keys:
            if busy := arrival.state.locks.get(key) or (self._clearing.is_due(key) and self._clearing.finish(key)):
                busy.then(lambda done: _fail(arrival, done.error) if done.error else self._await_keys(arrival))
                return
        self._await_turn(arrival)

    def _await_turn(self, arrival: _Arrival) -> None:
        state, submission = arrival.state, arrival.submission
        if lines := self._lines_of(state, submission.transaction):
            state.turns.wait(_who(submission, lines), lines, submission.wait, partial(self._submit, arrival))
        else:
            self._submit(arrival, None)

    def _submit(self, arrival: _Arrival, place: PlaceInLine | None) -> None:
        job = Job(arrival.submission, arrival.replica, self._scheduler.now - arrival.time, arrival.findings)
        run = partial(self._run_in_turn, arrival, job, place) if place else partial(self._run, arrival, job)
        self._proposer.submit(arrival.state.term, run).then(partial(self._conclude, arrival))

    def _conclude(self, arrival: _Arrival, decided: Promise[Decision]) -> None:
        if decided.error is None:
            arrival.answer.resolve(decided.value)
        elif isinstance(decided.error, _MustWait):
            self._scheduler.spawn(self._decide_again(arrival)).then(
                lambda done: _fail(arrival, done.error) if done.error else None
            )
        else:
            _fail(arrival, decided.error)

    async def _decide_again(self, arrival: _Arrival) -> None:
        """Under a lock of its own if it needs one, or else once the other's is gone."""
        state, key = arrival.state, arrival.submission.transaction.keys[0]
        if key in state.locks or not large_keys.needs_lock(self._env.store, arrival.submission):
            self._await_keys(arrival)
            return
        lock = state.locks[key] = self._scheduler.promise()
        try:
            await self._proposer.submit(state.term, lambda: None)  # so that all that was drafted is in the store
            self._await_turn(arrival._replace(findings=await large_keys.examine(self._env, arrival.submission)))
            await arrival.answer
        finally:
            del state.locks[key]
            lock.resolve(None)

    def _run_in_turn(self, arrival: _Arrival, job: Job, place: PlaceInLine) -> Decision:
        state, submission = arrival.state, arrival.submission
        try:
            decision = self._run(arrival, job)
        except CheckFailed as failure:
            who = _who(submission, place.lines)
            may_keep = place.has_turn and place.refusals < _MOST_KEPT
            kept_for = self._time_to_come_back(arrival, who) if may_keep else 0.0
            state.refused_at.put(who, self._scheduler.now)
            decision = Decision("refused-with-turn" if kept_for else "refused", changed=failure.args[0])
            if kept_for:
                state.turns.keep(place, who, kept_for)
                if submission.turn and (preview := self._with_preview(arrival, place, decision)):
                    arrival.answer.resolve(preview)
                self._keep_batch_open(state, is_anybody_coming=arrival.answer.done)
                return decision
        except SwarmError:
            self._leave(state, place)
            raise
        self._leave(state, place)
        return decision

    def _run(self, arrival: _Arrival, job: Job) -> Decision:
        """On the draft. Its outcome has no copies yet."""
        state = arrival.state
        term, submission, transaction = state.term, job.submission, job.submission.transaction
        if outcome := self._earlier_outcome(state, submission):
            return Decision("made", outcome)
        if not arrival.is_caught_up:
            raise Unavailable(f"{self._env.name} could not get the latest writes to the keys. Nothing was written.")
        if transaction.preview not in (None, state.id) and transaction.checked_keys:
            raise self._executor.refuse(job)  # what it read may never have been decided
        if (write := transaction.lone_write) and becomes_plain(self._draft, write):
            if transaction.preview is not None:  # a plain write could outlast what it went on from
                raise CheckFailed(write.key)
            return _SHARDED
        if job.findings is None:
            is_locked = state.locks and any(key in state.locks for key in transaction.keys)
            if is_locked or large_keys.needs_lock(self._draft, submission):
                raise _MustWait
        results = self._executor.run(term, job)
        counter = self._draft.progress.get(term.actor, 0)
        if transaction.has_effect:
            applied = term.applied[submission.name] = Applied(
                submission.sequence, term.actor, counter, term.clock, results, call_of(submission)
            )
            state.applied.put(submission.name, applied)
        return Decision("made", Outcome(term.actor, counter * transaction.has_effect, False, 0, (), results=results))

    def _earlier_outcome(self, state: _TermTransactions, submission: Submission) -> Outcome | None:
        op_id, op_key = submission.transaction.op_id, submission.transaction.op_key
        applied = state.term.applied.get(submission.name) or state.applied.get(submission.name)
        if applied and applied.sequence >= submission.sequence:
            is_repeat = applied.call != call_of(submission)
            return Outcome(applied.actor, applied.counter, False, 0, (), True, is_repeat, applied.results)
        # The agent's replica may lack the record, if the first call went through another.
        if op_id is not None and (
            made := op_ids.recall(self._proposer.drafting, op_ids.name_of(submission.agent, op_key, op_id))
        ):
            call, results = op_ids.first_call_in(made)
            return Outcome(made.actor, made.counter, False, 0, (), True, call != call_of(submission), results)
        return None

    def _lines_of(self, state: _TermTransactions, transaction: TransactionSpec) -> list[Hashable]:
        """The fields of a map each have a line of their own.

        A write that checks only one field, or nothing, starts no line for its key. But it joins one that is there, or a
        stream of such writes would turn back every attempt of those who wait.
        """
        write = transaction.lone_write
        if write and not (write.conditional or write.key in state.turns):
            return []
        if write and write.change and write.change.fields and key_view.kind_of(self._env.store, write.key) == "map":
            return [(write.key, write.change.fields), *([write.key] if write.key in state.turns else [])]
        joined = [each.key for each in transaction.writes if each.key in state.turns]
        return [*sorted({*transaction.checked_keys, *joined})]

    def _time_to_come_back(self, arrival: _Arrival, who: Hashable) -> float:
        """For how many seconds its turn is kept, if it is refused."""
        submission, refused_at = arrival.submission, arrival.state.refused_at.get(who)
        writes = submission.transaction.writes
        away = submission.transaction.seconds if refused_at is None else arrival.time - refused_at
        # A writer with `if_match` may never come back, so it is kept a turn only once it has shown that it does.
        # Nor does one that has no time left to wait.
        comes_back = submission.turn is not None or (refused_at is not None and away < _LONGEST_TURN)
        if not (comes_back and submission.wait) or any(write.if_absent for write in writes):
            return 0.0
        return min(_SHORTEST_TURN + 2 * max(0.0, away), _LONGEST_TURN)

    def _leave(self, state: _TermTransactions, place: PlaceInLine) -> None:
        state.turns.leave(place)
        self._keep_batch_open(state, is_anybody_coming=True)

    def _keep_batch_open(self, state: _TermTransactions, *, is_anybody_coming: bool) -> None:
        # Never for the whole line: those who come back first would then get turns out of order.
        is_short = 0 < self._proposer.draft.writes < state.turns.waiting
        self._proposer.expect_more(state.term, is_anybody_coming and is_short)

    def _with_preview(self, arrival: _Arrival, place: PlaceInLine, refusal: Decision) -> Decision | None:
        state, draft, keys = arrival.state, self._proposer.draft, arrival.submission.transaction.checked_keys
        if not all(draft.tags(key) <= kinds.PLAIN_REGISTER for key in keys):
            return None
        slots = {key: as_of(draft.get(key, kinds.REGISTER), draft.now) for key in keys}
        if sum(slot.size for slot in slots.values()) > limits.SIBLING_BYTES:
            return None
        registers: dict[str, Slot | None] = {key: slot if slot.versions else None for key, slot in slots.items()}
        is_drafted = any(draft.written(key, kinds.REGISTER) for key in keys)
        preview, is_line_long = state.id if is_drafted else None, state.turns.longest_line(place) >= _LONG_LINE
        return Decision(refusal.verdict, None, None, refusal.changed, registers, preview, is_line_long)

    async def _with_copies(self, submissions: Sequence[Submission], decisions: list[Decision]) -> list[Decision]:
        """Wait until the stores have what was made, as for a plain write."""
        asked = [
            decision.outcome and self._confirm(decision.outcome, each.transaction.w)
            for each, decision in zip(submissions, decisions, strict=True)
        ]
        for number, promise in enumerate(asked):
            if promise and (made := decisions[number].outcome):
                copies = (promise.value if promise.succeeded else await promise)[2:5]
                outcome = Outcome(made.actor, made.counter, *copies, True, made.repeated, made.results)
                decisions[number] = Decision("made", outcome)
        return decisions

    def _confirm(self, made: Outcome, w: QuorumSize | None) -> Promise[Outcome]:
        """The transactions of a batch ask at one instant, and share the answer for its last dot."""
        last = made.counter and max(made.counter, self._env.store.progress.get(made.actor, 0))
        question = (made.actor, last, w, self._scheduler.now)
        if self._confirming is None or self._confirming[0] != question:
            copies = self._env.config.copies_possible(w) if last else 1
            self._confirming = question, self._quorum.confirm(made.actor, last, copies)
        return self._confirming[1]

    def _records_of(self, submissions: Sequence[Submission]) -> list[Record] | None:
        store, transactions = self._env.store, [each.transaction for each in submissions]
        if any(each.tasks or each.leases for each in transactions):
            return None
        keys = dict.fromkeys(key for each in transactions for key in each.keys)
        tags = {key: store.tags(key) - {kinds.LEASE} for key in keys}
        if not all(each <= {kinds.MARKER, kinds.REGISTER} for each in tags.values()):
            return None
        records = [Record(key, tag, store.get(key, tag)) for key in keys for tag in sorted(tags[key])]
        return records if sum(each.slot.size for each in records) <= limits.SIBLING_BYTES else None


def _who(submission: Submission, lines: Collection[Hashable]) -> Hashable:
    return submission.turn or (submission.agent, *lines)


def _fail(arrival: _Arrival, error: SwarmError) -> None:
    if isinstance(error, Deposed):
        arrival.answer.fail(error)
    else:
        arrival.answer.resolve(Decision("failed", failure=Failure.of(error)))
