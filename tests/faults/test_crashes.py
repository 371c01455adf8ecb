"""Replicas that are killed, frozen, wiped or put back in time, while agents write."""

import shutil
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace

import pytest

from swarmctl.client.blocking import Swarm
from swarmctl.model.errors import OutcomeUnknown, SwarmError, Unavailable
from swarmctl.protocol.wire.frames import FrameReader, frame
from tests.faults.meddling import check_ledger, log_of, replica_command, settle, status, sync
from tests.faults.raw import Raw
from tests.support.waiting import wait_for


def test_kill_9_under_load_loses_no_write_and_repeats_none(trio, ledger):
    ledger.start(*trio.agents)
    actors = [status(trio, name).actor for name in trio.agents]
    for victims in (["agent-1"], ["agent-2", "agent-3"], trio.agents):
        ledger.advance()
        trio.kill(*victims)
        trio.up()
    ledger.advance()
    check_ledger(trio, ledger)
    assert ledger.errors == []
    assert [status(trio, name).actor for name in trio.agents] == actors


def test_a_frozen_replica_leaves_writes_pending_and_they_commit_when_it_thaws(trio, ledger):
    ledger.start(*trio.agents)
    client = trio.connect("agent-1")
    trio.kill("agent-3", signal=signal.SIGSTOP)
    try:
        receipt = client.put("frozen", 1, w="all")
        assert not receipt.committed and "s3" not in receipt.servers
        assert client.put("two-will-do", 1, w=2).wait(30)
        wait_for(lambda: client.members()[2].state != "alive", "agent-3 to be suspected")
        assert trio.connect("agent-2").get("two-will-do").value == 1
    finally:
        trio.kill("agent-3", signal=signal.SIGCONT)
    assert receipt.wait(30) and receipt.copies == 3
    check_ledger(trio, ledger)
    assert ledger.errors == []


@pytest.mark.parametrize("fate", ["old copy", "wiped"])
def test_a_store_that_forgot_its_writes_does_not_issue_their_dots_again(trio, tmp_path, fate):
    client, folder = trio.connect("agent-3"), trio.data_dir("agent-3")

    def write(numbers):
        assert all(client.append(fate, number).wait(30) for number in numbers)

    write(range(1, 6))
    trio.kill("agent-3", signal=signal.SIGTERM)
    shutil.copy(trio.store("agent-3"), tmp_path / "copy")
    trio.up()
    write(range(6, 11))
    actor = status(trio, "agent-3").actor
    trio.kill("agent-3")
    for path in folder.glob("store.sqlite3*"):
        path.unlink()
    if fate == "old copy":
        shutil.copy(tmp_path / "copy", trio.store("agent-3"))
    trio.cut("s3")
    trio.up()

    receipt = client.append(fate, "X")  # on a connection that died while idle, which puts nothing in doubt
    assert not receipt.committed and status(trio, "agent-3").actor != actor
    trio.heal()
    assert receipt.wait(30)
    settle(trio)
    assert trio.connect("agent-1").get(fate).value == [*range(1, 11), "X"]


@contextmanager
def losing_the_first_reply(swarm, agent):
    """Gives a client, and an event that is set when its first request has been answered and the answer dropped."""
    endpoint, lost, may_go_on = swarm.endpoint(agent), threading.Event(), threading.Event()

    def relay(listener):
        with listener.accept()[0] as near, Raw(endpoint) as far:
            reader = FrameReader(4096)
            for is_handshake in (True, True, False):
                while (message := reader.next()) is None:
                    reader.feed(near.recv(4096))
                answer = far.ask(message)
                if is_handshake:
                    near.sendall(frame(answer))
            assert answer[1] is None
            lost.set()
            may_go_on.wait(60)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(2) as threads:
        listener.settimeout(30)
        threads.submit(relay, listener)
        detour = replace(endpoint, port=listener.getsockname()[1])
        with Swarm(agent, lambda: endpoint if lost.is_set() else detour, timeout=60) as client:
            try:
                yield client, threads, lost, may_go_on
            finally:
                may_go_on.set()


def test_an_incr_whose_reply_was_lost_counts_once_across_a_restart(trio):
    with losing_the_first_reply(trio, "agent-2") as (client, threads, lost, may_go_on):
        counting = threads.submit(client.incr, "replayed")
        assert lost.wait(30)
        trio.kill("agent-2")
        trio.up()
        may_go_on.set()
        assert counting.result(30).wait(30)
    assert status(trio, "agent-2").counters["repeats"] == 1
    assert trio.connect().get("replayed", r="all").value == 1


def test_an_incr_whose_reply_was_lost_with_the_store_is_not_guessed_at(trio):
    with losing_the_first_reply(trio, "agent-2") as (client, threads, lost, may_go_on):
        batch = client.batch()
        batch.incr("in doubt")
        batch.incr("in doubt")
        counting = threads.submit(batch.send)
        assert lost.wait(30)
        wait_for(lambda: trio.connect().get("in doubt").value == 2, "a peer to have it")
        trio.kill("agent-2")
        shutil.rmtree(trio.data_dir("agent-2"))
        trio.up()
        may_go_on.set()
        with pytest.raises(OutcomeUnknown, match=r"the other 2 may have been.*can't tell whether"):
            counting.result(30)
    assert trio.connect().get("in doubt", r="all").value == 2


def test_an_op_id_outlives_its_client_and_its_replica(trio):
    assert trio.connect("agent-2").incr("once", op_id="task-41").wait(30)
    for how in (signal.SIGKILL, signal.SIGTERM):  # it is found in the journal, and then in the tables
        trio.kill("agent-2", signal=how)
        trio.up()
        assert trio.connect("agent-2").incr("once", op_id="task-41").wait(30)
    assert trio.connect().get("once", r="all").value == 1


def test_a_write_waits_out_a_drain(trio):
    client = trio.connect("agent-2")
    trio.admin("agent-2", "drain")
    with pytest.raises(Unavailable, match="being drained"):
        trio.connect("agent-2", timeout=0.3).incr("drained")
    with ThreadPoolExecutor() as threads:
        batch = client.batch()
        batch.incr("drained")
        writes = [threads.submit(client.incr, "drained"), threads.submit(batch.send)]
        assert not wait(writes, timeout=0.3).done
        trio.admin("agent-2", "drain", False)
        assert writes[0].result(30).wait(30) and writes[1].result(30)[0].wait(30)
    assert client.get("drained").value == 2


def test_a_restart_after_pruning_is_not_taken_for_damage(trio):
    client = trio.connect("agent-1")
    with client.batch() as batch:
        for number in range(4500):  # pruned in several steps
            batch.append("pruned", number)
    client.delete("pruned")
    wait_for(lambda: len(trio.admin("agent-1", "slots", "pruned")) < 10, "the entries to go")
    actor = status(trio, "agent-1").actor
    trio.kill("agent-1")
    trio.up()
    assert "as it left it" in log_of(trio, "agent-1").rpartition("listens on")[2]
    assert status(trio, "agent-1").actor == actor


def test_a_second_process_on_one_store_is_refused(trio):
    second = subprocess.run(replica_command(trio, "agent-1"), capture_output=True, text=True, timeout=60)
    assert second.returncode == 1 and "agent-1 is running already" in second.stderr
    assert status(trio, "agent-1").pid == trio.pid("agent-1")


def test_a_port_taken_by_another_program_is_named_and_the_rest_go_on(trio, ledger):
    ledger.start("agent-1", "agent-2")
    member = trio.config.by_name["agent-3"]
    trio.kill("agent-3")

    def greet(listener):
        with suppress(OSError):
            while True:
                with listener.accept()[0] as caller, suppress(OSError):
                    caller.recv(4096)
                    caller.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server((member.host, member.port)) as listener, ThreadPoolExecutor(1) as thread:
        thread.submit(greet, listener)
        try:
            started = subprocess.run(replica_command(trio, "agent-3"), capture_output=True, text=True, timeout=60)
            assert started.returncode == 1 and len(started.stderr.splitlines()) == 1
            assert f"can't listen on {member.address}: Address already in use" in started.stderr
            with pytest.raises(SwarmError, match="another program"):
                trio.connect("agent-3").get("key")
            assert "another program" in sync(trio).causes["agent-3"]
            ledger.advance()
        finally:
            listener.shutdown(socket.SHUT_RDWR)
    trio.up()
    check_ledger(trio, ledger)
