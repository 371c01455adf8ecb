"""Promise 20: tasks that wait for others, results, cancelling, timeouts, pauses, and tasks that kill their workers."""

import pytest

from swarmctl.model.errors import LeaseLost
from swarmctl.model.keys.task_listing import Counts
from swarmctl.protocol.decided.queues.mending import TaskMender
from swarmctl.protocol.decided.queues.upkeep import Upkeep
from swarmctl.protocol.wire.queue_commands import MendTasks
from swarmctl.protocol.wire.queues import CountTasks
from tests.sim.cluster import kind_of, proposer_of
from tests.sim.knobs import turned
from tests.sim.promises.test_queues import Worker


@pytest.fixture
def cluster(simulate):
    return simulate(3, write=2)


@pytest.fixture
def workers(cluster):
    return [Worker(cluster, name) for name in ("r1", "r2", "r3")]


def states(worker, *ids):
    return [(task := worker.get(each)) and task.state for each in ids]


def depose(cluster):
    """Every replica restarts, with nothing in memory."""
    for replica in cluster:
        replica.power_off()
    for replica in cluster:
        replica.start()
    cluster.run(5)


def await_nothing_left(cluster):
    cluster.run_until(lambda: not any(replica.contents() for replica in cluster), "all to be forgotten", 300, every=1)


def test_a_join_runs_after_its_parts_and_their_results_last_as_long_as_it_needs_them(cluster, workers):
    planner, worker, other = workers
    side = other.client.plans.queue("other")
    planner.put("early", id="early", keep=5)
    worker.run(worker.take().done(0))
    planner.put("sum", id="join", after=["early", "a", ("other", "b")], keep=100)
    planner.put(1, id="a", keep=0)
    assert planner.counts() == Counts("jobs", ready=1, blocked=1) and planner.counts().unfinished == 2
    worker.run(worker.take().done({"n": 1}))
    cluster.run(40)
    depose(cluster)
    assert worker.take() is None
    other.run(side.put(2, id="b", keep=0))
    other.run(other.run(side.take()).done(2))
    join = worker.take(wait=5)
    assert (join.id, join.after) == ("join", ("early", "a", ("other", "b")))
    assert [worker.get("early").result, worker.get("a").result, other.run(side.get("b")).result] == [0, {"n": 1}, 2]
    worker.run(join.done(3))
    assert planner.wait("join", 5).result == 3
    cluster.run(1)
    assert states(planner, "early", "a") == [None, None]
    await_nothing_left(cluster)


def test_a_part_that_a_transaction_finishes_as_it_puts_the_join_is_kept(workers):
    workers[0].put(1, id="a", keep=0)
    plans = workers[0].client.plans
    opened = plans._transaction(plans, plans._receipt, None, None)
    opened.queue("jobs").put(2, id="join", after=["a"])
    opened.done(workers[0].take(), "result")
    workers[0].run(opened.commit())
    assert workers[1].take(wait=1).id == "join" and workers[1].get("a").result == "result"


def test_an_id_that_is_put_anew_while_its_result_is_needed_runs_afterwards(cluster, workers):
    worker = workers[0]
    worker.put(0, id="join", after=["a"])
    worker.put("first", id="a", keep=0)
    worker.run(worker.take().done(1))
    join = worker.take(wait=1)
    assert not worker.put("second", id="a", keep=0).repeated
    assert worker.take() is None and worker.get("a").result == 1
    worker.run(join.done())
    assert worker.take(wait=1).value == "second"


def test_a_join_and_a_waiter_see_what_the_parts_workers_committed(simulate):
    cluster = simulate(9, write=2)
    deaf = ["r8", "r9"]
    cluster.intercept = lambda sender, receiver, message: receiver in deaf and message.tag in ("span", "progress")
    part, join, waiter = (Worker(cluster, name) for name in ("r7", "r8", "r9"))
    join.put(0, id="join", after=["a"])
    part.put(1, id="a")
    task = part.take()
    deaf.append(proposer_of(cluster).name)  # or the join's replica would get the page along with its task
    assert part.client.put("page", 1).majority
    part.run(task.done())
    assert join.take(wait=1) and join.client.get("page").value == 1
    assert waiter.wait("a", 1) and waiter.client.get("page").value == 1


@pytest.mark.parametrize("state", ["dead", "cancelled"])
def test_a_task_ends_with_one_that_it_waits_for_and_is_retried_with_it(cluster, workers, state):
    planner, worker, _ = workers
    planner.put(0, id="a")
    planner.put_many({"b": 0, "c": 0}, after=["a"])
    planner.put(0, id="d", after=["b", "c"])
    if state == "dead":
        worker.run(worker.take().fail("no", retry=False))
    else:
        assert planner.cancel("a") == 1 and planner.cancel("a") == 0
    assert planner.wait("d", 5).state == state
    assert planner.get("b").cause == "a" and "'a'" in planner.get("b").error
    assert planner.retry("b") == 0
    if state == "dead":
        depose(cluster)
    assert planner.retry("a") == 1
    assert states(planner, *"abcd") == ["ready", "blocked", "blocked", "blocked"]
    assert [worker.run(worker.take(wait=1).done()) for _ in range(4)] and planner.get("d").state == "done"


def test_a_dropped_task_cancels_those_that_wait_and_a_new_one_of_its_id_is_another(cluster, workers):
    planner = workers[0]
    planner.put(0, id="a", keep=20)
    planner.put(0, id="b", after=["a"], keep=20)
    assert planner.drop("a") == 1
    assert states(planner, "a", "b") == [None, "cancelled"]
    assert not planner.put(1, id="a", keep=20).repeated
    assert planner.drain() == ["a"] and planner.wait("b", 1).state == "cancelled"
    cluster.run(25)
    assert cluster.operator().ask("r1", CountTasks(None)) == []
    await_nothing_left(cluster)


def test_a_cycle_dies_and_says_so_also_when_it_is_retried(cluster, workers):
    for worker, (own, other) in zip(workers, ["ab", "bc", "ca"], strict=True):
        worker.put(0, id=own, after=[other])
    workers[0].put(0, id="behind", after=["a"])
    for _ in range(2):
        assert workers[0].wait("behind", 5).state == "dead"
        cluster.run(1)
        (first,) = [each for each in workers[0].listed() if not each.cause]
        assert "cycle" in first.error and workers[0].counts() == Counts("jobs", dead=4)
        assert workers[0].retry(first.id) == 1
        assert workers[0].counts() == Counts("jobs", blocked=4)


def test_a_task_dies_if_one_that_it_waits_for_stays_unknown(cluster, workers):
    workers[0].put(0, id="join", after=["tpyo"], keep=30)
    assert workers[0].wait("join", 28) is None
    assert "'tpyo', which nobody put" in workers[0].wait("join", 5).error


def test_a_cancelled_tasks_holder_hears_at_once_and_nobody_overlaps_it(cluster, workers):
    planner, holder, other = workers
    planner.put(0, id="a")
    task = holder.take(600)
    tending = holder.client.spawn(task._tend())
    cluster.run(1)
    assert planner.cancel(prefix="a") == 1
    cluster.run(0.1)
    assert tending.done and task.lost
    assert planner.get("a").state == "cancelled" and planner.retry("a") == 1
    task = holder.take(600)
    assert planner.cancel("a") == planner.retry("a") == 1
    assert other.take() is None and planner.drop("a") == 0
    with pytest.raises(LeaseLost, match="cancellation"):
        holder.run(task.done())
    assert other.take().attempts == 1


def test_a_task_that_is_cancelled_as_it_is_unblocked_stays_cancelled(cluster, workers, monkeypatch):
    def cancel_first(upkeep):
        """As a cancellation's job does if it comes just before, in the same batch."""
        mender = TaskMender(upkeep._env, upkeep._slots, upkeep._proposer)
        mender.mend(MendTasks("planner", "jobs", "cancel", ["join"]))
        do_some(upkeep)

    workers[0].put(0, id="part")
    workers[0].put(0, id="join", after=["part"])
    task, do_some = workers[0].take(), Upkeep._do_some
    cluster.run(1)
    monkeypatch.setattr(Upkeep, "_do_some", lambda upkeep: (monkeypatch.undo(), cancel_first(upkeep)))
    workers[0].run(task.done())
    cluster.run(1)
    assert workers[0].get("join").state == "cancelled"


def test_a_part_is_let_go_in_a_batch_that_drops_a_task_which_once_named_it(cluster, workers, monkeypatch):
    def drop_first(upkeep):
        monkeypatch.undo()
        TaskMender(upkeep._env, upkeep._slots, upkeep._proposer).mend(MendTasks("planner", "jobs", "drop", ["join"]))
        upkeep._do_some()

    worker = workers[0]
    worker.put(0, id="part", keep=0)
    worker.put(0, id="join", after=["part", "never"])
    assert worker.cancel("join") == worker.retry("join") == 1
    assert worker.drain() == ["part"]
    cluster.run(1)
    monkeypatch.setattr(Upkeep, "_do_some", drop_first)
    worker.cancel("join")
    cluster.run(1)
    assert states(worker, "part", "join") == [None, None]


def test_a_repeated_put_does_not_undo_a_cancellation(cluster, workers):
    cluster.partition("r1")
    workers[0].put(0, id="a")
    workers[0].put(0, id="b", after=["c"])
    workers[1].put(0, id="a")
    workers[1].put(0, id="b", after=["c"], keep=0)
    assert workers[1].cancel("a") == 1 and workers[1].wait("b", 1).state == "dead"
    cluster.heal()
    cluster.converge()
    assert states(workers[0], "a", "b") == ["cancelled", "dead"]


def test_an_attempt_fails_at_its_timeout_also_across_a_failover(cluster, workers):
    workers[0].put(0, id="a", timeout=20, max_attempts=1)
    task = workers[1].take(60)
    depose(cluster)
    assert workers[2].counts().running == 1
    cluster.run(30)
    assert workers[2].take() is None and workers[2].get("a").state == "running"
    with pytest.raises(LeaseLost, match="timeout"):
        workers[1].run(task.renew())
    assert "`timeout` of 20 s" in workers[2].wait("a", 1).error


def test_a_task_that_is_taken_from_a_silent_holder_loses_no_attempt(cluster, workers):
    workers[0].put(0, id="a", max_attempts=1)
    task = workers[1].take(10)
    assert workers[0].release("a") == 1
    assert workers[2].take() is None
    assert workers[2].take(wait=15).attempts == 1 and not task.remaining


def test_a_paused_queue_hands_out_nothing_until_it_is_resumed(cluster, workers):
    workers[0].pause()
    workers[0].put(0, id="a")
    depose(cluster)
    assert workers[1].counts() == Counts("jobs", ready=1, paused=True)
    assert [each.id for each in workers[1].listed()] == ["a"]
    taking = workers[1].client.spawn(workers[1].plans.take(wait=60))
    cluster.run(5)
    assert not taking.done
    workers[2].resume()
    cluster.run(0.1)
    assert taking.result.id == "a"


@pytest.mark.parametrize("attempts", [2, 5])
def test_a_task_that_kills_its_worker_takes_no_other_with_it(cluster, workers, attempts):
    planner, worker, _ = workers
    planner.put_many({"poison": 0} | {f"t{number}": 0 for number in range(20)}, max_attempts=attempts)
    while planner.counts().unfinished:
        threads = [worker.client.spawn(worker.plans.take(5)) for _ in range(4)]
        held = [task for each in threads if (task := each.finish())]
        if any(task.id == "poison" for task in held):
            cluster.run(6)
        else:
            for task in held:
                worker.run(task.done())
    assert [(each.id, each.state) for each in planner.listed()] == [("poison", "dead")]


def test_takes_that_share_a_batch_give_an_agent_one_suspect(cluster, workers):
    workers[0].put_many({"a": 0, "b": 0}, max_attempts=2)
    assert workers[0].take(1) and workers[0].take(1)
    cluster.run(3)
    worker = Worker(cluster, proposer_of(cluster).name)
    others = worker.client.plans.queue("others")
    worker.run(others.put(0))
    busy = worker.client.spawn(others.take())  # they both wait behind its batch
    threads = [worker.client.spawn(worker.plans.take()) for _ in range(2)]
    assert busy.finish() and sum(bool(each.finish()) for each in threads) == 1


def test_waiting_costs_nothing_while_nothing_changes(cluster, workers):
    workers[0].put_many({"a": 0, "b": 0}, max_attempts=2)
    lapsed = [workers[1].take(1), workers[1].take(1)]
    cluster.run(2)
    assert not any(lapsed) and workers[1].take(600)
    workers[0].put(0, id="join", after=["a", "b"])
    away = next(each for each in workers[::2] if each.client.home != proposer_of(cluster).name)
    waiting = [away.client.spawn(away.plans.wait("join")), workers[1].client.spawn(workers[1].plans.take(wait=600))]
    cluster.run(1)
    sent = []
    cluster.intercept = lambda sender, receiver, message: sent.append(kind_of(message))
    cluster.run(60)
    assert 0 < sum("propose" in str(each) for each in sent) <= 12 and not any("accept" in str(each) for each in sent)
    assert not any(each.done for each in waiting)


def test_a_large_job_is_joined_cancelled_retried_and_forgotten_in_steps(simulate):
    with turned("small steps", "small pages", "small ranges", "eager collection"):
        cluster = simulate(3, write=2, step_limit=59)
        planner, parts = Worker(cluster, "r1"), [f"part/{number}" for number in range(100)]
        planner.put(0, id="gate", keep=60)
        planner.put(0, id="join", after=parts, keep=60)
        planner.put_many(dict.fromkeys(parts, 0), after=["gate"], keep=60)
        assert planner.cancel("gate") == 1 and planner.wait("join", 5).state == "cancelled"
        depose(cluster)
        assert planner.retry("gate") == 1
        assert planner.cancel(prefix="part/") == planner.retry(prefix="part/") == 100
        for _ in range(102):
            planner.run(planner.take(wait=5).done())
        assert planner.get("join").state == "done"
        cluster.run_until(lambda: not planner.get("part/0"), "the parts to be forgotten", 100, every=10)
