"""Four threads, with no signal handler. A job puts ten parts and their join, which records the sum of their results."""

import os
import threading
import time
from contextlib import suppress

import swarmctl

PARTS = 10
NO_MAJORITY = (swarmctl.Unavailable, swarmctl.OutcomeUnknown)

swarm = swarmctl.connect()
queue = swarm.queue("pipeline")


def run(task):
    job, _, step = task.id.partition("/")
    parts = [f"{job}/{number}" for number in range(PARTS)]
    if task.attempts > 1:
        swarm.append("retries", task.error)
    if not step:
        queue.put_many(dict(zip(parts, range(PARTS), strict=True)), max_attempts=50)
        queue.put(None, id=f"{job}/join", after=parts, priority=1, max_attempts=50)
    elif step == "join":
        found = [queue.get(part) for part in parts]
        with swarm.transaction() as tx:
            tx.append("joins", [job, sum(each.result for each in found if each.state == "done")])
            tx.done(task)
    else:
        while swarm.get("hold").value:
            time.sleep(0.2)
        time.sleep(0 if swarm.get("hurry").value else 0.5)
        swarm.incr("parts")
        task.done(1 << task.value)


def work():
    while True:
        try:
            with suppress(swarmctl.LeaseLost), queue.take(ttl=30, wait=3600) as task:
                try:
                    run(task)
                except NO_MAJORITY:  # which is not the task's fault
                    task.release()
                    raise
        except NO_MAJORITY:
            time.sleep(0.2)


threading.excepthook = lambda failure: (threading.__excepthook__(failure), os._exit(1))
for _ in range(4):
    threading.Thread(target=work).start()
