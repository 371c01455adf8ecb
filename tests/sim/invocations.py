"""Launched agents that are drained, stopped or killed, while another process goes on under the same name.

Promises 13 and 20 are judged by what that namesake believes. Here is the part of 26 that holds under every fault.
"""

from contextlib import suppress

from swarmctl.api.plan import Pause, ask
from swarmctl.model.errors import LeaseLost, OutcomeUnknown, StorageFailed, Unavailable
from swarmctl.model.keys import tasks
from swarmctl.model.swarm.invocations import INVOCATION_BYTES
from swarmctl.protocol.wire.invocations import NoteInvocation
from tests.sim.ledger import Violation
from tests.sim.queues import QUEUE


class Invocation:
    def __init__(self, supervisor):
        cluster = supervisor.cluster
        self.client = cluster.client(supervisor.home, supervisor.agent)
        self.client.rate = supervisor.rate
        self.client.plans._invocation = self._id = cluster.random.randbytes(INVOCATION_BYTES)
        self.held, self._threads = [], []

    def start(self, plan):
        """It keeps the lease that the plan gets."""

        def thread():
            with suppress(LeaseLost, OutcomeUnknown, StorageFailed, Unavailable):
                if lease := (yield from plan):
                    self.held.append(lease)

        self._threads.append(self.client.spawn(thread()))
        return self._threads[-1]

    def note(self, stage):
        if stage in ("stopped", "crashed"):
            self.kill()
        return ask(NoteInvocation(self._id, stage, "exit status 7" if stage == "crashed" else ""))

    def hang(self):
        for thread in self._threads:
            thread.cancel()

    def kill(self):
        """A dead process believes nothing."""
        self.hang()
        for lease in self.held:
            lease._was_lost = True


def launch(supervisor, random):
    invocation, oracle = Invocation(supervisor), supervisor.cluster.oracle
    plans = invocation.client.plans
    namesake = Invocation(supervisor)
    namesake.start(namesake.client.plans.queue(QUEUE).take(1))
    namesake.start(namesake.client.plans.claim("task/1", 1))
    try:
        for _ in range(2):
            invocation.start(plans.queue(QUEUE).take(random.choice((1, 3)), wait=0.3))
        invocation.start(plans.claim("task/2", 3, wait=random.choice((0, 1))))
        yield Pause(random.choice((0.003, 0.3)) * random.random())
        if is_orderly := random.random() < 0.6:
            before = [lease for lease in invocation.held if lease._resource.kind == "task"]
            counted = yield from invocation.note("draining")
            if not (oracle.consensus.is_void or tasks.key_of(QUEUE) in oracle.damaged):
                oracle.checks["drain"] += 1
                if counted < sum(map(bool, before)):
                    raise Violation(26, f"a drain counts {counted} tasks, and its agent holds {before}")
            yield from invocation.note("stopping")
        yield from invocation.note("stopped" if is_orderly else "crashed")
    finally:
        invocation.kill()
        namesake.hang()
