"""A worker's limits on the disk, which are shrunk in a process of its own."""

import subprocess
import sys

import pytest

WORKER = """
import pathlib, sys
from swarmctl.api.searches import sql_request
from swarmctl.model import limits
from swarmctl.replica.search import jobs
from swarmctl.replica.search.worker import schema
from swarmctl.replica.search.worker.__main__ import _Jobs

def select(sql):
    return jobs.SelectRows(sql_request(sql, (), "", 100, 0))

worker = _Jobs(pathlib.Path(sys.argv[1]))
worker.answer(jobs.CreateMirror())
exec(sys.argv[2])
print(worker.answer(job)[0], worker.answer(select("select 1"))[0])
"""
SORT = "with recursive n(i) as (select 1 union all select i + 1 from n) select zeroblob(9999) from n order by random()"


@pytest.mark.parametrize(
    ("setup", "failure"),
    [
        (f"limits.QUERY_DISK_BYTES = 2 * limits.MIB; job = select({SORT!r})", "needs over 2 MiB of disk"),
        ("schema.SPARE_BYTES = 2**60; job = jobs.CopyKeys([], [])", "has no room for the copy"),
    ],
    ids=["sorting", "copying"],
)
def test_a_query_leaves_the_disk_to_the_stores(tmp_path, setup, failure):
    done = subprocess.run([sys.executable, "-c", WORKER, tmp_path, setup], capture_output=True, text=True)
    assert failure in done.stdout and done.stdout.endswith(" None\n"), done
