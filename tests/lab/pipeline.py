"""200 jobs, each a fan-out of 10 with a join, through five deploys, kills and a partition, beside a schedule."""

import shutil
from collections import Counter
from datetime import datetime
from pathlib import Path

from tests.support.waiting import wait_for

JOBS = 200
LATE_JOBS = 60
"""They are put after the deploys, so that however long those take, there is work for the kills and the partition."""
THREADS = 6 * 4
TICK = 5


def run_pipeline(swarmctl, kill_workers, cut_off):
    def value(key):
        return swarmctl.json("get", key, status=None).get("value")

    def shown(queue):
        return swarmctl.json("queue", "show", queue, "--limit", "1000")

    def goes_on():
        before = value("parts") or 0
        wait_for(lambda: (value("parts") or 0) > before or before >= 10 * JOBS, "more parts", 120)

    def put_jobs(numbers):
        (jobs := swarmctl.folder / "jobs.jsonl").write_text("".join(f'{{"id": "j{number}"}}\n' for number in numbers))
        swarmctl("queue", "put", "pipeline", "--file", jobs, "--id-from", "id", "--max-attempts", "50", status=None)

    def deploy(version, **fields):
        agents = {"count": 6, "source": "pipeline", "command": ["python3", "pipeline_worker.py"], "probation": "100ms"}
        swarmctl.edit(agents=agents | {"env": {"VERSION": version}}, **fields)
        swarmctl("up", "--yes")

    (source := swarmctl.folder / "pipeline").mkdir()
    shutil.copy(Path(__file__).with_name("pipeline_worker.py"), source)
    deploy(0, schedules=[{"queue": "ticks", "every": f"{TICK}s"}])
    put_jobs(range(JOBS - LATE_JOBS))
    goes_on()
    for version in range(1, 5):
        deploy(version)
    swarmctl("restart", "--yes")
    assert "draining: it holds" in swarmctl("logs", "--only", "agents", "--grep", "draining").stdout
    swarmctl("sync")
    assert value("retries") is None, "an attempt was charged to a deploy"

    swarmctl("put", "hold", "true", status=None)
    put_jobs(range(JOBS - LATE_JOBS, JOBS))
    wait_for(lambda: shown("pipeline")["running"] >= THREADS, "every thread to hold a task", 120)
    kill_workers()
    with cut_off():
        swarmctl("put", "hold", "false", status=None)
        goes_on()
        kill_workers()
        goes_on()
    swarmctl("put", "hurry", "true", status=None)
    wait_for(lambda: len(value("joins") or ()) >= JOBS, "every join", 240)
    wait_for(lambda: not shown("pipeline")["tasks"], "the queue to empty", 120)
    swarmctl("sync")
    assert sorted(value("joins")) == sorted([f"j{number}", 2**10 - 1] for number in range(JOBS))
    assert any("killed by signal 9" in error for error in value("retries"))

    # The simulator shows that no time is left out. Here a stall of this machine would count as an outage.
    times = Counter(datetime.fromisoformat(task["id"].partition("/")[0]) for task in shown("ticks")["tasks"])
    assert set(times.values()) == {1} and not any(time.timestamp() % TICK for time in times)
    print(f"{len(times)} of {(max(times) - min(times)).total_seconds() / TICK + 1:.0f} times")
