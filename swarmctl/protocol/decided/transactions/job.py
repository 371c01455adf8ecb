"""What one transaction does to the proposer's draft: all of it, or nothing.

The order is what makes it whole. Leases and checks only read. The writes may fail halfway, so they are made under a
savepoint. Tasks and the ends of leases come last, because they also change what the proposer keeps in memory, which no
savepoint could take back; by then nothing can fail.
"""

from __future__ import annotations

from typing import NamedTuple

from swarmctl.model.errors import Conflict, InvalidInput, NotShardable, SwarmError, Unavailable
from swarmctl.model.keys.sharding import COMMUTING
from swarmctl.model.keys.transaction import KeyCheck
from swarmctl.model.keys.write import Results, Write
from swarmctl.model.slots.clock import covers
from swarmctl.protocol.consensus.proposer import Proposer, Term
from swarmctl.protocol.decided.leases.proposer import LeaseProposer
from swarmctl.protocol.decided.queues.proposer import QueueProposer
from swarmctl.protocol.decided.transactions import bounded, conditions
from swarmctl.protocol.keyspace import key_view, op_ids
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.wire.lease_commands import EndLease
from swarmctl.protocol.wire.transaction_commands import Submission
from swarmctl.protocol.writes.edit import Edit, Findings
from swarmctl.protocol.writes.edits import Edits


class CheckFailed(Conflict):
    """Its one argument is the key."""


class Job(NamedTuple):
    submission: Submission
    replica: str
    """The agent's."""
    waited: float
    findings: Findings | None


class Executor:
    def __init__(
        self, membership: Membership, proposer: Proposer, leases: LeaseProposer, queues: QueueProposer
    ) -> None:
        self._proposer = proposer
        self._draft = proposer.drafting.store
        self._leases = leases
        self._queues = queues
        self._edits = Edits(proposer.drafting, proposer.author, membership)

    def run(self, term: Term, job: Job) -> Results:
        agent, transaction = job.submission.agent, job.submission.transaction
        if transaction.leases and len({use.resource for use in transaction.leases}) < len(transaction.leases):
            raise InvalidInput("The transaction names one lease twice. Name it once.")
        for use in transaction.leases:
            self._leases.table(term).held(agent, use.resource, use.id)
        if transaction.checked_keys:
            self._check(job)
        # A deposed proposer may hold part of a later batch. Only a vote shows that several keys were so at one instant.
        term.must_send |= not transaction.op_key
        results: Results = ()
        savepoint = self._proposer.savepoint()
        try:
            for write in transaction.writes:
                results += self._write(term, job, write)
        except SwarmError:
            self._proposer.roll_back(savepoint)
            raise
        for queue, task in transaction.tasks:
            self._queues.put(agent, queue, task)
        for resource, lease_id, ending in transaction.leases:
            if ending:
                self._leases.table(term).end(EndLease(agent, resource, lease_id, ending), job.replica)
        if transaction.op_id is not None and transaction.has_effect:
            name = op_ids.name_of(agent, transaction.op_key, transaction.op_id)
            first = op_ids.FirstCall(call_of(job.submission), results)
            op_ids.record(self._proposer.drafting, self._proposer.author, agent, name, first)
        return results

    def refuse(self, job: Job) -> CheckFailed:
        """Without a look at its keys."""
        return self._refusal(
            job, *conditions.checks_of(self._draft, job.submission.transaction, job.submission.agent)[0]
        )

    def _refusal(self, job: Job, check: KeyCheck, write: Write | None) -> CheckFailed:
        if not (write and write.if_absent):  # that is no retry: whoever loses is done
            failed = write or Write("check", check.key, seconds=job.submission.transaction.seconds)
            self._edits.observer.retry(_edit(job, failed))
        return CheckFailed(check.key)

    def _check(self, job: Job) -> None:
        for check, write in conditions.checks_of(self._draft, job.submission.transaction, job.submission.agent):
            if not (conditions.is_untouched(self._draft, check) or self._holds(job, check, write)):
                raise self._refusal(job, check, write)

    def _holds(self, job: Job, check: KeyCheck, write: Write | None) -> bool:
        if check.context.others and not covers(self._draft.progress, check.context.others.clock):
            raise Unavailable(
                f"The deciders do not yet have all that the context saw of {check.key!r}, so nothing was written. "
                "Try again."
            )
        if write and not conditions.fits(self._draft, write):
            return False
        if job.findings:
            return job.findings.is_as_read
        return all(conditions.holds(self._draft, check, is_lone=job.submission.transaction.lone_write is not None))

    def _write(self, term: Term, job: Job, write: Write) -> Results:
        if write.op not in ("adjust", "rate"):
            if job.submission.transaction.lone_write is None:
                self._check_is_allowed(write)
            self._apply(_edit(job, write))
            return ()
        put, result, expires = (
            bounded.adjusted(self._draft, write) if write.op == "adjust" else bounded.granted(self._draft, write, term)
        )
        if put:
            self._apply(_edit(job, put, expires))
        return (result,)

    def _apply(self, edit: Edit) -> None:
        for _ in self._edits.apply(edit) or ():  # `large_keys.py` has seen to it that the steps are few
            pass

    def _check_is_allowed(self, write: Write) -> None:
        if write.op in ("shard", "unshard"):
            raise InvalidInput(f"A transaction can't {write.op} a key. Do that by itself.")
        marker = key_view.marker_of(self._draft, write.key) if write.op == "put" and write.conditional else None
        if marker and marker.active and marker.kind in COMMUTING:
            raise NotShardable(
                f"{write.key!r} is sharded as a {marker.kind}, so no one place knows its value, and a transaction "
                "can't replace it. Use `incr` or `append` in it, or undo the sharding: `swarmctl shard KEY --undo`."
            )


def call_of(submission: Submission) -> bytes:
    return b"" if submission.transaction.op_id is None else op_ids.call_of(*submission.ticket)


def _edit(job: Job, write: Write, expires: float | None = None) -> Edit:
    submission = job.submission
    return Edit(write, submission.agent, job.waited, job.findings, expires, not submission.transaction.op_key)
