"""The parts of leases and of queues, made and joined for one node."""

from __future__ import annotations

from swarmctl.protocol.consensus.client import ConsensusClient
from swarmctl.protocol.consensus.proposer import Proposer
from swarmctl.protocol.decided.invocations import Invocations
from swarmctl.protocol.decided.leases.claim_slots import ClaimSlots
from swarmctl.protocol.decided.leases.claims import ClaimService
from swarmctl.protocol.decided.leases.proposer import LeaseProposer
from swarmctl.protocol.decided.leases.replica import LeaseService
from swarmctl.protocol.decided.leases.semaphores import SemaphoreSlots
from swarmctl.protocol.decided.queues.backlog import Backlogs
from swarmctl.protocol.decided.queues.proposer import QueueProposer
from swarmctl.protocol.decided.queues.puts import PutService
from swarmctl.protocol.decided.queues.replica import QueueService
from swarmctl.protocol.decided.schedules import Schedules
from swarmctl.protocol.keyspace.changes import ChangeFeed
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.keyspace.merge import Merger
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.reads.quorum_reads import QuorumReads
from swarmctl.protocol.replication.quorum import WriteQuorum
from swarmctl.protocol.requests import Requests
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.writes.admission import WriteAdmission


class LeasesAndQueues:
    def __init__(
        self,
        env: Environment,
        membership: Membership,
        feed: ChangeFeed,
        author: Author,
        merger: Merger,
        quorum: WriteQuorum,
        quorum_reads: QuorumReads,
        admission: WriteAdmission,
        proposer: Proposer,
        deciders: ConsensusClient,
        requests: Requests,
    ) -> None:
        backlogs = Backlogs(env, feed)
        self.at_proposer = at_proposer = LeaseProposer(env, proposer, deciders)
        at_proposer.serve("claim", ClaimSlots(env, proposer, at_proposer))
        at_proposer.serve("semaphore", SemaphoreSlots(env, proposer, at_proposer))
        self.queues_at_proposer = QueueProposer(env, backlogs, proposer, deciders, at_proposer)
        at_proposer.serve("task", self.queues_at_proposer)

        leases = LeaseService(env, merger, deciders, quorum_reads, admission)
        claims = ClaimService(env, membership, deciders, leases)
        queues = QueueService(env, membership, feed, backlogs, deciders, leases)
        for service in (leases, claims, queues, PutService(env, author, quorum, admission, deciders)):
            service.serve(requests)
        (invocations := Invocations(env, backlogs, proposer, deciders)).serve(requests)
        schedules = Schedules(env, proposer, deciders, self.queues_at_proposer)
        self._ticking = (invocations, schedules, backlogs, at_proposer, leases, queues)

    def tick(self) -> None:
        for part in self._ticking:
            part.tick()
