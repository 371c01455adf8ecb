"""A steady write load through the public client. Usage: writers.py LEDGER PAUSE AGENT...; it ends with stdin.

Each agent puts a new key and adds 1 to its own counter, in turn. After an error it repeats the write with the same
op_id. The ledger gets a line for each write that was acknowledged.
"""

import itertools
import json
import sys
import threading
import time
from pathlib import Path

import swarmctl

ledger, pause, stopping, noting = Path(sys.argv[1]), float(sys.argv[2]), threading.Event(), threading.Lock()


def note(**entry):
    with noting, open(ledger, "a") as file:
        file.write(json.dumps(entry) + "\n")


def write(agent, kind, attempt):
    while not stopping.is_set():
        try:
            receipt = attempt()
        except swarmctl.SwarmError:
            time.sleep(0.5)
        else:
            return note(agent=agent, kind=kind, key=receipt.key, committed=receipt.committed)
    return note(agent=agent, kind=f"unanswered {kind}")


def work(agent):
    prefix = f"{ledger.stem}/{agent}"
    with swarmctl.connect(agent=agent, inventory="swarm.yaml", timeout=5) as swarm:
        for number in itertools.count():
            if stopping.wait(pause):
                return
            write(agent, "put", lambda n=number: swarm.put(f"{prefix}/{n}", n, op_id=str(n)))
            if not stopping.is_set():
                write(agent, "incr", lambda n=number: swarm.incr(f"{prefix}/count", 1, op_id=str(n)))


if __name__ == "__main__":
    workers = [threading.Thread(target=work, args=[agent]) for agent in sys.argv[3:]]
    for worker in workers:
        worker.start()
    sys.stdin.read()
    stopping.set()
    for worker in workers:
        worker.join()
