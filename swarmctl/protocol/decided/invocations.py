"""Draining a launched agent, and ending the leases of one that is gone. `model/swarm/invocations.py` has the terms.

Invariants, and why they hold:

1. A lease ends early only if nobody believes that it holds it. Only the leases whose ids begin with the invocation are
   ended, and only once its supervisor has said that none of its processes is left.
2. A drain that finds no task is over. From the first request on, new takes are refused, and those under way are counted
   from before the proposer is asked. So a take is seen here, or there, or never happens.
3. The next holder still gets every earlier holder's writes. A lease is given up as one that was never answered, which
   keeps the replicas that it names: its holder may have died before it had fetched from them.

A replica that restarts forgets the stages. The supervisor repeats "draining", and what is not ended runs out.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import get_args

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import AgentStopping, OutcomeUnknown, Unavailable
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.leases import RELEASED, Ending, Grant, Resource
from swarmctl.model.swarm.invocations import Stage, invocation_of
from swarmctl.protocol.consensus.client import ConsensusClient
from swarmctl.protocol.consensus.proposer import Proposer, Term
from swarmctl.protocol.decided.leases.claim_slots import stored_claims
from swarmctl.protocol.decided.queues.backlog import AT_ONCE, Backlogs
from swarmctl.protocol.requests import Handler, Requests
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.runtime.timing import Recent
from swarmctl.protocol.wire.consensus import Command
from swarmctl.protocol.wire.invocations import NoteInvocation
from swarmctl.protocol.wire.lease_commands import BACKLOG_LOADS_WITHIN, EndLease
from swarmctl.protocol.wire.queues import FinishTask, TakeTask
from swarmctl.protocol.wire.requests import Claim, Release

_STAGES: tuple[Stage, ...] = get_args(Stage)
_GONE = ("stopped", "crashed")
_TRY_AGAIN_AFTER = 1.0
_KEEP_TRYING_FOR = 600.0
"""The deciders' clock may stand still while there is no majority, so a lease can outlast a long outage."""
_LONGEST_CAUSE = 200


@frozen
class FindLeases(Command[list[tuple[Resource, bytes]]]):
    """Those of an invocation that have not ended, each with its id."""

    agent: str
    invocation: bytes
    with_claims: bool

    @property
    def patience(self) -> float:
        return BACKLOG_LOADS_WITHIN


class Invocations:
    def __init__(self, env: Environment, backlogs: Backlogs, proposer: Proposer, deciders: ConsensusClient) -> None:
        self._env = env
        self._scheduler = env.scheduler
        self._backlogs = backlogs
        self._proposer = proposer
        self._deciders = deciders
        self._latest: dict[str, NoteInvocation] = {}
        """By agent, which has one invocation at a time."""
        self._under_way: dict[Promise[object], tuple[str, Release]] = {}
        """Takes and claims, each with its agent and with what would give it up."""
        self._asked: Recent[bytes, bool] = Recent()
        deciders.serve(FindLeases, self._on_find)

    def serve(self, requests: Requests) -> None:
        """After the parts that answer for leases and tasks."""
        self._requests = requests
        requests.on(NoteInvocation, self._note)
        requests.wrap(TakeTask, self._take)
        requests.wrap(Claim, self._claim)
        requests.wrap(FinishTask, self._finish)

    def tick(self) -> None:
        self._asked.tick()

    # At the agent's replica

    def _stage_of(self, agent: str, lease_id: bytes) -> Stage | None:
        latest = self._latest.get(agent)
        return latest.stage if latest and latest.invocation == invocation_of(lease_id) else None

    def _take(self, agent: str, take: TakeTask, answer: Handler) -> object:
        stage = self._stage_of(agent, take.lease_id)
        # A take that is sent again may hold a task already, which its agent must hear of.
        if stage in _GONE or (stage and not self._asked.get(take.lease_id)):
            raise AgentStopping(f"{agent} is being stopped, and gets no more tasks.")
        return self._follow(agent, Release(Resource("task", take.queue), take.lease_id), answer(agent, take))

    def _claim(self, agent: str, claim: Claim, answer: Handler) -> object:
        """One that is draining may need a claim to finish its task."""
        if self._stage_of(agent, claim.lease_id) in _GONE:
            raise AgentStopping(f"This start of {agent} has ended.")
        resource = Resource("semaphore" if claim.size else "claim", claim.key)
        return self._follow(agent, Release(resource, claim.lease_id), answer(agent, claim))

    def _follow(self, agent: str, release: Release, reply: object) -> object:
        if invocation_of(release.lease_id) and isinstance(reply, Promise):
            self._asked.put(release.lease_id, True)
            self._under_way[reply] = agent, release
            reply.then(self._under_way.pop)
        return reply

    def _finish(self, agent: str, finish: FinishTask, answer: Handler) -> object:
        """SIGTERM also ends the programs that a task runs, and in any language that looks like a failure."""
        is_retried = finish.ending.how == "failed" and finish.ending.delay != inf
        if is_retried and self._stage_of(agent, finish.lease_id) in ("stopping", "stopped"):
            finish = replace(finish, ending=RELEASED)
        return answer(agent, finish)

    def _note(self, agent: str, note: NoteInvocation) -> object:
        last = self._latest.get(agent)
        if not (last and last.invocation == note.invocation and _STAGES.index(last.stage) > _STAGES.index(note.stage)):
            self._latest[agent] = note
        unanswered = [
            release
            for asker, release in self._under_way.values()
            if asker == agent and invocation_of(release.lease_id) == note.invocation
        ]
        if note.stage == "draining":
            return self._scheduler.spawn(self._count_tasks(agent, note.invocation, unanswered))
        if note.stage == "stopping":
            return 0
        tried: Promise[int] = self._scheduler.promise()
        self._scheduler.spawn(self._end_eventually(agent, note, unanswered, tried))
        return tried

    async def _count_tasks(self, agent: str, invocation: bytes, unanswered: list[Release]) -> int:
        held, _ = await self._deciders.decide(FindLeases(agent, invocation, False))
        taking = {each.lease_id for each in unanswered if each.resource.kind == "task"}
        return len(taking.union(lease_id for _, lease_id in held))

    async def _end_eventually(
        self, agent: str, note: NoteInvocation, unanswered: list[Release], tried: Promise[int]
    ) -> None:
        """The supervisor waits for the first try alone."""
        for release in unanswered:
            self._requests.handle(agent, release)
        deadline = self._scheduler.now + _KEEP_TRYING_FOR
        while self._scheduler.now < deadline:
            with suppress(Unavailable, OutcomeUnknown):
                await self._end_leases(agent, note, {each.lease_id for each in unanswered})
                deadline = -inf
            tried.resolve(0)
            await self._scheduler.sleep(_TRY_AGAIN_AFTER)

    async def _end_leases(self, agent: str, note: NoteInvocation, unused: set[bytes]) -> None:
        """A crash costs an attempt, as running out would, so that a task which kills its workers still dies."""
        crash = Ending("expired", f"{agent} ended while it held the task: {note.cause[:_LONGEST_CAUSE]}.")
        held, sent = await self._deciders.decide(FindLeases(agent, note.invocation, True))
        endings = []
        for resource, lease_id in held:
            ending = crash if note.stage == "crashed" and lease_id not in unused else RELEASED
            command = EndLease(agent, resource._replace(part=None), lease_id, ending)
            endings.append(self._scheduler.spawn(self._deciders.decide(command, route=sent.route)))
        for each in endings:
            await each

    # At the proposer

    async def _on_find(self, term: Term, _: str, find: FindLeases, __: dict[str, Clock]) -> object:
        def is_its(grant: Grant) -> bool:
            return grant.holder == find.agent and invocation_of(grant.id) == find.invocation

        await self._backlogs.loaded(None)
        await self._proposer.submit(term, lambda: None)  # once this is through, every earlier grant is in the store
        held, seen = list[tuple[Resource, bytes]](), 0
        for name in await self._backlogs.unfinished():
            leases = self._backlogs[name].leases
            held += [(Resource("task", name, part), each.id) for part, each in leases.items() if is_its(each)]
            if (seen := seen + 1 + len(leases)) >= AT_ONCE:
                seen = 0
                await self._scheduler.sleep()
        if find.with_claims:
            claims = stored_claims(self._env, "")
            held += [(resource, each.id) async for resource, each in claims if is_its(each)]
        return held
