import subprocess
import sys

TALK = """
import logging, pathlib, sys
from swarmctl.replica import launch
launch._LARGEST_LOG = 1000
logging.basicConfig(handlers=[launch._OutputFile(pathlib.Path(sys.argv[1]))], format="%(message)s")
for number in range(1000):
    logging.warning("line %d", number)
raise SystemExit("last words")
"""


def test_a_local_replicas_log_is_bounded_while_it_runs(tmp_path):
    subprocess.run([sys.executable, "-c", TALK, tmp_path / "replica.log"])
    older, newer = (tmp_path / "replica.log.1").read_text(), (tmp_path / "replica.log").read_text()
    *lines, end = (older + newer).splitlines()
    assert 1000 < len(older) < 1020 and len(newer) < 1020
    assert (lines, end) == ([f"line {number}" for number in range(1000 - len(lines), 1000)], "last words")
