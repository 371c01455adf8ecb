"""The example's worker, unchanged, with a line in its log whenever it is told that it holds a task, or lets one go.

The times are the machine's monotonic clock, which the lab's servers share.
"""

import os
import time

import worker

from swarmctl import Task


def note(event, task):
    now, process = time.monotonic(), f"{os.environ['SWARMCTL_SERVER']}/{os.getpid()}"
    os.write(1, f"lease {event} tasks/{task.id} {task.token} {process} {now} {now + task.remaining}\n".encode())


enter, renew, end, leave = Task.__enter__, Task.renew, Task._end, Task.__exit__
Task.__enter__ = lambda task: (note("held", task), enter(task))[1]
Task.renew = lambda task: (renew(task), note("held", task))[0]
Task._end = lambda task, *how, **more: (note("released", task), end(task, *how, **more))[1]
# A task that a transaction finishes has no `_end`, and no next holder either.
Task.__exit__ = lambda task, *raised: (note("released", task), leave(task, *raised))[1]
worker.main()
