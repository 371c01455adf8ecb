"""Promise 20: a task has one holder at a time, and is offered again until it is done or dead."""

from itertools import pairwise

import pytest

from swarmctl.api.plan import advance
from swarmctl.model import limits
from swarmctl.model.errors import LeaseLost, Unavailable
from swarmctl.model.keys import task_listing, tasks
from swarmctl.model.keys.write import Outcome
from swarmctl.model.slots.leases import Ending
from swarmctl.protocol.runtime.scheduler import Scheduler
from swarmctl.protocol.wire.queues import ChangeTasks, FinishTask, ListTasksInOrder, PutTasks, TasksPut
from swarmctl.protocol.wire.requests import Renew
from tests.sim.cluster import kind_of, proposer_of


class Worker:
    """The queue's methods, and its tasks', each run to its end."""

    def __init__(self, cluster, replica):
        self.client = cluster.client(replica)
        self.plans = self.client.plans.queue("jobs")
        self.run = self.client.run

    def __getattr__(self, name):
        return lambda *arguments, **options: self.run(getattr(self.plans, name)(*arguments, **options))

    def listed(self):
        (listing := self.client.spawn(self.plans.tasks())).finish()
        return listing.emitted

    def drain(self):
        ids = []
        while task := self.take():
            self.run(task.done())
            ids.append(task.id)
        return ids


@pytest.fixture
def cluster(simulate):
    return simulate(3, write=2)


@pytest.fixture
def workers(cluster):
    return [Worker(cluster, name) for name in ("r1", "r2", "r3")]


def test_tasks_come_by_priority_then_age_and_none_before_its_time(simulate):
    cluster = simulate(9, write=1)
    cluster.intercept = lambda sender, receiver, message: message.tag in ("span", "progress")
    worker = Worker(cluster, "r8")
    for name, how in {"z": {}, "late": {"delay": 5, "priority": 9}, "a": {}, "urgent": {"priority": 1}}.items():
        worker.put(name, id=name, **how)
    assert worker.drain() == ["urgent", "z", "a"]
    assert worker.counts() == task_listing.Counts("jobs", delayed=1)
    began = cluster.now
    assert worker.take(wait=60).id == "late"
    assert 4 < cluster.now - began < 5.1


def test_a_task_is_offered_again_when_its_holder_falls_silent_and_not_before(cluster, workers):
    workers[0].put("work", id="a")
    first, began = workers[0].take(ttl=3), cluster.now
    proposer_of(cluster).power_off()
    other = next(each for each in workers[1:] if cluster[each.client.home].node)
    second = other.take(wait=30)
    assert (second.id, second.attempts, second.token > first.token) == ("a", 2, True)
    assert "stopped renewing" in second.error and 2.9 < cluster.now - began < 6
    with pytest.raises(LeaseLost):
        workers[0].run(first.done())


def test_a_holder_that_was_overtaken_can_neither_renew_nor_finish(cluster, workers):
    workers[0].put("work", id="a")
    first = workers[0].take(ttl=1)
    assert workers[0].take(wait=5)
    for step in (Renew(first._resource, first._tenure.lease_id, 1.0), first.done):
        # As if its machine had been suspended.
        first._was_lost, first._tenure = False, first._tenure._replace(ends_at=1e9)
        with pytest.raises(LeaseLost, match="another agent may hold"):
            workers[0].run(step()) if callable(step) else workers[0].client.ask("r1", step)
    assert workers[0].counts().running == 1


def test_a_failing_task_backs_off_dies_with_its_error_and_can_be_retried(cluster, workers):
    worker, times = workers[1], []
    worker.put("poison", id="p", max_attempts=4)
    while task := worker.take(wait=20):
        times.append(cluster.now)
        worker.run(task.fail(ValueError(f"try {task.attempts}")))
    assert [round(after - before) for before, after in pairwise(times)] == [1, 2, 4]
    assert [(each.state, each.error) for each in worker.listed()] == [("dead", "ValueError: try 4")]
    assert worker.put("poison", id="p").repeated
    assert cluster.operator().ask("r3", ChangeTasks("jobs", "retry", ["p", "unknown"])).changed == ["p"]
    assert worker.take().attempts == 1


def test_a_task_that_kills_its_last_worker_dies_although_nobody_takes(cluster, workers):
    workers[0].put("poison", max_attempts=1)
    assert workers[0].take(ttl=1)
    cluster.run(5)
    assert workers[2].counts(fresh=False) == task_listing.Counts("jobs", dead=1)


def test_a_put_works_in_a_partition_and_an_id_put_on_both_sides_runs_once(cluster, workers):
    cluster.partition("r1")
    assert workers[1].put("here", id="both").committed
    assert workers[1].drain() == ["both"]
    assert not workers[0].put("there", id="both").committed
    workers[0].put("only there", id="cut off")
    with pytest.raises(Unavailable, match="majority"):
        workers[0].take(wait=10)
    assert (counts := workers[0].counts()).stale and counts.ready == 2
    cluster.heal()
    cluster.converge()
    assert workers[2].drain() == ["cut off"]


def test_a_finished_task_leaves_its_id_for_a_time_and_then_nothing(cluster, workers):
    cluster.partition("r1")
    workers[0].put("a repeat that is late to arrive", id="a", keep=30)
    workers[1].put("x" * 1000, id="a", keep=30)
    assert workers[1].drain() == ["a"]
    assert len(cluster["r2"].store.get(tasks.key_of("jobs"), tasks.slot_of("a")).values[0]) < 40
    cluster.heal()
    cluster.converge()
    assert workers[2].put("again", id="a").repeated
    cluster.run_until(lambda: not any(replica.contents() for replica in cluster), "it to be forgotten", 200, every=1)
    assert workers[1].drain() == []
    assert not workers[2].put("anew", id="a").repeated
    assert workers[1].take().value == "anew"


def test_an_id_that_is_not_kept_can_be_put_again_at_once(workers):
    for number in range(3):
        workers[2].put(number, id="hourly", keep=0)
        task = workers[2].take()
        assert task.value == number
        workers[2].run(task.done())


def test_a_take_that_is_sent_again_gets_the_same_task(cluster, workers):
    for name in "abc":
        workers[0].put(name, id=name)
    assert workers[0].counts().ready == 3
    worker = next(each for each in workers if each.client.home != proposer_of(cluster).name)
    is_lost = iter([True])
    cluster.intercept = lambda _, to, message: (
        message.tag == "answer" and "b'ta'" in repr(message) and next(is_lost, False)
    )
    assert worker.take().attempts == 1 and next(is_lost, None) is None
    assert worker.counts() == task_listing.Counts("jobs", ready=2, running=1)


def test_a_late_copy_of_a_take_is_given_no_task(cluster, workers):
    workers[0].counts()
    proposer, copies = proposer_of(cluster).name, []
    worker = next(each for each in workers if each.client.home != proposer)
    cluster.intercept = lambda _, to, message: copies.append(message) if kind_of(message) == "propose" else None
    assert worker.take() is None
    worker.put("work")
    cluster.send(worker.client.home, [proposer], copies[0])
    cluster.run(1)
    assert worker.counts() == task_listing.Counts("jobs", ready=1)


def test_idle_takers_cost_next_to_nothing_and_a_put_wakes_a_live_one(cluster, workers):
    waiting = [each.client.spawn(each.plans.take(wait=600)) for each in workers * 17]
    cluster.run(1)
    before = cluster.messages.copy()
    cluster.run(60)
    sent = cluster.messages - before
    assert sent["accept"] == 0 and sent["propose"] + sent["quorumcheck"] < 60 * 6
    *dead, alive = waiting
    for task in dead:
        task.cancel()
    workers[0].put("work")
    assert cluster.run_until(lambda: alive.done, "the live worker", every=0.01) < 0.5
    assert alive.result.attempts == 1


def test_a_waiting_taker_follows_the_proposer_to_another_server(cluster, workers):
    workers[0].counts()
    gone = proposer_of(cluster)
    worker, putter = (each for each in workers if each.client.home != gone.name)
    waiting = worker.client.spawn(worker.plans.take(wait=600))
    cluster.run(1)
    gone.power_off()
    putter.put("work")
    assert cluster.run_until(lambda: waiting.done, "the worker") < 8
    assert waiting.result.value == "work"


def test_a_worker_sees_what_was_written_before_its_task_was_put(simulate):
    cluster = simulate(9, write=2)
    cluster.intercept = lambda sender, receiver, message: receiver == "r9" and message.tag in ("span", "progress")
    putter, worker = Worker(cluster, "r4"), Worker(cluster, "r9")
    putter.client.put("document", "text")
    putter.put("document")
    assert worker.client.get(worker.take().value).value == "text"


def test_a_take_reads_no_more_of_a_long_queue_than_of_a_short_one(cluster, workers, monkeypatch):
    def looked_at():
        workers[0].counts()
        cluster.converge()
        cluster.run(2)
        with monkeypatch.context() as patch:
            calls = count_reads(patch)
            workers[0].run(workers[0].take().done())
        return len(calls)

    workers[0].put("first")
    few = looked_at()
    workers[0].client.ask("r1", PutTasks("jobs", [tasks.NewTask(str(n), b"\0") for n in range(600)], None))
    assert 0 < looked_at() <= few + 1


def test_a_put_under_a_clock_that_is_ahead_waits_only_its_delay(cluster, workers):
    cluster.partition("r1")
    cluster["r1"].power_off()
    cluster["r1"].skew = 30 * tasks.DAY
    cluster["r1"].start()
    workers[0].put("work", delay=5)
    assert workers[0].listed()[0].due > workers[0].listed()[0].created + tasks.DAY
    cluster.heal()
    assert workers[1].take(wait=30)


def fill(worker, count, **how):
    for first in range(0, count, 500):
        new = [tasks.NewTask(f"bulk{n}", b"\0", **how) for n in range(first, min(count, first + 500))]
        worker.client.ask(worker.client.home, PutTasks("jobs", new, None))


def hold_back_news(cluster, replica):
    cluster.intercept = lambda _, to, message: to == replica and message.tag in ("span", "progress")


@pytest.mark.parametrize("is_cut_off", [False, True])
@pytest.mark.parametrize("ending", ["done", "dropped"])
def test_an_id_that_is_put_again_on_a_lagging_replica_is_a_new_task(simulate, ending, is_cut_off):
    cluster = simulate(9, write=2)
    first, second = Worker(cluster, "r1"), Worker(cluster, "r8")
    first.put("old", id="a", keep=0 if ending == "done" else tasks.DAY)
    task = first.take()
    if ending == "dropped":
        first.run(task.fail("no", retry=False))
    cluster.converge()
    hold_back_news(cluster, "r8")
    if is_cut_off:
        cluster.partition("r8")
    if ending == "done":
        first.run(task.done())
    else:
        assert cluster.operator().ask("r1", ChangeTasks("jobs", "drop", ["a"])).changed
    assert second.put("new", id="a").repeated == is_cut_off
    cluster.intercept = lambda *_: False
    cluster.heal()
    cluster.converge()
    assert first.take().value == "new" and first.take() is None


def test_repeats_on_a_replica_that_is_cut_off_change_nothing_and_do_not_pile_up(cluster, workers):
    workers[1].put("first", id="a")
    cluster.converge()
    cluster.partition("r1")
    assert all(workers[0].put(number, id="a").repeated for number in range(4))
    assert len(cluster["r1"].store.get(tasks.key_of("jobs"), tasks.slot_of("a")).versions) <= 2
    cluster.heal()
    cluster.converge()
    assert [each.value for each in workers[1].listed()] == ["first"] and workers[1].drain() == ["a"]


def test_done_on_the_minority_side_says_so_at_once_and_counts_if_the_cut_heals(cluster, workers):
    workers[0].put("work")
    task, began = workers[0].take(ttl=60), cluster.now
    cluster.partition("r1")
    with pytest.raises(Unavailable, match="majority") as raised:
        workers[0].run(task.done())
    assert cluster.now - began < 15 and "Nothing was written" not in str(raised.value)
    cluster.heal()
    cluster.run(10)
    assert workers[1].counts() == task_listing.Counts("jobs")
    workers[0].run(task.done())


@pytest.mark.parametrize("first", ["released", "failed", "done", "ran out"])
def test_an_attempt_ends_once_although_nobody_has_taken_the_task_again(cluster, workers, first):
    workers[0].put("work", id="a")
    task = workers[0].take(ttl=2)

    def end(how):
        workers[0].client.ask("r1", FinishTask("jobs", "a", task._tenure.lease_id, Ending(how)))

    for _ in range(2):
        cluster.run(2) if first == "ran out" else end(first)
        proposer_of(cluster).restart()
        workers[0].counts()
    for how in sorted({"released", "failed", "done"} - {first}):
        with pytest.raises(LeaseLost):
            end(how)
    assert workers[0].counts().unfinished == (first != "done")


def test_leases_on_tasks_go_on_while_a_new_proposer_reads_its_queue(cluster, workers, monkeypatch):
    fill(workers[0], 3000)
    task = workers[0].take(ttl=8)
    cluster.converge()
    sleep = Scheduler.sleep  # a step of long work now takes 4 s, as if the queue were 200 times as long
    monkeypatch.setattr(Scheduler, "sleep", lambda self, seconds=None: sleep(self, 4 if seconds is None else seconds))
    for replica in cluster:
        replica.restart()
    workers[0].run(task.renew())
    workers[0].run(task.done())
    with pytest.raises(Unavailable, match="still reading a long queue"):
        workers[0].take()
    assert workers[0].counts() == task_listing.Counts("jobs", ready=2999)


def test_a_decider_that_takes_over_has_the_queue_in_order_already(cluster, workers, monkeypatch):
    fill(workers[0], 1500)
    workers[0].put("urgent", priority=1)
    workers[0].counts()
    cluster.converge()
    (gone := proposer_of(cluster)).power_off()
    reads = count_reads(monkeypatch)
    assert next(each for each in workers if each.client.home != gone.name).take().value == "urgent"
    assert len(reads) < 50


def test_tasks_whose_leases_run_out_together_come_back_a_few_at_a_time(cluster, workers):
    fill(workers[0], 600)
    takes = [workers[number % 3].client.spawn(workers[number % 3].plans.take(ttl=20)) for number in range(600)]
    assert len({take.finish().id for take in takes}) == 600
    batches = []
    for replica in cluster:  # so that the next proposer finds them all run out
        replica.kill()
    cluster.run(25)
    cluster.intercept = lambda _, to, message: (
        batches.append(len(message.question.accepted.batch.bundle.rows())) if kind_of(message) == "accept" else None
    )
    for replica in cluster:
        replica.start()
    cluster.run_until(lambda: workers[0].counts().ready == 600, "them all", every=0.5)
    assert max(batches) <= 250


def test_a_worker_gets_the_last_workers_writes_and_a_task_whose_are_away_holds_up_no_other(simulate):
    cluster = simulate(9, write=1)
    cluster.intercept = lambda sender, receiver, message: message.tag in ("span", "progress")
    first, second = Worker(cluster, "r7"), Worker(cluster, "r8")
    second.put("begun", id="a", priority=1, backoff=0)
    second.put("fresh", id="b")
    second.counts()
    task = first.take()
    first.client.put("half", "done")
    cluster.blocked = {("r8", "r7")}
    first.run(task.fail("no"))
    with pytest.raises(Unavailable, match="last holder"):
        second.take(ttl=1)
    cluster.run(0.1)
    assert second.take(ttl=600).id == "b"
    cluster.blocked = set()
    assert second.take(wait=30).attempts == 2
    assert second.client.get("half").value == "done"


@pytest.mark.parametrize("fresh", [True, False])
def test_a_page_in_order_reads_only_its_own_tasks(cluster, workers, monkeypatch, fresh):
    fill(workers[0], 1200)
    workers[0].put("urgent", id="z", priority=1)
    cluster.converge()
    reads, listed, after = count_reads(monkeypatch), [], None
    for _ in range(2):
        page, after = cluster.operator().ask("r2", ListTasksInOrder("jobs", "ready", after, 2, fresh))
        listed += [each.id for each in page]
    assert listed == ["z", "bulk0", "bulk1", "bulk2"] and len(reads) == 4


def test_a_delay_that_ends_for_many_tasks_at_once_makes_them_all_ready(cluster, workers):
    fill(workers[0], 1200, delay=5)
    assert workers[1].counts() == task_listing.Counts("jobs", delayed=1200)
    cluster.run(6)
    assert workers[1].counts() == task_listing.Counts("jobs", ready=1200)


def count_reads(monkeypatch):
    reads, unpack = [], tasks.unpack
    monkeypatch.setattr(tasks, "unpack", lambda packed: reads.append(1) or unpack(packed))
    return reads


def test_the_pages_of_a_long_put_commit_with_the_last(cluster, workers, monkeypatch):
    monkeypatch.setattr(limits, "TASKS_AT_ONCE", 2)
    receipts = workers[0].put_many(range(7))
    assert all(each.committed and not each.repeated for each in receipts)
    cluster.partition("r1")
    pending = workers[0].put_many(range(7))
    assert not any(each.committed for each in pending)
    assert workers[1].drain() == [each.key for each in receipts]
    cluster.heal()
    cluster.converge()
    assert workers[1].drain() == [each.key for each in pending]


def test_a_page_does_not_commit_with_that_of_another_actor(workers, monkeypatch):
    monkeypatch.setattr(limits, "TASKS_AT_ONCE", 1)
    next(plan := workers[0].plans.put_many(["a", "b"]))
    plan.send(TasksPut(Outcome("before a reboot", 1, False, 1, ("s1",)), [True]))
    receipts = advance(plan, TasksPut(Outcome("after it", 1, True, 2, ("s1", "s2")), [True]), None).result
    assert [each.committed for each in receipts] == [False, True]


def test_a_deciders_take_needs_no_check_and_still_sees_what_a_majority_holds(cluster, workers):
    workers[0].put("usual", id="usual")
    workers[0].counts()
    cluster.converge()
    proposer = proposer_of(cluster).name
    putter, taker = (each for each in workers if each.client.home != proposer)
    cluster.blocked = {(putter.client.home, proposer)}
    cluster.intercept = lambda _, to, message: to == proposer and message.tag in ("span", "progress")
    putter.put("urgent", id="urgent", priority=1, w=1)
    cluster.run_until(lambda: taker.get("urgent", fresh=False), "a majority to hold it")
    sent, hold_back = [], cluster.intercept
    cluster.intercept = lambda *passing: sent.append(kind_of(passing[2])) or hold_back(*passing)
    assert taker.take().id == "urgent"
    assert "propose" in sent and "quorumcheck" not in sent


def test_two_of_five_deciders_do_not_say_that_a_queue_is_empty(simulate):
    cluster = simulate(5, servers=5)
    assert Worker(cluster, "r1").take() is None
    proposer = proposer_of(cluster).name
    beside, far, *_ = (name for name in cluster.replicas if name != proposer)
    cluster.converge()
    cluster.partition(proposer, beside)
    Worker(cluster, far).put("work", w=1)
    with pytest.raises(Unavailable):
        Worker(cluster, beside).take()
