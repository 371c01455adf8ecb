"""Promise 20: a task has one holder at a time, and is offered again until it is done or dead."""

import math
from collections import defaultdict

from swarmctl.api.plan import Pause, ask
from swarmctl.model.keys import tasks
from swarmctl.model.slots.leases import Ending
from swarmctl.protocol.wire.queues import FinishTask, PutTasks, TakeTask
from swarmctl.protocol.wire.requests import TryTransaction
from tests.sim import pipelines
from tests.sim.ledger import Violation

QUEUE = "work"


def use_queue(client, random, count):
    """Puts that repeat each other's ids, and workers who finish, fail, hand back or fall silent."""
    queue = client.plans.queue(QUEUE)
    if (roll := random.random()) < 0.2:  # each id is put a few times, around when it is finished, and then never again
        return (yield from queue.put(count("value"), id=f"unkept{count('unkept') // 3}", keep=0, priority=3))
    if roll < 0.45:
        number = max(1, count("task") // 2 - random.randrange(3))
        policy = {"max_attempts": 1 + number % 3, "backoff": 0.2, "keep": 0.5 if number % 5 == 0 else 10**7}
        how = {"priority": random.randrange(3), "delay": random.choice((0, 0, 0.5))}
        return (yield from queue.put(count("value"), id=f"t{number}", **policy, **how))
    task = yield from queue.take(random.choice((0.3, 1, 3)), wait=random.choice((0, 0.5)))
    while task and (roll := random.random()) > 0.15:
        yield Pause(min(task.ttl, 0.5) * random.random())
        if roll < 0.75:
            yield from task.done() if roll < 0.5 else task.fail("no") if roll < 0.65 else task.release()
            if task.id.startswith("unkept") and random.random() < 0.5:  # another replica may not have heard yet
                other = client.cluster.operator()
                other.home = random.choice(list(client.cluster.replicas))
                other.spawn(other.plans.queue(QUEUE).put(count("value"), id=task.id, keep=0, priority=3))
            if random.random() < 0.2:  # as a caller over HTTP can, whom no client stops
                yield from ask(FinishTask(QUEUE, task.id, task._tenure.lease_id, Ending("done")))
            return
        yield from task.renew()


class Queues:
    """It judges by what clients were told. An id that is put with a short `keep` may be a new task at any time."""

    def __init__(self, oracle):
        self._oracle = oracle
        self._holders = defaultdict(list)
        self._values = defaultdict(set)
        self._recurring = set()
        self._done = {}
        """When it was said to be."""
        self._finishes = defaultdict(dict)
        """For each lease whose holder sent `done`, by when that had taken effect, if it ever did."""
        self._endings = {}
        """By lease, the ending that its holder was told had counted."""
        self._committed = []
        """Each put: its place, from when a `done` can have been for it, and how many stores had been lost before."""
        self._asked_at = {}
        self._losses_at = {}

    def _is_void(self, queue):
        return self._oracle.consensus.is_void or tasks.key_of(queue) in self._oracle.damaged

    def asked(self, task, request):
        match request:
            case PutTasks() | TakeTask() | FinishTask() if request.queue in pipelines.QUEUES:
                pass
            case PutTasks():
                self._asked_at[task] = self._oracle.cluster.now
                self._losses_at[task] = len(self._oracle.losses), len(self._oracle.configs)
                for each in request.tasks:
                    self._values[request.queue, each.id].add(each.value)
                    if each.keep < tasks.DAY:
                        self._recurring.add((request.queue, each.id))
            case TryTransaction():
                for name, each in request.transaction.tasks:
                    self._values[name, each.id].add(each.value)
            case TakeTask():
                self._asked_at[task] = self._oracle.cluster.now
            case FinishTask() if request.ending.how == "done":
                self._finishes[request.queue, request.id].setdefault(request.lease_id, math.inf)

    def answered(self, task, request, result):
        match request:
            case PutTasks() | TakeTask() | FinishTask() if request.queue in pipelines.QUEUES:
                pass
            case PutTasks() if result.outcome.committed:
                for each in request.tasks:
                    since = -math.inf if each.keep else self._asked_at[task]
                    self._committed.append(((request.queue, each.id), since, self._losses_at[task]))
            case FinishTask():
                self._check_ending((request.queue, request.id), request.lease_id, request.ending.how)
            case TakeTask() if result and not self._is_void(request.queue):
                self._check_offer((request.queue, result.id), result, self._asked_at[task])

    def _check_ending(self, place, lease, how):
        if (first := self._endings.setdefault(lease, how)) != how and not self._is_void(place[0]):
            raise Violation(20, f"one attempt at {place} was accepted as {first}, and then as {how}")
        if how == "done":
            now = self._oracle.cluster.now
            self._done.setdefault(place, now)
            self._finishes[place][lease] = min(self._finishes[place][lease], now)

    def _check_offer(self, place, offer, asked_at):
        if offer.value not in self._values[place]:
            raise Violation(20, f"{place} is offered with a value that nobody put")
        if offer.attempts > offer.max_attempts:
            raise Violation(20, f"{place} is offered for attempt {offer.attempts} of {offer.max_attempts}")
        slow, fast = self._oracle.clocks.excused()  # a majority of clocks that jumps ahead is followed
        is_remembered = 0 < asked_at - self._done.get(place, asked_at) < tasks.DAY / 2 - (fast - slow)
        if is_remembered and place not in self._recurring:
            raise Violation(20, f"{place} is offered after it was done")

    def taken(self, client, task):
        if not task.remaining or self._is_void(task.queue):
            return
        self._oracle.checks["task"] += 1
        for holder, earlier in self._holders[task.queue, task.id]:
            if earlier.remaining:
                raise Violation(20, f"{client.agent} was given the task {task.id!r} while {holder.agent} holds it")
            if task.token <= earlier.token:
                raise Violation(20, f"the token of the task {task.id!r} went from {earlier.token} to {task.token}")
        self._holders[task.queue, task.id].append((client, task))

    def drain(self, client):
        """With every fault over, one worker gets all that is left. Then each committed task is done or dead."""
        if not self._values or self._is_void(QUEUE):
            return
        oracle, queue = self._oracle, client.plans.queue(QUEUE)
        oracle.cluster.run(2.5)  # a put that is catching up goes on after its client has gone
        deadline = oracle.cluster.now + 60
        while (counts := client.run(queue.counts())).unfinished:
            if oracle.cluster.now > deadline:
                raise Violation(20, f"a minute after the last fault, the queue stands at {counts}")
            if task := client.run(queue.take(wait=1)):
                client.run(task.done())
        oracle.cluster.converge()
        (listing := client.spawn(queue.tasks())).finish()
        if (left := [each for each in listing.emitted if each.state != "dead"]) or len(listing.emitted) != counts.dead:
            raise Violation(20, f"the queue stands at {counts}, and holds {left or listing.emitted}")
        dead = {each.id for each in listing.emitted if each.error and each.attempts}
        for (name, task_id), since, (losses, configs) in self._committed:
            is_safe = len(oracle.losses) - losses < 2 <= len(oracle.configs[configs - 1].members)
            if is_safe or len(oracle.losses) == losses:
                oracle.checks["task ended"] += 1
                if not any(at > since for at in self._finishes[name, task_id].values()) and task_id not in dead:
                    raise Violation(20, f"the task {task_id!r} was committed, and is neither done nor dead")
