"""Transactions at the agent's own replica: have the deciders decide each once, and store what they answer.

The one rule is never to say "nothing was written" of a transaction that an earlier copy may have made. So once it may
have been sent, only the deciders can refuse it: this replica's own reasons, such as a full disk, then give
OutcomeUnknown.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from swarmctl.model.errors import Conflict, OutcomeUnknown, StorageFailed, SwarmError, Unavailable
from swarmctl.model.keys import tasks
from swarmctl.model.keys.transaction import TransactionSpec
from swarmctl.model.keys.write import Outcome, Ticket
from swarmctl.model.slots import kinds
from swarmctl.protocol.consensus.client import ConsensusClient, unknown_outcome
from swarmctl.protocol.consensus.finder import Route
from swarmctl.protocol.decided.transactions.cohort import Cohort
from swarmctl.protocol.forgetting.clearing import Clearing
from swarmctl.protocol.keyspace import key_view, op_ids
from swarmctl.protocol.keyspace.merge import Merger
from swarmctl.protocol.replication.quorum import WriteQuorum
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.runtime.storage import DedupRecord
from swarmctl.protocol.runtime.timing import Recent
from swarmctl.protocol.wire.durability import Durability
from swarmctl.protocol.wire.requests import Attempted, TryTransaction
from swarmctl.protocol.wire.transaction_commands import Decision, Submission, Transact
from swarmctl.protocol.writes.admission import WriteAdmission
from swarmctl.protocol.writes.once import Identity, OnceOnly
from swarmctl.protocol.writes.plain import PlainWrites
from swarmctl.protocol.writes.sharded import becomes_plain

_PATIENCE = 10.0
"""How long one that is not tried again, such as a write with `if_match`, waits in line."""
_MOST_TOGETHER, _LARGEST_TOGETHER = 200, 4096
_ONLY_ADD = ("incr", "append", "add")


class _Refused(Conflict):
    def __init__(self, text: str, answer: _Reply) -> None:
        super().__init__(text)
        self.answer = answer


class _Reply(NamedTuple):
    decision: Decision
    is_stored: bool
    """Whether this store now holds the keys as the proposer's did."""


class TransactionService:
    def __init__(
        self,
        env: Environment,
        admission: WriteAdmission,
        once: OnceOnly,
        plain: PlainWrites,
        merger: Merger,
        clearing: Clearing,
        quorum: WriteQuorum,
        consensus: ConsensusClient,
    ) -> None:
        self._env = env
        self._store = env.store
        self._scheduler = env.scheduler
        self._admission = admission
        self._once = once
        self._plain = plain
        self._merger = merger
        self._clearing = clearing
        self._quorum = quorum
        self._consensus = consensus
        self._turns: Recent[bytes, tuple[Route, set[str]] | None] = Recent()
        """For an attempt whose turn is being kept: its proposer, and the keys whose writes that has pulled."""
        self._cohort = Cohort(env.scheduler)
        self._gathered: list[Submission] = []
        self._gathered_answers: Promise[list[_Reply]] = env.scheduler.promise()

    def tick(self) -> None:
        self._turns.tick()

    def make(
        self,
        agent: str,
        ticket: Ticket,
        transaction: TransactionSpec,
        turn: bytes | None = None,
        wait: float = _PATIENCE,
    ) -> Promise[Outcome]:
        """It fails with Conflict if a check does not hold."""
        self._plain.make_gathered()
        transaction.check_size()
        identity = self._once.identify(agent, ticket, transaction.op_key, transaction.op_id)
        if made := self._once.made(identity):
            return self._scheduler.spawn(self._confirm(transaction, identity, made))
        if under_way := self._once.under_way(identity):
            return under_way
        if not transaction.has_effect:  # it uses up no `op_id`, and a repeat of it does no harm
            identity = self._once.identify(agent, ticket := ticket._replace(lineage=None), kinds.NO_KEY, None)
        self._once.check_memory(identity, ticket, transaction.op_key)
        was_sent = ticket.lineage is not None or self._once.is_in_doubt(identity)
        if not was_sent:
            self._env.config.copies_for(transaction.w)  # refuses one that is not possible
            self._admission.check_open()
            if (write := transaction.lone_write) and transaction.preview is None and becomes_plain(self._store, write):
                return self._make_plain(agent, identity, transaction)
        elif self._store.error:
            raise unknown_outcome(StorageFailed(f"{self._env.name} can't store writes: {self._store.error}"))
        self._once.note_in_doubt(identity)
        submission = Submission(agent, ticket[:2], identity.name, identity.sequence, transaction, turn, wait)
        return self._once.start(identity, self._decide(submission, identity, was_sent))

    async def attempt(self, agent: str, commit: TryTransaction) -> Attempted:
        """As `make`, but a refusal is an answer, with what the next attempt should go on from."""
        try:
            outcome = await self.make(agent, commit.ticket, commit.transaction, commit.turn, commit.patience)
            if (write := commit.transaction.lone_write) and becomes_plain(self._store, write):
                outcome = outcome._replace(results=(None,))  # whatever its client read, there is no total to give
            return Attempted(outcome)
        except _Refused as refusal:
            decision, is_stored = refusal.answer
        if decision.registers:
            slots = {key: [(kinds.REGISTER, slot)] if slot else [] for key, slot in decision.registers.items()}
            return Attempted(None, decision.changed, slots, decision.preview, decision.is_line_long)
        slots, room = {}, key_view.PAGE_BYTES
        for key in commit.transaction.checked_keys if is_stored and commit.turn else ():
            page, more = key_view.page_of(key_view.readable(self._store, key))
            slots |= {} if more else {key: page}
            if (room := room - sum(slot.size for _, slot in page)) <= 0:
                break
        return Attempted(None, decision.changed, slots)

    async def _decide(self, submission: Submission, identity: Identity, was_sent: bool) -> Outcome:
        transaction = submission.transaction
        try:
            answer = await self._ask(submission, was_sent)
        except SwarmError as error:
            if not isinstance(error, OutcomeUnknown):
                self._once.note_not_made(identity)
            raise
        decision = answer.decision
        if decision.verdict != "refused-with-turn":
            self._cohort.leave()
        if decision.outcome:
            await self._keep(transaction, identity, decision.outcome)
            return decision.outcome
        self._once.note_not_made(identity)
        if decision.failure:
            raise decision.failure.error()
        if decision.verdict != "sharded":
            self._env.counters["retries"] += 1
            change = "has changed since it was read. Read it again, or use `update` or `transact`."
            is_taken = any(write.if_absent and write.key == decision.changed for write in transaction.writes)
            raise _Refused(f"{decision.changed!r} {'exists already.' if is_taken else change}", answer)
        self._admission.check_open()
        if not becomes_plain(self._store, write := transaction.writes[0]):
            text = f"{write.key!r} is being sharded or unsharded. Read it again, or use `update`."
            raise _Refused(text, _Reply(decision._replace(changed=write.key), False))
        return await self._make_plain(submission.agent, identity, transaction)

    def _make_plain(self, agent: str, identity: Identity, transaction: TransactionSpec) -> Promise[Outcome]:
        return self._plain.make(
            agent, identity, transaction.writes[0]._replace(op_id=transaction.op_id, w=transaction.w)
        )

    async def _ask(self, submission: Submission, was_sent: bool) -> _Reply:
        """Small ones that can't be refused, and so seldom wait, go together with the others of their quorum check."""
        if not self._turns.get(submission.turn or b"") and (others := self._cohort.come_back()):
            await others
        if was_sent or not _goes_with_others(submission.transaction) or len(self._gathered) >= _MOST_TOGETHER:
            return (await self._send([submission], was_sent))[0]
        if not (number := len(self._gathered)):
            self._consensus.before_next_check(self._send_gathered)
        self._gathered.append(submission)
        return (await self._gathered_answers)[number]

    def _send_gathered(self) -> None:
        submissions, answers = self._gathered, self._gathered_answers
        self._gathered, self._gathered_answers = [], self._scheduler.promise()
        self._scheduler.spawn(self._send(submissions, False)).then(answers.follow)

    async def _send(self, submissions: list[Submission], was_sent: bool) -> list[_Reply]:
        keys = tuple({key: None for each in submissions for key in _keys_to_see(each.transaction)})
        command, turn, route = Transact(submissions), submissions[0].turn or b"", None
        # An attempt in its turn needs no quorum check: the first one's came after the call began, which is all it
        # takes. That is not so for others that travel with it.
        if kept := self._turns.get(turn):
            self._turns.put(turn, None)
            route = kept[0] if len(submissions) == 1 and not was_sent and kept[1].issuperset(keys) else None
        elif command.is_harmless_unseen:
            route = self._consensus.route_by_own_vote(keys)
        (decisions, records), sent = await self._consensus.decide(command, keys, route=route, is_in_doubt=was_sent)
        if turn and decisions[0].verdict == "refused-with-turn":
            self._turns.put(turn, (sent.route._replace(dots={}), set(keys)))
        progress, is_stored = self._store.progress, not (self._store.error or decisions[0].registers)
        if records is not None:
            if is_stored:
                self._merger.take(records)
        elif not all(it.failure or (it.outcome and it.outcome.is_covered_by(progress)) for it in decisions):
            try:
                await self._consensus.catch_up_with(sent.route)
            except (Unavailable, StorageFailed):  # gossip will bring it
                is_stored = False
        return [_Reply(decision, is_stored) for decision in decisions]

    async def _keep(self, transaction: TransactionSpec, identity: Identity, outcome: Outcome) -> None:
        store = self._store
        if not transaction.has_effect or store.error:
            return
        self._env.counters["writes"] += not outcome.repeated
        first = op_ids.FirstCall(b"" if outcome.repeated else identity.call, outcome.results)
        store.remember(identity.name, DedupRecord(identity.sequence, outcome.actor, outcome.counter, first.packed()))
        self._consensus.note_stored(identity.name, identity.sequence)
        for write in transaction.writes:
            if not store.can_read_at_once(write.key):  # or else its span came first, and is on the disk
                self._env.outbox.require(Durability.EVERYTHING)
            if self._clearing.is_due(write.key):
                await self._erase_cleared(write.key, transaction)

    async def _erase_cleared(self, key: str, transaction: TransactionSpec) -> None:
        """Reads show a large delete at once, and listings only when its tombstones are in. So the receipt waits."""
        await self._clearing.finish(key)
        if last := self._store.progress.get(actor := self._store.state.actor or "", 0):
            await self._quorum.confirm(actor, last, self._env.config.copies_possible(transaction.w))

    async def _confirm(self, transaction: TransactionSpec, identity: Identity, made: DedupRecord) -> Outcome:
        self._env.counters["repeats"] += 1
        if self._store.progress.get(made.actor, 0) < made.counter:
            with suppress(Unavailable):
                await self._consensus.read()
        w = self._env.config.copies_possible(transaction.w) if made.counter else 1
        outcome = await self._quorum.confirm(made.actor, made.counter, w)
        first = op_ids.first_call_in(made)
        return outcome._replace(repeated=identity.is_repeat_of(first), results=first.results)


def _goes_with_others(transaction: TransactionSpec) -> bool:
    for write in transaction.writes:
        if write.conditional or write.op in ("shard", "unshard"):
            return False
    is_small = len(transaction.writes) + len(transaction.tasks) <= 10 and transaction.size <= _LARGEST_TOGETHER
    return is_small and not transaction.checks


def _keys_to_see(transaction: TransactionSpec) -> list[str]:
    """Those whose plain writes the proposer must pull first. A write that only adds depends on none."""
    keys = [write.key for write in transaction.writes if write.op not in _ONLY_ADD]
    if not (transaction.checks or transaction.tasks or transaction.leases):
        return keys
    keys += [check.key for check in transaction.checks]
    has_tasks = transaction.tasks or any(use.ending for use in transaction.leases)
    return [*keys, tasks.KEY_PREFIX] if has_tasks else keys
