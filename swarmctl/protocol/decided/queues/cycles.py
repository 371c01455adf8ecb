"""Finding tasks that wait for themselves, in steps, in a graph that may change between two of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from swarmctl.model.keys.tasks import TaskRef


def cycles_from(roots: Iterable[TaskRef], awaited_by: Callable[[TaskRef], list[TaskRef]]) -> Iterator[list[TaskRef]]:
    """A depth-first search, which yields for each link that it follows: the cycle that this closes, or nothing.

    Of cycles that share a task it may give only one. The caller must check that a cycle still stands.
    """
    seen: set[TaskRef] = set()
    path: list[TaskRef] = []
    depths: dict[TaskRef, int] = {}
    branches = [iter(roots)]
    reported_from = -1
    """The tasks on the path down to here all wait for a cycle that was given, and will die with it."""
    while branches:
        if (ref := next(branches[-1], None)) is None:
            branches.pop()
            if path:
                del depths[path.pop()]
            reported_from = min(reported_from, len(path) - 1)
        elif ref in depths and depths[ref] > reported_from:
            reported_from = len(path) - 1
            yield path[depths[ref] :]
        elif ref not in seen:
            seen.add(ref)
            depths[ref] = len(path)
            path.append(ref)
            branches.append(iter(awaited_by(ref)))
        yield []
