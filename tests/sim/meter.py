"""Promise 22: one step of a replica touches only so many slots, since it serves nobody else meanwhile."""

from contextlib import contextmanager
from functools import wraps

from tests.sim.ledger import Violation

_ONE_SLOT = ("get", "put")
_MANY_SLOTS = (
    "scan",
    "live",
    "since",
    "entries_before",
    "keys",
    "live_keys",
    "listing",
    "plain_names",
    "packed",
    "leased_keys",
)


class Meter:
    """Counts each slot once in a step, however often the step comes back to it."""

    def __init__(self, replica):
        self._replica = replica
        self.touched = set()
        self._is_on = False

    def attach(self, store):
        for name in _ONE_SLOT:
            setattr(store, name, self._charging(getattr(store, name)))
        for name in _MANY_SLOTS:
            setattr(store, name, self._charging_each(getattr(store, name)))

    @contextmanager
    def step(self):
        self.touched, self._is_on = set(), True
        try:
            yield
        finally:
            self._is_on = False
        cluster = self._replica.cluster
        cluster.longest_step = max(cluster.longest_step, len(self.touched))
        if len(self.touched) > cluster.step_limit:
            raise Violation(22, f"{self._replica.name} touches {len(self.touched):,} slots in one step")

    @contextmanager
    def paused(self):
        """For the oracle's own looks at the store."""
        was_on, self._is_on = self._is_on, False
        try:
            yield
        finally:
            self._is_on = was_on

    def _charging(self, method):
        @wraps(method)
        def charging(key, slot_id, *arguments):
            if self._is_on:
                self.touched.add((key, slot_id))
            return method(key, slot_id, *arguments)

        return charging

    def _charging_each(self, method):
        def charging(first, *arguments):
            for item in method(first, *arguments):
                if self._is_on:
                    self.touched.add(_place_of(first, item))
                yield item

        return charging


def _place_of(key, item):
    """An item is a key, a key with its register, a slot with its id, or a row with its counter."""
    if type(item) is str:
        return item
    if type(item[0]) is str:
        return item[0]
    return (key, item[0]) if type(item[0]) is bytes else item[1][:2]
