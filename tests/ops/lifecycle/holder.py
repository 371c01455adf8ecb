"""A launched agent with no signal handler. It holds each task, and a claim, until the key go/ID is set."""

import os
import subprocess
import time

import swarmctl

TTL = 3600

swarm = swarmctl.connect()
while task := swarm.queue("python").take(ttl=TTL, wait=TTL):
    with task:
        swarm.claim(f"lock/{task.id}", ttl=TTL, wait=TTL)
        if task.value == "escape":
            print("escaped", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
        swarm.put(f"began/{task.id}", [os.getpid(), task.attempts, swarm.agent, os.environ["SWARMCTL_SERVER"]])
        while not swarm.get(f"go/{task.id}").value:
            time.sleep(0.05)
print("the work is over")
