"""Promise 20, for tasks that wait for others, leave results, time out, and are cancelled, retried and dropped."""

from collections import defaultdict
from contextlib import suppress
from functools import cache
from graphlib import CycleError, TopologicalSorter
from random import Random

from swarmctl.api.plan import Pause
from swarmctl.model.encoding.values import decode
from swarmctl.model.errors import LeaseLost
from swarmctl.model.keys import tasks
from swarmctl.protocol.wire.queues import AwaitEnd, ChangeTasks, FinishTask, GetTask, TakeTask
from swarmctl.protocol.wire.requests import TryTransaction
from tests.sim.ledger import Violation

QUEUES = ("flow", "side")
_LONG = 10**7


def ref_of(number):
    return QUEUES[number % 4 == 3], f"p{number}"


@cache
def options_of(number):
    """Most wait for earlier tasks. A few wait for later ones, which makes cycles."""
    random = Random(f"task {number}")
    steps = random.sample((-1, -2, -3, -4, -1, -2, 1), random.choice((0, 0, 1, 1, 2)))
    return {
        "after": [ref_of(number + step) for step in steps if number + step >= 0],
        "keep": random.choice((_LONG, _LONG, _LONG, 0, 1)),
        "max_attempts": random.choice((1, 2, 5)),
        "timeout": random.choice((None, None, 0.4)),
        "backoff": 0.1,
    }


class PipelineWork:
    def __init__(self, random):
        self._random = random
        self._first = random.randrange(1000)
        self._last = self._first - 1

    def act(self, client):
        random, plans, roll = self._random, client.plans, self._random.random()
        name, task_id = ref_of(random.randint(max(self._first, self._last - 6), self._last + 1))
        queue = plans.queue(name)
        if roll < 0.25:
            yield from self._put_some(plans)
        elif roll < 0.78:
            if task := (yield from queue.take(random.choice((0.5, 3)), wait=random.choice((0, 0.3)))):
                yield from self._work(plans, task)
        elif roll < 0.84:
            yield from queue.wait(task_id, 0.3) if roll < 0.81 else queue.get(task_id)
        elif roll < 0.98:
            yield from random.choice((queue.cancel, queue.cancel, queue.retry, queue.retry, queue.drop, queue.release))(
                task_id
            )
        else:
            yield from queue.pause()
            yield Pause(0.1)
            yield from queue.resume()

    def _put_some(self, plans):
        """In any order, and sometimes with a repeat. The first few wait for nothing."""
        random, start = self._random, self._last + 1
        self._last += 2
        numbers = [start, start + 1, *[start - 1] * (start > self._first and random.random() < 0.3)]
        opened = plans._transaction(plans, plans._receipt, None, None) if random.random() < 0.2 else None
        for number in random.sample(numbers, len(numbers)):
            (name, task_id), options = ref_of(number), options_of(number)
            options = options | {"after": options["after"] if number >= self._first + 4 else ()}
            if opened:
                opened.queue(name).put(number, id=task_id, **options)
            else:
                yield from plans.queue(name).put(number, id=task_id, **options)
        if opened:
            yield from opened.commit()

    def _work(self, plans, task):
        random = self._random
        for named in task.after:
            name, task_id = tasks.ref_of(task.queue, named)
            part = yield from plans.queue(name).get(task_id)
            plans._client.cluster.oracle.pipelines.saw_part(task, named, part)
        while (roll := random.random()) < 0.25:
            yield from task._tend()
            yield Pause(task._tend_in)
        if roll < 0.75:
            yield from task.done(task.token)
        elif roll < 0.85:
            (opened := plans._transaction(plans, plans._receipt, None, None)).done(task, task.token)
            yield from opened.commit()
        elif roll < 0.95:
            yield from task.fail("no")


class Pipelines:
    """It judges by what clients sent and were told. An id that was dropped, or is not kept, may be put anew."""

    def __init__(self, oracle):
        self._oracle = oracle
        self._results = defaultdict(list)
        """That were sent with a `done`."""
        self._accepted = {}
        self._mended = defaultdict(set)
        """The actions that were asked for."""
        self._cancelled_at = {}
        self._asked_at = {}
        self._is_used = False

    @property
    def _is_void(self):
        return self._oracle.consensus.is_void or any(tasks.key_of(name) in self._oracle.damaged for name in QUEUES)

    def _is_one_task(self, ref):
        slow, fast = self._oracle.clocks.excused()
        is_kept = options_of(int(ref[1][1:]))["keep"] == _LONG and self._oracle.cluster.now + fast - slow < _LONG / 2
        return is_kept and "drop" not in self._mended[ref]

    def asked(self, task, request):
        self._asked_at[task] = self._oracle.cluster.now
        for ref, result in _endings_in(request):
            self._results[ref].append(result)
        if getattr(request, "queue", None) in QUEUES:
            self._is_used = True
            for task_id in request.ids if type(request) is ChangeTasks else ():
                self._mended[request.queue, task_id].add(request.action)

    def answered(self, task, request, answer):
        if self._is_void or getattr(request, "queue", None) not in QUEUES:
            return
        match request:
            case TakeTask() if answer:
                self._check_not_cancelled(ref := (request.queue, answer.id), task, "offered")
                for named in answer.after:
                    self._oracle.checks["after"] += 1
                    if not self._results[tasks.ref_of(request.queue, named)]:
                        raise Violation(20, f"{ref} is offered before {named} is done")
            case FinishTask() if request.ending.how == "done":
                self._check_not_cancelled(ref := (request.queue, request.id), task, "done")
                self._accepted[ref] = decode(request.ending.result)
            case ChangeTasks() if request.action == "cancel":
                for task_id in answer.changed:
                    self._cancelled_at.setdefault((request.queue, task_id), self._oracle.cluster.now)
            case GetTask() | AwaitEnd() if answer and answer.state == "done":
                self._oracle.checks["result"] += 1
                ref = request.queue, request.id
                is_replaced = self._is_one_task(ref) and self._accepted.get(ref, answer.result) != answer.result
                if is_replaced or answer.result not in self._results[ref]:
                    raise Violation(20, f"{ref} is done with {answer.result}, which is not its result")

    def _check_not_cancelled(self, ref, task, what):
        was_cancelled = self._cancelled_at.get(ref, self._asked_at[task]) < self._asked_at[task]
        if was_cancelled and self._is_one_task(ref) and "retry" not in self._mended[ref]:
            raise Violation(20, f"{ref} is {what} after it was cancelled")

    def saw_part(self, task, named, part):
        if task.remaining and not self._is_void and "cancel" not in self._mended[task.queue, task.id]:
            self._oracle.checks["part kept"] += 1
            if not part or part.state != "done":
                raise Violation(20, f"{task.id} is running, and its part {named} is {part}")

    def drain(self, client):
        """With every fault over, all that can run does. Nothing then hangs unseen, and nothing stays pinned."""
        if not self._is_used or self._is_void:
            return
        cluster, queues = self._oracle.cluster, [client.plans.queue(name) for name in QUEUES]
        deadline, calm = cluster.now + 60, 0
        while calm < 3:
            counts = [client.run(queue.counts()) for queue in queues]
            calm = 0 if any(each.unfinished > each.blocked for each in counts) else calm + 1
            if cluster.now > deadline:
                raise Violation(20, f"a minute after the last fault, the queues stand at {counts}")
            for queue in queues:
                client.run(queue.resume())  # each time, as a pause may still have been on its way
                while task := client.run(queue.take()):
                    with suppress(LeaseLost):  # so may a cancellation
                        client.run(task.done(task.token))
            cluster.run(0.7)
        self._check_left(client, queues)
        cluster.run(3)  # for the leases of cancelled tasks
        while sum(client.run(queue.drop(prefix="")) for queue in queues):  # a put may have waited behind a pin
            cluster.run(1)
        cluster.converge()
        for name in QUEUES:
            for slot_id, slot in cluster[client.home].slots(tasks.key_of(name)).items():
                found = tasks.current(slot, cluster[client.home].store.now)
                if found and found.version.expires is None and found.task.stage in ("done", "dropped"):
                    raise Violation(20, f"{slot_id} of {name} is pinned, and nothing needs it")

    def _check_left(self, client, queues):
        listed, blocked = _listed(client, queues), {}
        for ref, task in listed.items():
            self._oracle.checks["left"] += 1
            cause = task.cause and listed.get(tasks.ref_of(ref[0], task.cause))
            if task.cause and (not cause or cause.state != task.state):
                raise Violation(20, f"{ref} is {task.state} with {task.cause}, which is {cause}")
            if task.state == "blocked":
                blocked[ref] = parts = [tasks.ref_of(ref[0], named) for named in task.after]
                states = {(part := client.run(client.plans.queue(name).get(id))) and part.state for name, id in parts}
                if states - {"done", "blocked", None} or states == {"done"} or (None in states and task.keep < _LONG):
                    raise Violation(20, f"{ref} is still blocked, and those that it waits for are {states}")
        try:
            TopologicalSorter(blocked).prepare()
        except CycleError as error:
            raise Violation(20, f"these wait for each other, and none says so: {error.args[1]}") from None


def _listed(client, queues):
    listed = {}
    for queue in queues:
        (listing := client.spawn(queue.tasks())).finish()
        listed |= {(queue.name, each.id): each for each in listing.emitted}
    return listed


def _endings_in(request):
    endings = []
    if type(request) is FinishTask:
        endings = [((request.queue, request.id), request.ending)]
    elif type(request) is TryTransaction:
        endings = [(use.resource[1:], use.ending) for use in request.transaction.leases if use.ending]
    return [(ref, decode(ending.result)) for ref, ending in endings if ending.result]
