"""Promise 18, judged by true time. Only as much error is excused as a majority of the servers' clocks have shown."""

from collections import defaultdict

from swarmctl.model.slots.clock import is_provisional
from swarmctl.model.swarm.status import CLOCK_TOLERANCE
from swarmctl.protocol.swarm_time import ANSWER_TIMEOUT, LONGEST_BELIEVED_GAP
from tests.sim.ledger import Violation
from tests.sim.replica import EPOCH

DRIFT = 0.004
JITTER = 0.05
"""The most that a seed's right clocks are off by, in rate and at first."""


class Clocks:
    def __init__(self, oracle):
        self._oracle = oracle
        self._skews = defaultdict(lambda: {0.0})  # by server, all that it has had
        self._written_at = {}
        self._latest_swarm_time = 0.0

    def observe(self, replica):
        self._skews[replica.server].add(replica.skew)
        if replica.node and (time := replica.node._env.time).is_sure:
            self._latest_swarm_time = max(self._latest_swarm_time, time.now)

    def stamped(self, replica, version):
        self.observe(replica)
        now = self._written_at[version[:2]] = self._oracle.cluster.now
        (slow, fast), error = self.excused(), version.time - EPOCH - now
        if not is_provisional(version.actor):
            self._oracle.checks["wrong clock"] += not slow <= replica.skew <= fast
            is_wrong = not slow <= error <= fast
        else:  # a store that never knew the time has only its clock
            self._oracle.checks["provisional"] += 1
            is_wrong = replica.store.state.time_mark and error > fast + LONGEST_BELIEVED_GAP * replica.boots
        if is_wrong:
            raise Violation(18, f"{replica.name} stamps {version[:2]} with a time that is off by {error:.1f} s")

    def is_older(self, version, seconds):
        """Both as the swarm reckons, and in truth."""
        slow, fast = self.excused()
        age = self._oracle.cluster.now - self._written_at.get(version[:2], version.time - EPOCH)
        return version.time < self._latest_swarm_time - seconds and age + fast - slow > seconds

    def has_lived(self, version, seconds):
        """In truth, give or take the error that is excused."""
        slow, fast = self.excused()
        age = self._oracle.cluster.now - self._written_at.get(version[:2], version.time - EPOCH)
        return age + fast - slow > seconds

    def excused(self):
        """How slow, and how fast, swarm time may be."""
        slow = fast = 0.0
        for config in self._oracle.configs:
            skews, middle = [self._skews[server] for server in config.by_server], len(config.by_server) // 2
            slow = min(slow, sorted(map(min, skews))[middle])
            fast = max(fast, sorted(map(max, skews), reverse=True)[middle])
        has_jumped = any(abs(skew) > JITTER for skews in self._skews.values() for skew in skews)
        slack = JITTER + DRIFT * self._oracle.cluster.now + ANSWER_TIMEOUT / 2 + CLOCK_TOLERANCE * has_jumped
        return slow - slack, fast + slack
