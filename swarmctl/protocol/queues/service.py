"""Queues at the agent's own replica: make its puts, and have the deciders do the rest."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Literal

from swarmctl.model import kinds, limits, tasks
from swarmctl.model.clock import covers, join
from swarmctl.model.errors import LeaseLost, LimitExceeded, Unavailable
from swarmctl.model.slot import Slot
from swarmctl.model.tasks import Counts, NewTask, StoredTask
from swarmctl.protocol.consensus.deciders import IN_DOUBT_FOR, Deciders, Found
from swarmctl.protocol.keyspace import key_view
from swarmctl.protocol.keyspace.changes import ChangeFeed
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.keyspace.merge import Merger
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.operations.requests import Requests
from swarmctl.protocol.operations.writes import Writer
from swarmctl.protocol.queues.backlog import Backlog, queue_keys
from swarmctl.protocol.replication.quorum import Quorum
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.runtime.timing import Recent
from swarmctl.protocol.wire import queues as wire
from swarmctl.protocol.wire.messages import Ballot
from swarmctl.protocol.wire.queue_commands import AssignTask, CallWhenReady, EndTask, ExtendTask, MendTasks, TallyQueues
from swarmctl.protocol.wire.queues import Assigned, Mended, TaskPage, TasksPut

_LISTED_AT_ONCE = 1000
_KEEP_BACKLOGS_FOR = 300.0
_GET_WRITES_WITHIN = 2.0


class Queues:
    def __init__(
        self,
        env: Environment,
        membership: Membership,
        feed: ChangeFeed,
        author: Author,
        merger: Merger,
        quorum: Quorum,
        writer: Writer,
        deciders: Deciders,
    ) -> None:
        self._env = env
        self._scheduler = env.scheduler
        self._store = env.store
        self._membership = membership
        self._author = author
        self._merger = merger
        self._quorum = quorum
        self._writer = writer
        self._deciders = deciders
        self._next_look: Promise[Found] | None = None
        self._ballot: Ballot | None = None
        """The latest under which a task was taken here."""
        self._takes: Recent[bytes, Literal["sent", "given up"]] = Recent()
        self._waiting: dict[Promise[None], str] = {}
        """With the proposer that is to call each."""
        self._backlogs: dict[str, Backlog] = {}
        """For counting without the deciders."""
        self._counted_at = 0.0
        feed.task_listeners.append(self._on_change)

    def serve(self, requests: Requests) -> None:
        on, spawn = requests.on, self._scheduler.spawn
        on(wire.PutTasks, lambda agent, it: spawn(self.put(agent, it)))
        on(wire.TakeTask, lambda agent, it: spawn(self.take(agent, it)))
        on(wire.AwaitTask, lambda _, it: spawn(self.wait(it)))
        on(wire.RenewTask, lambda agent, it: spawn(self.renew(agent, it)))
        on(wire.FinishTask, lambda agent, it: spawn(self.finish(agent, it)))
        on(wire.CountTasks, lambda _, it: spawn(self.count(it)))
        on(wire.ListTasks, lambda _, it: spawn(self.page(it)))
        on(wire.ChangeTasks, lambda _, it: spawn(self.change(it)))

    def tick(self) -> None:
        self._takes.tick()
        for waiter, proposer in self._waiting.items():
            if proposer != self._env.name and not self._membership.is_responsive(proposer):
                waiter.resolve(None)
        if self._scheduler.now > self._counted_at + _KEEP_BACKLOGS_FOR:
            self._backlogs = {}
        for backlog in self._backlogs.values():
            backlog.refresh(self._store)

    async def put(self, agent: str, put: wire.PutTasks) -> TasksPut:
        if len(put.tasks) > limits.TASKS_AT_ONCE:
            raise LimitExceeded(f"One request puts at most {limits.TASKS_AT_ONCE:,} tasks. Send several.")
        self._writer.check_open()
        w, actor = self._env.config.copies_for(put.w), self._author.actor()
        first = self._store.progress.get(actor, 0) + 1
        new = [self._put(agent or "operator", tasks.key_of(put.queue), each) for each in put.tasks]
        last = self._store.progress.get(actor, 0)
        self._env.counters["writes"] += sum(new)
        self._store.require_commit()
        if last < first:  # an earlier put from here may still be pending
            outcome = await self._quorum.confirm(actor, last, w if last else 1)
        else:
            outcome = await self._quorum.replicate(actor, first, last, w)
        return TasksPut(outcome, new)

    def _put(self, agent: str, key: str, new: NewTask) -> bool:
        """Returns whether the id was unknown."""
        store, slot_id, actor = self._store, tasks.slot_of(new.id), self._author.actor()
        slot = store.get(key, slot_id)
        if found := tasks.standing(slot, store.now):
            version = found.version
            is_safe = found.task.token or version.expires is not None or version.is_covered_by(store.state.collected)
            if not is_safe and version.actor != actor:  # "committed" must not rest on another replica's pending put
                self._author.write(key, slot_id, slot, version.value, version.writer)
            return False
        now = max(store.now, store.state.last_time)
        policy = (new.priority, new.max_attempts, new.backoff, new.keep)
        number, due = store.progress.get(actor, 0), self._env.time.latest + new.delay if new.delay else 0.0
        task = StoredTask("waiting", 0, b"", new.value, *policy, now, number, due, delay=new.delay)
        self._author.write(key, slot_id, slot, task.packed, agent)
        return True

    async def take(self, agent: str, take: wire.TakeTask) -> Assigned | None:
        self._writer.check_open()
        found = await self._look()
        if self._takes.get(take.claim) == "given up":
            return None
        self._takes.put(take.claim, "sent")
        command = AssignTask(agent, take.queue, take.claim, take.ttl)
        assigned, sent = await self._deciders.decide(command, tasks.KEY_PREFIX, found=found)
        self._ballot = max(self._ballot or Ballot(), sent.found.ballot)
        if assigned:
            self._env.counters["tasks_taken"] += 1
            if not covers(self._store.progress, assigned.follows):  # what the task refers to was written before it
                pull = self._scheduler.spawn(self._deciders.catch_up_with(sent.found))
                await self._scheduler.first([pull], min(_GET_WRITES_WITHIN, take.ttl / 4))
        return assigned

    async def wait(self, request: wire.AwaitTask) -> bool:
        found, wait = await self._look(), min(request.wait, wire.LONGEST_HOLD)
        gone: Promise[None] = self._scheduler.promise()
        self._waiting[gone] = found.ballot.proposer
        deadline = self._scheduler.now + wait
        call = self._deciders.send_once(CallWhenReady(request.queue, wait), found, wait)
        await self._scheduler.first([gone, call], wait)
        del self._waiting[gone]
        return self._scheduler.now < deadline

    async def renew(self, agent: str, renew: wire.RenewTask) -> None:
        """The caller must check that its lease had not run out when the answer came."""
        await self._deciders.decide(ExtendTask(agent, renew.queue, renew.id, renew.claim))

    async def finish(self, agent: str, finish: wire.FinishTask) -> None:
        end = EndTask(agent, finish.queue, finish.id, finish.claim, finish.ending)
        if finish.id is None:
            if self._takes.get(finish.claim) == "sent":
                self._scheduler.spawn(self._give_back(end))
            self._takes.put(finish.claim, "given up")
            return
        # A ballot no older than the lease's knows of the lease, so a look could tell us nothing that we need.
        found = self._ballot and self._deciders.found_again(self._ballot, tasks.KEY_PREFIX)
        record, sent = await self._deciders.decide(end, tasks.KEY_PREFIX, found=found)
        self._ballot = max(self._ballot or Ballot(), sent.found.ballot)
        self._env.counters[f"tasks_{finish.ending.how}"] += 1
        if record and not self._store.error:
            self._merger.take([record])

    async def count(self, count: wire.CountTasks) -> list[Counts]:
        if count.queue is None and not (count.fresh or queue_keys(self._store)):
            return []
        if count.fresh:
            with suppress(Unavailable):
                return (await self._deciders.decide(TallyQueues(count.queue), tasks.KEY_PREFIX))[0]
        self._counted_at, counts = self._scheduler.now, []
        for key in [tasks.key_of(count.queue)] if count.queue else queue_keys(self._store):
            if (backlog := self._backlogs.get(key)) is None:
                backlog = self._backlogs[key] = Backlog(self._env, key)
            await backlog.loaded
            backlog.refresh(self._store)
            counts.append(replace(backlog.counts(), stale=True))
        return counts

    async def page(self, request: wire.ListTasks) -> TaskPage:
        if request.fresh:
            with suppress(Unavailable):
                await self._deciders.read()
        store, key = self._store, tasks.key_of(request.queue)
        low = kinds.TASK if request.after is None else key_view.just_after(tasks.slot_of(request.after))
        slots = (
            store.scan(key, low, kinds.after_tag(kinds.TASK)) if request.with_done else store.live(key, kinds.TASK, low)
        )
        page, more = key_view.page_of(islice(slots, _LISTED_AT_ONCE))
        listed = [
            tasks.describe(kinds.name_of(slot_id), found, store.now)
            for slot_id, slot in page
            if (found := tasks.standing(slot, store.now)) and (request.with_done or found.task.stage != "done")
        ]
        store.require_commit()
        return TaskPage(listed, kinds.name_of(page[-1][0]) if more or len(page) == _LISTED_AT_ONCE else None)

    async def change(self, change: wire.ChangeTasks) -> Mended:
        command = MendTasks(change.queue, change.action, change.ids)
        mended, sent = await self._deciders.decide(command, tasks.KEY_PREFIX, in_doubt_for=IN_DOUBT_FOR)
        with suppress(Unavailable):
            await self._deciders.catch_up_with(sent.found)
        return mended

    def _on_change(self, key: str, slot_id: bytes, slot: Slot) -> None:
        self._deciders.task_dots = join(self._deciders.task_dots, slot.clock)
        if backlog := self._backlogs.get(key):
            backlog.changed[slot_id] = None

    def _look(self) -> Promise[Found]:
        """Requests that arrive together share one."""
        if self._next_look is None:
            self._next_look = self._scheduler.spawn(self._look_soon())
        return self._next_look

    async def _look_soon(self) -> Found:
        arrived: Promise[None] = self._scheduler.promise()
        self._scheduler.soon(lambda: arrived.resolve(None))
        await arrived
        self._next_look = None
        return await self._deciders.find(tasks.KEY_PREFIX)

    async def _give_back(self, end: EndTask) -> None:
        """A `take` that was given up may have been granted, or may yet be."""
        deadline = self._scheduler.now + IN_DOUBT_FOR
        while self._scheduler.now < deadline:
            with suppress(Unavailable):
                with suppress(LeaseLost):
                    await self._deciders.decide(end)
                return
            await self._scheduler.sleep(0.2)
