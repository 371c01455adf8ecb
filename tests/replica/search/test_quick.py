"""The small searches that a replica answers without a worker."""

import shutil
from contextlib import closing, suppress

import psutil
import pytest

from swarmctl.api.searches import find_request
from swarmctl.model.encoding.packing import unpack
from swarmctl.replica.search import jobs
from swarmctl.replica.search.worker import quick
from tests.support.waiting import wait_for


def topic(name, prefix="notes/"):
    return find_request(prefix, {"topic": name}, None, None, "embedding", 10, 30.0, None)


def found(page):
    return [key for key, _, _ in unpack(page.rows)]


@pytest.fixture
def mirror(replica, a, tmp_path):
    """A copy of a real one, to be harmed."""
    with a.batch() as batch:
        for number in range(300):
            batch.put(f"notes/{number:03}", {"topic": f"t{number % 100}"})
        batch.put("notes/large", {"topic": "large", "text": "x" * 20_000})
    assert len(a.find("notes/", where={"topic": "large"})) == 1
    (folder,) = replica.derived.iterdir()
    return shutil.copytree(folder, tmp_path / "mirror") / jobs.FILE


@pytest.fixture
def finder(mirror, monkeypatch):
    monkeypatch.setattr(quick, "_SECONDS", 60.0)
    with closing(quick.QuickFinder(mirror)) as opened:
        assert found(opened.find(topic("t7"))) == ["notes/007", "notes/107", "notes/207"]
        yield opened


def test_it_gives_up_on_a_large_value_and_when_its_time_is_over(finder, monkeypatch):
    assert finder.find(topic("large")) is None
    unindexed = find_request("notes/", {"other": 1}, None, None, "embedding", 10, 30.0, None)
    monkeypatch.setattr(quick, "_SECONDS", -1.0)
    assert finder.find(unindexed) is None
    monkeypatch.setattr(quick, "_SECONDS", 60.0)
    assert found(finder.find(topic("t8", "notes/1"))) == ["notes/108"]


def test_it_gives_up_on_a_file_that_was_cut_short(finder, mirror):
    mirror.with_name(f"{jobs.FILE}-shm").write_bytes(b"")
    assert finder.find(topic("t7")) is None


def test_a_replica_answers_one_with_no_worker_and_sees_later_writes(replica, a):
    def is_found_with_no_worker():
        """On a busy machine, some run out of time."""
        for worker in replica.workers():
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        wait_for(lambda: not replica.workers(), "the workers to end")
        assert [read.key for read in a.find("own/", where={"n": 1})] == ["own/1"]
        return not replica.workers()

    a.put("own/1", {"n": 1})
    wait_for(is_found_with_no_worker, "an answer from the replica itself")

    a.delete("own/1")
    a.put("own/2", {"n": 1})
    assert [read.key for read in a.find("own/", where={"n": 1})] == ["own/2"]
