"""Judges what clients were told, and nothing else: some order of their operations must explain every answer.

It looks at no store and no message, so it also finds a write that was acknowledged and never made. The search is Wing
and Gong's: try each operation that may have come first, and go back when one read what was not there.
"""

import math
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field

from swarmctl.model.errors import OutcomeUnknown, SwarmError
from tests.sim.ledger import Violation


@dataclass(eq=False)
class Operation:
    """On cells, each a register or one field of a map. None stands for no value."""

    agent: str
    began: float
    ended: float = math.inf
    """It stays infinite if the client was not told the outcome. Then it may take effect at any time, or never."""
    reads: dict = field(default_factory=dict)
    writes: dict = field(default_factory=dict)
    expires: bool = False
    """What it writes has a ttl, and so may also read as None."""
    step: Callable | None = None
    """Gives the one cell's new value from its old one, or None where it can't have run. `writes` then only names it."""
    only_reads: bool = False
    """Its `step` only says whether it can have run."""

    @property
    def cells(self):
        return self.reads.keys() | self.writes.keys()

    def after(self, state):
        """The state that it leaves, or None if it can't have run on this one."""
        for cell, value in self.reads.items():
            held, expires = state.get(cell, (None, False))
            if value != held and not (expires and value is None):
                return None
        if self.step:
            (cell,) = self.writes
            value = self.step(state.get(cell, (None, False))[0])
            return None if value is None else state if self.only_reads else state | {cell: (value, False)}
        return state | {cell: (value, self.expires) for cell, value in self.writes.items()}


class History:
    def __init__(self):
        self.operations = []

    def begin(self, agent, now):
        self.operations.append(operation := Operation(agent, now))
        return operation

    @contextmanager
    def noting(self, client):
        """One call. An error other than OutcomeUnknown says that it did nothing."""
        operation = self.begin(client.agent, client.cluster.now)
        try:
            yield operation
        except SwarmError as error:
            if not isinstance(error, OutcomeUnknown):
                self.operations.remove(operation)
            raise
        operation.ended = client.cluster.now

    def check(self):
        """Returns how many operations it judged."""
        judged = [each for each in self.operations if each.writes or (each.reads and each.ended < math.inf)]
        for group in _sharing_cells(judged):
            if not _has_an_order(sorted(group, key=lambda each: each.began)):
                raise Violation(14, "no order explains what clients were told:\n" + "\n".join(map(repr, group)))
        return len(judged)


def _sharing_cells(operations):
    groups = []
    for operation in operations:
        cells, members = set(operation.cells), [operation]
        for group in [group for group in groups if group[0] & cells]:
            groups.remove(group)
            cells, members = cells | group[0], group[1] + members
        groups.append((cells, members))
    return [members for _, members in groups]


def _has_an_order(operations):
    tried, stack = set(), [(tuple(range(len(operations))), {})]
    while stack:
        left, state = stack.pop()
        first_end = min([operations[number].ended for number in left], default=math.inf)
        if first_end == math.inf:
            return True
        # Those that end soonest go on top of the stack, and those in doubt are tried last.
        ready = [number for number in left if operations[number].began <= first_end]
        for number in sorted(ready, key=lambda number: -operations[number].ended):
            if (after := operations[number].after(state)) is not None:
                rest = tuple(each for each in left if each != number)
                if (place := (rest, frozenset(after.items()))) not in tried:
                    tried.add(place)
                    stack.append((rest, after))
    return False
