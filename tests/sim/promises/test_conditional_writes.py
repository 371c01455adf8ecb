"""Promises 14 to 17: conditional writes are linearizable, take effect once, and see what a majority holds."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest

from swarmctl.api.plan import Pause
from swarmctl.api.updates import latest
from swarmctl.model.encoding.values import decode
from swarmctl.model.errors import Conflict, InvalidInput, NotShardable, OutcomeUnknown, Unavailable
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import covers
from swarmctl.protocol.consensus import client as consensus_client
from swarmctl.protocol.wire.consensus import Accept, Prepare
from swarmctl.protocol.wire.messages import Ask
from tests.sim.cluster import dropping, kind_of, member, only, proposer_of, roles
from tests.sim.replica import Replica


def step(n):
    return n + 1


def test_contending_updates_take_turns_with_about_one_retry_each(simulate):
    cluster, stored, calls = simulate(9), Counter(), []

    def counting(client):
        while stored.total() < 180:
            yield from client.plans.update("k", lambda n: calls.append(n) or n + 1, default=0)
            stored[client.agent] += 1

    for task in [client.spawn(counting(client)) for client in map(cluster.client, cluster.replicas)]:
        task.finish()
    assert cluster.client("r1").get("k", fresh=True).value == stored.total()
    # Not all equal: of those in one batch, the nearest is the first back in line.
    assert min(stored.values()) >= 0.8 * stored.total() / 9
    assert len(calls) <= 2 * stored.total()


def counting_on(cluster, names, each, function=step):
    """Tasks that contend for one key."""

    def counting(client):
        for _ in range(each):
            yield from client.plans.update("k", function, default=0, merge=latest)

    return [client.spawn(counting(client)) for client in map(cluster.client, names)]


def is_previewed(proposer, value):
    """Whether an `update` was given this value from a batch that is still open."""
    proposing = proposer.node and proposer.node._consensus.proposer
    if not (proposing and proposing.term and proposing.term.next_job and not proposing.term.next_job.done):
        return False
    slot = proposing.draft.written("k", kinds.REGISTER)
    return bool(slot) and decode(slot.live[0].value) == value


def test_a_guess_at_a_hot_key_never_counts_and_is_not_made_again_once_the_line_has_gone(simulate):
    cluster, seen = simulate(9), []
    client, others = cluster.client("r9"), counting_on(cluster, ["r4", "r5", "r6", "r7"] * 3, 50)
    cluster.run(0.05)
    client.transact(lambda tx: tx.get("k"))
    while others:
        others.pop().cancel()
    guess = client.plans._hot_keys.guess("k", client.plans._now())
    cluster.run(2)
    cluster.client("r1").shard("k", "counter")
    cluster.converge()
    client.plans._hot_keys.note({"k": guess}, client.plans._now(), are_hot=True)
    total = client.get("k").value

    def counted_step(n):
        seen.append(None)
        return n + 1

    for calls in (2, 3):  # made as a plain write, the first call's step would have come from a stale value
        client.update("k", counted_step)
        assert len(seen) == calls
    assert client.get("k").value == total + 2


def guessing_at_a_decider(cluster):
    """A client that takes "k" for hot."""
    client = cluster.client(roles(cluster)[1])
    client.update("k", step, default=0)
    cluster.converge()
    slots = list(cluster[client.home].slots("k").items())
    client.plans._hot_keys.note({"k": slots}, client.plans._now(), are_hot=True)
    return client


def test_a_guess_at_a_decider_needs_no_quorum_check_and_its_turn_still_sees_what_a_majority_holds(simulate):
    client = guessing_at_a_decider(cluster := simulate(3, write=2))
    first, _, third = roles(cluster)
    cluster.intercept = lambda _, to, message: to == first and kind_of(message) in ("span", "progress")
    cluster.client(third).put("k", 50, w=1)
    cluster.run_until(lambda: client.get("k").value == 50, "a majority to hold it", every=0.01)
    cluster.messages.clear()
    assert client.update("k", step).value == 51
    assert (cluster.messages["propose"], cluster.messages["quorumcheck"]) == (2, 0)


def test_a_guess_that_is_cut_off_says_quickly_that_nothing_was_written(simulate):
    client = guessing_at_a_decider(cluster := simulate(3, write=2))
    cluster.partition(client.home)
    began = cluster.now
    with pytest.raises(Unavailable, match="Nothing was written"):
        client.update("k", step)
    assert cluster.now - began < 5


def test_a_guess_does_not_say_that_of_an_op_id_that_is_in_doubt(simulate):
    client = guessing_at_a_decider(cluster := simulate(3, write=2))
    hot_keys = client.plans._hot_keys
    guess = hot_keys.guess("k", client.plans._now())
    hot_keys.note({"k": guess}, client.plans._now(), are_hot=False)
    cluster.intercept = lambda _, __, message: kind_of(message) == "accept" and not cluster.partition(client.home)
    with pytest.raises(OutcomeUnknown):
        client.update("k", step, op_id="once")
    hot_keys.note({"k": guess}, client.plans._now(), are_hot=True)
    with pytest.raises(OutcomeUnknown):
        client.update("k", step, op_id="once")


def test_updates_in_a_line_share_batches(simulate):
    cluster = simulate(9)
    term = proposer_of(cluster).node._consensus.proposer.term
    before = term.number
    for task in counting_on(cluster, cluster.replicas, 10):
        task.finish()
    assert cluster.client("r1").get("k", fresh=True).value == 90
    assert term.number - before < 30


def test_an_update_that_went_on_from_a_lost_batch_is_done_again(simulate):
    cluster = simulate(9)
    proposer, late = proposer_of(cluster), cluster.client("r9")
    others = counting_on(cluster, ["r5", "r6", "r8"], 50)

    def step_and_lose(value):
        if late.home == "r9" and others and is_previewed(proposer, value):
            proposer.restart()
            late.home = "nowhere for now"
        return value + 1

    def counting():
        while late.home == "r9" and others:
            yield from late.plans.update("k", step_and_lose, default=0)
            yield Pause(0.02 * cluster.random.random())  # so that it is not always the first of a batch

    task = late.spawn(counting())
    cluster.run_until(lambda: late.home != "r9", "a preview", timeout=1, every=0.0002)
    while others:
        others.pop().cancel()
    for name in ("r5", "r6", "r8"):
        cluster[name].power_off()
    # It takes the dot of the write that was lost.
    before = cluster.client(proposer.name).update("k", lambda value: value + 1000).value
    late.home = "r9"
    task.finish()
    assert late.get("k", fresh=True).value == before + 1


def test_an_error_that_a_lost_value_caused_is_not_raised(simulate):
    cluster = simulate(9)
    proposer = proposer_of(cluster)

    def step_or_raise(value):
        if is_previewed(proposer, value):
            proposer.power_off()
            raise ArithmeticError
        return value + 1

    for task in counting_on(cluster, ["r5", "r6", "r8", "r9"], 5, step_or_raise):
        task.finish()
    assert proposer.node is None and cluster.client("r5").get("k", fresh=True).value == 20


def test_a_batch_that_is_kept_open_hides_no_plain_write(simulate):
    cluster = simulate(9, write=2)
    tasks = counting_on(cluster, ["r4", "r5", "r6", "r7"] * 6, 10)
    writer = cluster.client(roles(cluster)[0])
    while not all(task.done for task in tasks):
        cluster.run(0.007)  # into the next batch
        assert writer.put("k", 0).majority
        with suppress(Conflict):  # with no time to wait in line, it is judged in the open batch
            writer.update("k", step, merge=latest, deadline=0)
    assert not any(task.error for task in tasks)


def test_a_writer_that_stalls_loses_its_turn(simulate):
    cluster = simulate(3)
    stalling = cluster.client("r2")
    cluster.partition("r2")
    cluster.client("r1").update("k", step, default=0)
    dropping(cluster, "span", "progress", "decided", "accept")
    cluster.heal()
    task = stalling.spawn(stalling.plans.update("k", lambda n: (n and task.cancel()) or 1, default=0))
    cluster.run_until(lambda: task.done, "its second attempt", every=0.001)
    cluster.intercept, began = None, cluster.now
    assert cluster.client("r3").update("k", step).value == 2
    assert cluster.now - began < 0.5


def test_the_minority_is_told_quickly_that_nothing_was_written(simulate):
    cluster = simulate(6)
    proposer = proposer_of(cluster)
    cluster.partition(*[each.name for each in cluster if each.server == proposer.server])
    for name in (proposer.name, f"r{int(proposer.name[1:]) + 3}"):
        began = cluster.now
        with pytest.raises(Unavailable, match="Nothing was written"):
            cluster.client(name).update("k", step, default=0)
        assert cluster.now - began < 3
    cluster.heal()
    assert not cluster.client("r1").get("k", fresh=True)


def test_the_minority_cannot_shard_a_key_under_the_majoritys_updates(simulate):
    cluster = simulate(3)
    cluster.client("r1").update("k", step, default=0)
    cluster.partition("r3")
    with pytest.raises(Unavailable):
        cluster.client("r3").shard("k", "counter")
    assert cluster.client("r1").update("k", step).value == 2


@pytest.mark.parametrize("op_id", [None, "task-41"])
def test_a_resend_after_a_failover_finds_its_write(simulate, op_id):
    cluster = simulate(6)
    first, second, _ = roles(cluster)
    home = f"r{int(second[1:]) + 3}"
    cluster.intercept = lambda sender, receiver, message: (
        (sender, receiver) == (first, home) and bool(cluster[first].slots("k"))
    )
    client = cluster.client(home)
    task = client.spawn(client.plans.update("k", step, default=0, op_id=op_id))
    cluster.run(0.1)
    cluster[first].power_off()
    cluster.client(second).update("k", lambda n: n + 10)
    cluster[home].restart()
    assert (task.finish().value, task.result.repeated) == (1, False)
    assert client.get("k", fresh=True).value == 11


@pytest.mark.parametrize("op_id", [None, "once"])
@pytest.mark.parametrize("exists", [False, True], ids=["new key", "existing key"])
def test_a_write_in_doubt_is_not_made_again_as_a_plain_one_after_sharding(simulate, op_id, exists):
    cluster = simulate(6)
    client = cluster.client("r5")
    if exists:
        client.put("k", 0, w="all")
    before = cluster["r5"].slots("k")
    task = client.spawn(client.plans.update("k", step, default=0, op_id=op_id))
    cluster.run_until(lambda: any(each.slots("k") != before for each in cluster), "the decision", every=0.0002)
    client.home = "nowhere for now"
    cluster["r5"].restart()
    cluster.client("r1").shard("k", "counter")
    cluster.converge()
    cluster.partition("r5")
    client.home = "r5"
    cluster.run_until(lambda: task.done, "the resend")
    assert not task.result.repeated if op_id else isinstance(task.error, OutcomeUnknown)
    cluster.heal()
    assert client.get("k", fresh=True).value == 1


def test_a_late_copy_of_a_refused_write_is_refused_too(simulate):
    cluster, copies = simulate(6), []
    cluster.client("r1").put("k", 1)
    cluster.intercept = lambda *sent: kind_of(sent[2]) == "propose" and copies.append(sent)
    with pytest.raises(Conflict, match="exists"):
        cluster.client("r4").put("k", 2, if_absent=True)
    cluster.intercept = None
    cluster.client("r1").delete("k")
    sender, receiver, copy = next(sent for sent in copies if sent[0] == "r4")
    cluster.send(sender, [receiver], copy)
    cluster.run(1)
    assert not cluster.client("r1").get("k", fresh=True)


def test_a_condition_sees_a_plain_write_that_only_the_other_deciders_hold(simulate):
    cluster = simulate(3, write=2)
    first, second, third = roles(cluster)
    cluster.partition(first)
    assert cluster.client(second).put("k", 1).majority
    dropping(cluster, "span", "progress")
    cluster.heal()
    with pytest.raises(Conflict):
        cluster.client(first).put("k", 2, if_absent=True)
    assert cluster.client(third).update("k", step).value == 2


def test_the_default_w_waits_for_a_majority_of_the_deciders(simulate):
    cluster = simulate(10, servers=5, write=2)
    assert all(cluster.client(name).put(name, 1).majority for name in cluster.replicas)
    assert not cluster.client("r10").put("k", 1, w=1).majority
    cluster.partition("r1", "r2", "r3")
    receipt = cluster.client("r10").put("k", 2)
    assert (receipt.committed, receipt.majority) == (True, False)


def test_a_plain_write_that_a_condition_did_not_see_survives_as_a_sibling(simulate):
    cluster = simulate(3, write=2)
    cluster.partition("r3")
    cluster.client("r3").put("k", "minority")
    cluster.client("r1").put("k", "majority", if_absent=True)
    cluster.heal()
    cluster.converge()
    with pytest.raises(Conflict, match="merge"):
        cluster.client("r2").update("k", str.upper)
    assert cluster.client("r2").update("k", "+".join, merge=sorted).value == "majority+minority"


def test_a_fresh_read_takes_one_round_trip(simulate):
    cluster = simulate(30)
    cluster.client("r29").update("k", step, default=0)
    cluster.weather.latency, began = 0.02, cluster.now
    assert cluster.client("r30").get("k", fresh=True).value == 1
    assert cluster.now - began < 0.05


def test_a_function_is_not_failed_by_a_stale_value(simulate):
    cluster = simulate(6)
    cluster.client("r4").put("budget", 0, w="all")
    dropping(cluster, "span", "progress")
    cluster.client("r5").update("budget", lambda _: 5, w=1)
    assert cluster.client("r4").update("budget", lambda n: 10 // n).value == 2


def test_a_function_that_returns_nothing_is_refused(simulate):
    client = simulate(1, servers=1).client("r1")
    client.put("k", {"a": 1})
    with pytest.raises(InvalidInput, match="returned None"):
        client.update("k", lambda d: d.update(b=2))
    assert client.get("k").value == {"a": 1}


@pytest.mark.parametrize("write", ["incr", "put", "append", "add"])
def test_a_conditional_delete_is_refused_once_the_key_has_changed(simulate, write):
    cluster = simulate(3, write=2)
    first, second = cluster.client("r1"), cluster.client("r2")
    getattr(first, write)("k", 1)
    context = first.get("k").context
    getattr(second, write)("k", 2)
    with pytest.raises(Conflict):
        first.delete("k", if_match=context)
    first.delete("k", if_match=first.get("k").context)
    assert not second.get("k", fresh=True)


def test_a_field_that_was_read_before_the_base_changed_is_read_again(simulate):
    cluster = simulate(3)
    first, second = cluster.client("r1"), cluster.client("r2")
    first.put("k", {"x": 1, "y": 1})
    context = first.get("k").context
    second.update("k", lambda d: {**d, "x": d["x"] + 1})
    second.shard("k", "map")
    with pytest.raises(Conflict):
        first.put("k", {"x": 2, "y": 1}, if_match=context)
    context = first.get("k").context
    second.update("k", lambda d: {**d, "y": 5})
    first.put("k", {"x": 3, "y": 1}, if_match=context)
    assert first.get("k", fresh=True).value == {"x": 3, "y": 5}
    with pytest.raises(NotShardable, match="one in each"):
        first.update("k", lambda d: {"x": 0, "y": 0})


def test_a_decider_whose_disk_was_rolled_back_stays_out(simulate):
    cluster = simulate(3, write=2)
    first, second, third = roles(cluster)
    copy = cluster[second].copy_disk()
    cluster.partition(third)
    cluster.client(first).update("k", step, default=0)
    cluster[second].power_off()
    cluster[second].put_back(copy)
    only(cluster, f"{first}>{second}", f"{second}>{first}")
    cluster[second].start()
    cluster.run(15)
    assert not cluster[second].node.describe().votes
    cluster.heal()
    cluster.run_until(lambda: cluster[second].node.describe().votes, "it to recover")


def test_a_lost_decider_of_five_waits_out_the_votes_that_it_may_have_cast(simulate):
    cluster = simulate(5, servers=5)
    cluster.partition("r5")
    cluster["r2"].wipe()
    cluster["r2"].start()
    assert cluster.run_until(lambda: cluster["r2"].store.state.memory == "whole", "it to vote") > 10


def test_deciders_that_changed_too_far_decide_only_when_forced(simulate):
    cluster = simulate(3, write=1)
    token = cluster.client("r1").claim("task", 1).token
    cluster.converge()
    for name in ("r1", "r2"):
        cluster.replicas.pop(name).power_off()
    alone = replace(cluster.config, members=cluster.config.members[2:], number=2, epoch=2)
    cluster.oracle.configs += [alone, forced := replace(alone, number=3, epoch=3, forced_epoch=3)]
    cluster["r3"].reconfigure(alone)
    with pytest.raises(Unavailable):
        cluster.client("r3").claim("task", 1)
    cluster["r3"].reconfigure(forced)
    assert cluster.client("r3").claim("task", 1).token > token + 10**15


@pytest.mark.parametrize("is_noticed", [True, False])
def test_a_last_decider_that_is_put_back_to_when_there_were_three_decides_again(simulate, is_noticed):
    cluster = simulate(3, write=1)
    copy, config = cluster["r1"].copy_disk(), cluster.config
    for gone in ("r3", "r2"):
        config = replace(config, members=config.members[:-1], number=config.number + 1, epoch=config.epoch + 1)
        cluster.oracle.configs.append(config)
        cluster.replicas.pop(gone).power_off()
        for replica in cluster:
            replica.reconfigure(config)
        cluster.run_until(lambda: all(each.node.describe().votes for each in cluster), "the new epoch")
    token = cluster.client("r1").claim("task", 1).token
    if not is_noticed:
        cluster["r1"].power_off()
    cluster["r1"].put_back(copy)
    cluster["r1"].start()
    assert cluster.client("r1").claim("task", 1).token > token


def test_a_new_decider_does_not_vote_before_it_knows_what_was_decided(simulate):
    cluster = simulate(1, servers=1)
    cluster.client("r1").update("k", step, default=0)
    larger = replace(cluster.config, members=(*cluster.config.members, member(2, "s2")), number=2, epoch=2)
    cluster.oracle.configs.append(larger)
    cluster.replicas["r2"] = Replica(cluster, larger.members[1], larger)
    cluster["r2"].start()
    cluster.run(5)
    assert cluster["r2"].store.state.memory == "lost"
    cluster["r1"].reconfigure(larger)
    assert cluster.client("r2").update("k", step, merge=latest).value == 2


def test_a_vote_outlasts_a_crash_of_its_decider(simulate):
    cluster = simulate(3, write=2)
    first, second, third = roles(cluster)
    cluster.partition(third)
    dropping(cluster, "span", "progress", "decided")
    cluster.client(first).put("k", 1, if_absent=True, w=1)
    cluster[first].power_off()
    cluster[second].restart()
    cluster.heal()
    with pytest.raises(Conflict):
        cluster.client(third).put("k", 2, if_absent=True)


def test_a_deposed_proposer_gets_nothing_accepted(simulate):
    cluster = simulate(3)
    first, second, _ = roles(cluster)
    accepted = cluster[second].store.state.accepted
    cluster.send(first, [second], Ask(1, Prepare(accepted.ballot._replace(round=9), 0)))
    cluster.run(0.01)
    cluster.send(first, [second], Ask(2, Accept(accepted._replace(batch=accepted.batch._replace(number=5)), 0)))
    cluster.run(0.01)
    assert (cluster[second].store.state.promised.round, cluster[second].store.state.accepted) == (9, accepted)


def test_a_decider_votes_only_in_its_own_epoch(simulate):
    cluster = simulate(3)
    promised = cluster["r2"].store.state.promised
    cluster.send("r1", ["r2"], Ask(1, Prepare(promised._replace(epoch=2), 0)))
    cluster.run(0.01)
    assert cluster["r2"].store.state.promised == promised


def test_a_batch_that_was_not_decided_leaves_its_dots_unused(simulate):
    cluster = simulate(3, write=2)
    first, second, third = roles(cluster)
    client = cluster.client(first)
    client.update("k", step, default=0)
    dropping(cluster, "accept")
    client.spawn(client.plans.put("lost", 1, if_absent=True))
    cluster.run(0.05)
    proposed = cluster[first].store.state.proposed
    cluster.partition(first)
    cluster.intercept = None
    cluster.client(second).update("k", step)
    cluster[cluster[third].store.state.promised.proposer].kill()
    cluster.heal()
    cluster.client(first).update("k", step)
    assert proposer_of(cluster).name == first
    assert not covers(cluster[first].store.progress, proposed)


def test_a_lone_deciders_batch_reaches_no_peer_before_its_vote_is_on_the_disk(simulate):
    cluster = simulate(3, servers=1)
    client = cluster.client("r1")
    client.put("k", 1, if_absent=True)
    cluster["r1"].crash_point = "before the fsync"
    client.spawn(client.plans.update("k", lambda n: n + 1))
    cluster.run(0.1)
    assert cluster["r1"].node is None
    assert [cluster.client(name).get("k").value for name in ("r2", "r3")] == [1, 1]


def test_the_deciders_keep_a_write_until_its_answer_is_on_the_disk_of_the_agents_replica(simulate, monkeypatch):
    monkeypatch.setattr(consensus_client, "_STORED_AT_ONCE", 1)
    cluster = simulate(3)
    cluster.run(3)
    proposer = next(each for each in cluster if each.node._consensus.proposer.term)
    home = next(each for each in cluster if each is not proposer)
    client, made = cluster.client(home.name), proposer.node._consensus.proposer.term.applied
    client.spawn(client.plans.update("k", lambda n: n + 1, default=0))
    cluster.run_until(lambda: made, "the proposer to make it", every=0.0001)
    (lane,) = made
    cluster.run_until(lambda: lane not in made, "the proposer to forget it", every=0.0001)
    home.restart()
    assert home.store.operation(lane)


def test_a_lagging_replicas_tombstone_for_an_expired_value_is_no_change(simulate):
    cluster = simulate(6)
    client = cluster.client("r2")
    client.put("k", "old", ttl=1, w="all")
    cluster.blocked = {(sender, receiver) for sender in cluster.replicas for receiver in ("r1",)}
    client.put("k", "new", w=2)
    cluster.blocked = set()
    cluster.intercept = lambda _, receiver, message: receiver == "r1" and kind_of(message) in ("span", "progress")
    read = client.get("k")
    cluster.run_until(lambda: not cluster["r1"].slots("k")[kinds.REGISTER].live, "r1's tombstone")
    cluster.intercept = None
    cluster.converge()

    assert client.put("k", "newer", if_match=read.context).committed


def test_a_proposal_that_is_never_answered_is_given_up_after_twenty_seconds(simulate):
    cluster = simulate(3)
    client, began = cluster.client(roles(cluster)[1]), cluster.now
    client.plans._timeout = 600
    dropping(cluster, "propose")

    with pytest.raises(OutcomeUnknown, match="may have been made"):
        client.update("k", step, default=0, deadline=1)
    assert 20 <= cluster.now - began < 25
