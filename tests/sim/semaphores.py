"""Promise 25: no grant passes the size that its caller gave, judged in true time on what the holders believe."""

import math
from collections import defaultdict

from tests.sim.ledger import Violation


class Semaphores:
    def __init__(self, oracle):
        self._oracle = oracle
        self._granted = defaultdict(list)

    def granted(self, client, lease, size):
        """Answers may cross. Of leases held at once, the one with the greatest token was decided beside the others."""
        if not lease.remaining or self._oracle.consensus.is_void:
            return
        self._oracle.checks["place"] += 1
        held = [each for each in self._granted[lease.key] if each[0].remaining] + [(lease, size, client.agent)]
        self._granted[lease.key] = held = sorted(held, key=lambda each: each[0].token)
        last = -math.inf
        for number, (each, its_size, agent) in enumerate(held, 1):
            if number > its_size:
                raise Violation(25, f"{agent} was granted place {number} of {lease.key!r}, of size {its_size}")
            if each.token == last:
                raise Violation(25, f"two places of {lease.key!r} have the token {last}")
            last = each.token
