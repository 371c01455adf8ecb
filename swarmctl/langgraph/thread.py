"""A thread as a whole: copying it, and deleting part of its history. saver.py has the layout of its keys."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol

from swarmctl.client.blocking import Swarm
from swarmctl.langgraph.keys import delete_keys, folder, put_all
from swarmctl.model.encoding.records import decode_as

_COPIED_AT_ONCE = 100

Typed = tuple[str, bytes]
"""A value as the serializer gives it."""


class Saved(NamedTuple):
    thread: str
    namespace: str
    id: str
    parent: str | None
    checkpoint: Typed
    metadata: Typed


class Place(NamedTuple):
    namespace: str
    id: str | None


class Thread:
    """Its checkpoints as they were when it was read. What a run saves afterwards is left alone."""

    def __init__(self, swarm: Swarm, serde: SerializerProtocol, prefix: str, name: str) -> None:
        self._swarm, self._serde, self._prefix, self._name = swarm, serde, prefix, name
        # In this order, a checkpoint that is saved meanwhile descends from the latest that we know.
        self._latest = {each.namespace: each for each in self._read("latest")}
        self._saved = {Place(each.namespace, each.id): each for each in self._read("checkpoints")}

    def copy_to(self, target: str) -> None:
        start = self._prefix + folder(target)
        for part in ("values", "writes"):
            reads = self._swarm.scan(self._key(part), r=1)
            self._put((start + read.key.removeprefix(self._key()), read.value) for read in reads)
        saved = [each._replace(thread=target) for each in self._saved.values()]
        self._put((start + folder("checkpoints", each.namespace, each.id), each) for each in saved)
        latest = [each._replace(thread=target) for each in self._latest.values()]
        self._put((start + folder("latest", each.namespace), each) for each in latest)

    def superseded(self) -> set[Place]:
        """All but the latest checkpoint of each namespace, and the subgraph calls that those others made."""
        children = defaultdict(list)
        for place, each in self._saved.items():
            children[Place(each.namespace, each.parent)].append(place)
        old = {place for place in self._saved if place.namespace in self._latest}
        current = [Place(namespace, latest.id) for namespace, latest in self._latest.items()]
        while current:
            old.discard(place := current.pop())
            current += children.pop(place, ())
        # A call's namespace ends in its task's id. A subgraph with a memory of its own has none, and stays.
        calls = {
            namespace
            for namespace, latest in self._latest.items()
            if ":" in namespace and Place("", self._metadata(latest).get("parents", {}).get("")) in old
        }
        return self._checked(old | {place for place in self._saved if place.namespace in calls})

    def made_by(self, runs: Collection[str]) -> set[Place]:
        ours = {place for place, each in self._saved.items() if str(self._metadata(each).get("run_id")) in runs}
        return self._checked(ours)

    def delete(self, places: set[Place]) -> None:
        """A checkpoint goes before its values, so that none is ever read without them."""
        kept = {place: each for place, each in self._saved.items() if place not in places}
        for namespace, latest in self._latest.items():
            if (head := Place(namespace, latest.id)) in places:
                before = (each for each in self._line(head) if Place(namespace, each.id) in kept)
                others = [each for each in kept.values() if each.namespace == namespace]
                if heir := next(before, None) or max(others, key=lambda each: each.id, default=None):
                    put_all(self._swarm, {self._key("latest", namespace): heir})
                else:
                    delete_keys(self._swarm, [self._key("latest", namespace)])
        checkpoints = [self._key("checkpoints", *place) for place in places]
        writes = [each.key for place in places for each in self._swarm.keys(self._key("writes", *place), r=1)]
        freed = {key for place in places for key in self._values(self._saved[place])}
        freed -= {key for each in kept.values() for key in self._values(each)}
        delete_keys(self._swarm, [*checkpoints, *writes, *freed])

    def _checked(self, places: set[Place]) -> set[Place]:
        orphans = (
            place not in places and Place(each.namespace, each.parent) in places for place, each in self._saved.items()
        )
        if any(orphans) and any("counters_since_delta_snapshot" in self._metadata(s) for s in self._saved.values()):
            # The class of error is that of LangGraph's own savers.
            raise NotImplementedError(
                f"Thread {self._name!r} has a DeltaChannel, whose value is rebuilt from older checkpoints, "
                "so they can't be deleted. Leave this thread out, or delete all of it."
            )
        return places

    def _line(self, place: Place) -> Iterator[Saved]:
        """It and its ancestors."""
        seen = set()
        while (each := self._saved.get(place)) and place not in seen:
            seen.add(place)
            yield each
            place = Place(each.namespace, each.parent)

    def _values(self, saved: Saved) -> Iterator[str]:
        for channel, version in self._serde.loads_typed(saved.checkpoint)["channel_versions"].items():
            yield self._key("values", saved.namespace, channel, version)

    def _metadata(self, saved: Saved) -> Any:
        return self._serde.loads_typed(saved.metadata)

    def _read(self, part: str) -> Iterator[Saved]:
        return (decode_as(Saved, read.value) for read in self._swarm.scan(self._key(part), fresh=True))

    def _put(self, values: Iterator[tuple[str, object]]) -> None:
        while page := dict(islice(values, _COPIED_AT_ONCE)):
            put_all(self._swarm, page)

    def _key(self, *parts: object) -> str:
        return self._prefix + folder(self._name, *parts)
