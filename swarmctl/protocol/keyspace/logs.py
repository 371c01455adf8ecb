"""Reading a log in its order. What that costs follows the entries that are asked for, and the actors still at work.

- A position, such as a cursor, is a clock: for each actor, the last entry that was passed. So an entry that arrives
  late, with an earlier time than some that were read, is still past the cursor, and is read once.
- An entry shows only when progress has reached it. Otherwise a cursor could pass an earlier one that has yet to arrive.
- A generation's name in a position stands for all of its actors. It is put there only when the position has passed
  every entry of theirs that is shown.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice, takewhile
from typing import NamedTuple, cast

from swarmctl.model.slots import kinds, retirement
from swarmctl.model.slots.clock import Clock, join
from swarmctl.model.slots.slot import Slot, Version, age_order
from swarmctl.protocol.keyspace.generations import Generation, generation_named, newest_generation
from swarmctl.protocol.keyspace.key_view import entries_of, hidden_through, log_actors, page_of, shown_entries, tagged
from swarmctl.protocol.runtime.memos import Memo
from swarmctl.protocol.runtime.storage import SlotStore


class _Run(NamedTuple):
    """The entries that one retired actor has to show. They sort by their last."""

    last_time: float
    actor: str
    last: int
    first_time: float
    first: int


class _Roster(NamedTuple):
    """Who has entries in a log."""

    generation: Generation | None
    runs: list[_Run]
    """Newest first. Empty, with no `stand_in`, if too few actors are retired."""
    stand_in: tuple[bytes, Slot] | None
    others: list[str]


class _Position:
    def __init__(self, store: SlotStore, clock: Clock) -> None:
        self.clock = clock
        self._named = [generation_named(store, name).clock for name in clock if retirement.is_generation(name)]

    def of(self, actor: str) -> int:
        counter = self.clock.get(actor, 0)
        for clock in self._named:
            counter = max(counter, clock.get(actor, 0))
        return counter

    def runs_beyond(self, roster: _Roster) -> Iterator[_Run]:
        is_past_all = roster.generation is None or self.of(roster.generation.name)
        return (run for run in (() if is_past_all else roster.runs) if self.of(run.actor) < run.last)


def entries_after(store: SlotStore, key: str, cursor: Clock, limit: int) -> tuple[list[Version], bool]:
    """The next entries in the log's order, and whether there are more."""
    roster, position = _roster(store, key), _Position(store, cursor)
    actors, whole = list(roster.others), []
    for run in position.runs_beyond(roster):
        if position.of(run.actor) < run.first:
            whole.append((run.first_time, run.actor))
        else:
            actors.append(run.actor)
    actors += [actor for _, actor in heapq.nsmallest(limit + 1, whole)]
    streams = [shown_entries(store, key, actor, position.of(actor)) for actor in actors]
    return _first_page(heapq.merge(*streams, key=_order), limit)


def last_entries(
    store: SlotStore, key: str, after: Clock, through: Clock, since: float | None, limit: int
) -> tuple[list[Version], bool]:
    """The latest entries between the two, newest first, and whether there are more."""
    roster, start, end = _roster(store, key), _Position(store, after), _Position(store, through)

    def last_of(actor: str) -> int:
        return through[actor] if actor in through else end.of(actor)  # a listed actor overrides its generation

    def backwards(actor: str) -> Iterator[tuple[bytes, Slot]]:
        first = max(start.of(actor), hidden_through(store, key, actor)) + 1
        last = min(last_of(actor), store.progress.get(actor, 0))
        return store.entries_before(key, kinds.entry_id(actor, first), kinds.entry_id(actor, last + 1))

    actors, whole = list(roster.others), 0
    for run in start.runs_beyond(roster):
        if whole > limit:  # runs come newest first, so enough entries are newer than any of the remaining runs'
            break
        if last_of(run.actor) >= run.first:
            actors.append(run.actor)
            whole += last_of(run.actor) >= run.last
    merged = heapq.merge(*map(backwards, actors), key=_order, reverse=True)
    earliest = -math.inf if since is None else since
    return _first_page(takewhile(lambda item: item[1].versions[0].time >= earliest, merged), limit)


def end_of(store: SlotStore, key: str) -> Clock:
    """A position at or past the last entry, and before any to come."""
    roster = _roster(store, key)
    end = {actor: store.progress[actor] for actor in roster.others if any(shown_entries(store, key, actor, 0))}
    return end | {roster.generation.name: 1} if roster.generation and roster.runs else end


def heads_of(store: SlotStore, key: str) -> Clock:
    """Each actor's first entry. The stand-in's counter changes when any of its actors' does."""
    roster = _roster(store, key)
    firsts = {actor: next(shown_entries(store, key, actor, 0), None) for actor in roster.others}
    heads = {actor: first[1].versions[0].counter for actor, first in firsts.items() if first}
    return heads | roster.stand_in[1].clock if roster.stand_in else heads


def position_at(store: SlotStore, key: str, time: float) -> Clock:
    """Past the entries from before `time`. An actor's times never decrease, so each takes a binary search."""

    def is_late(actor: str, counter: int) -> bool:
        following = next(entries_of(store, key, actor, counter), None)
        return following is None or following[1].versions[0].time >= time

    roster = _roster(store, key)
    searched = [*roster.others, *(run.actor for run in roster.runs if run.first_time < time <= run.last_time)]
    return {run.actor: run.last for run in roster.runs if run.last_time < time} | {
        actor: bisect_left(range(store.progress.get(actor, 0)), True, key=partial(is_late, actor)) for actor in searched
    }


def abridged(store: SlotStore, key: str, cursor: Clock) -> Clock:
    """The same position, with a generation in place of the actors whose entries it has all passed."""
    roster, position = _roster(store, key), _Position(store, cursor)
    if (generation := roster.generation) and not position.of(generation.name):
        unread = {run.actor for run in position.runs_beyond(roster)}
        retired = [actor for actor in roster.others if actor in generation.clock]
        unread.update(actor for actor in retired if any(shown_entries(store, key, actor, position.of(actor))))
        generation = generation.last_without(unread)
    if generation is None:
        return cursor
    clock = generation.clock
    rest = {actor: counter for actor, counter in cursor.items() if counter > clock.get(actor, 0)}
    is_worth_it = len(cursor) - len(rest) >= retirement.WORTH_NAMING or any(map(retirement.is_generation, cursor))
    return join(rest, {generation.name: 1}) if is_worth_it else cursor


def stand_in_for_tails(store: SlotStore, key: str) -> tuple[bytes, Slot] | None:
    return _roster(store, key).stand_in if kinds.ENTRY in store.tags(key) and newest_generation(store) else None


def spelt_out_tails(store: SlotStore, key: str, tails: Clock) -> tuple[Clock, bool]:
    """With the retired actors in place of their generation; and whether those are just as the read found them."""
    listed = {actor: tail for actor, tail in tails.items() if not retirement.is_generation(actor)}
    if len(listed) == len(tails):
        return tails, True
    clock = generation_named(store, name := min(tails.keys() - listed)).clock
    actors = [actor for actor in log_actors(store, key) if actor in clock and actor not in listed]
    shown = {run.actor: run.last for actor in actors if (run := _run_of(store, key, actor, clock[actor]))}
    if retirement.digest_of(sorted(shown.items())) == tails[name]:
        return listed | shown, True
    actors += [kinds.name_of(slot_id) for slot_id, _ in tagged(store, key, kinds.FLOOR)]
    return {actor: clock[actor] for actor in actors if actor in clock} | listed, False


def _roster(store: SlotStore, key: str) -> _Roster:
    generation = newest_generation(store)
    known = cast("_Roster | None", memo.value if (memo := store.memos.get(key)) else None)
    if type(known) is _Roster and known.generation is generation:
        return known
    actors, clock = list(log_actors(store, key)), generation.clock if generation else {}
    retired = [actor for actor in actors if actor in clock and not _has_entries_past(store, key, actor, clock[actor])]
    if generation is None or len(retired) < retirement.WORTH_NAMING:
        known = _Roster(generation, [], None, actors)
    else:
        runs = sorted(filter(None, (_run_of(store, key, actor, clock[actor]) for actor in retired)), reverse=True)
        tails, digest = {run.actor: run.last for run in runs}, retirement.digest_of(runs)
        stand_in = retirement.dots_standing_for(generation.name, tails, digest) if runs else None
        known = _Roster(generation, runs, stand_in, sorted({*actors} - {*retired}))
    own = [kinds.named(tag, actor) for tag in (kinds.ENTRY, kinds.FLOOR) for actor in known.others]
    despite = (*own, kinds.SUMMARY, kinds.REGISTER, kinds.MARKER, kinds.LEASE)
    store.memos.keep(key, Memo(known, despite, 2 + len(actors)))
    return known


def _has_entries_past(store: SlotStore, key: str, actor: str, counter: int) -> bool:
    return any(store.scan(key, kinds.entry_id(actor, counter + 1), kinds.after_entries(actor)))


def _run_of(store: SlotStore, key: str, actor: str, through: int) -> _Run | None:
    low, high = kinds.entry_id(actor, hidden_through(store, key, actor) + 1), kinds.entry_id(actor, through + 1)
    if not (head := next(store.scan(key, low, high), None)):
        return None
    first, last = head[1].versions[0], next(store.entries_before(key, low, high))[1].versions[0]
    return _Run(last.time, actor, last.counter, first.time, first.counter)


def _order(item: tuple[bytes, Slot]) -> tuple[float, str, int]:
    return age_order(item[1].versions[0])


def _first_page(entries: Iterable[tuple[bytes, Slot]], limit: int) -> tuple[list[Version], bool]:
    page, _ = page_of(islice(entries := iter(entries), limit))
    return [slot.versions[0] for _, slot in page], any(entries)
