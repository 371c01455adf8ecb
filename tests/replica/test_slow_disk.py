"""Real replicas, one of whose fsyncs the test can hold up or fail."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from swarmctl.model.errors import Unavailable
from tests.support.replicas import Replicas
from tests.support.waiting import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it stands in for fdatasync")

DISK = """
import errno, os, pathlib, time

folder, real = pathlib.Path(__file__).parent, os.fdatasync

def fdatasync(descriptor):
    time.sleep(0.002)
    while (folder / "stalled").exists() and b"the stalled value" in os.pread(descriptor, 2**24, 0):
        time.sleep(0.01)
    if (folder / "fail once").exists():
        (folder / "fail once").unlink()
        raise OSError(errno.EIO, "Input/output error")
    real(descriptor)

os.fdatasync = fdatasync
"""


@pytest.fixture
def replicas(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DISK)
    replicas = Replicas(tmp_path)
    replicas.environments["a"] = {"PYTHONPATH": str(tmp_path)}
    with replicas:
        for _ in range(10):  # from which it learns that its disk is slow
            replicas.connect("a1").incr("count")
        yield replicas


def test_a_stalled_fsync_holds_up_its_write_and_reads_of_that_and_no_other_read(replicas, tmp_path):
    assert replicas.connect("a2").get("count").value == 10
    (tmp_path / "stalled").touch()
    with ThreadPoolExecutor() as pool:
        write = pool.submit(replicas.connect("a1").put, "new", "the stalled value")
        try:
            wait_for(lambda: replicas.connect("b1").get("new"), "a peer to have the write")
            with pytest.raises(Unavailable):
                replicas.connect("a2", timeout=0.5).get("new")
            assert replicas.connect("a2").get("count").value == 10
            assert not write.done()
        finally:
            (tmp_path / "stalled").unlink()
        assert write.result().wait(30)
    assert replicas.connect("a2").get("new").value == "the stalled value"


def test_after_a_failed_fsync_the_store_is_written_anew_and_loses_nothing(replicas, tmp_path):
    store = tmp_path / "data" / "a" / "store.sqlite3"
    client, before = replicas.connect("a1"), store.stat().st_ino
    (tmp_path / "fail once").touch()
    assert client.incr("count").wait(30)
    assert store.stat().st_ino != before
    assert client.get("count").value == 11
