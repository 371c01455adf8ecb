"""Keeping a log's rollups exact when entries come back that they have counted before.

Summaries outlive a delete, and imported entries are new writes, which a rollup would count again. So the import writes
their summaries itself, and leaves out those that the swarm has had. Rollups go on from where a summary ends.

An entry that is still stored, deleted or not, is known by its time and writer. Of pruned ones only the summaries are
left, so as many entries as were pruned from a window are taken for them, if the summaries could have counted them.

Rules change. One that has gone may come back, so it gets its summaries too. A new one would count both a deleted entry
and its copy, so the import has the deleted ones rolled up, which prunes them, before it writes the copies.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from swarmctl.model.keys.rollup import Summary, summaries_in, window_number
from swarmctl.model.slots import kinds
from swarmctl.model.slots.bookkeeping import floor_in
from swarmctl.model.slots.slot import EMPTY, Version
from swarmctl.model.swarm.config import HOURLY_COUNT, RollupRule
from swarmctl.ops.transfer.lines import Slots
from swarmctl.ops.transfer.pieces import Head, Piece


def has_dated_entries(pieces: Sequence[Piece]) -> bool:
    """One without a time gets the present, and so is new."""
    return any(piece.slot_id == kinds.ENTRY and piece.time is not None for piece in pieces)


def has_entries(stored: Slots) -> bool:
    """Also deleted ones that wait to be counted."""
    return any(True for _ in _unpruned(stored))


def heads_for(pieces: Sequence[Piece], stored: Slots, rules: Sequence[RollupRule]) -> list[Head]:
    """`stored` is all that a replica has of the key once the import has made way; `rules` are those that match it."""
    held = list(_unpruned(stored))
    counted = list(summaries_in(each for each in stored.items() if each[0][:1] == kinds.SUMMARY))
    if not (held or counted):
        return []
    offered = [piece for piece in pieces if piece.slot_id == kinds.ENTRY]
    entries = [Version("", n, piece.time or 0.0, piece.writer, 0, piece.value) for n, piece in enumerate(offered)]
    current = {rule.id: rule for rule in rules or [HOURLY_COUNT]}
    former = {rule_id: RollupRule("", window=it.seconds, by=it.by, measure=it.measure) for rule_id, it in counted}
    heads = []
    for rule_id, rule in (former | current).items():
        earlier = defaultdict(list)
        for summary in (summary for its_rule, summary in counted if its_rule == rule_id):
            earlier[summary.window].append(summary)
        held_by_window = _by_window(rule, held)
        for number, coming in _by_window(rule, entries).items():
            summary, present = Summary.empty(rule, number), held_by_window.get(number, [])
            done = _counted(rule_id, number, present, stored)
            present = present if rule_id in current else done  # a former rule will never see the others
            summary.add(list(_new(coming, present, earlier[summary.window], len(present) - len(done))))
            if summary.count < len(coming):
                heads.append(Head(rule_id, number, summary, coming[-1].counter))
    return heads


def _new(
    coming: Sequence[Version], present: Sequence[Version], summaries: Sequence[Summary], uncounted: int
) -> Iterator[Version]:
    """Of one window. An entry that an earlier import brought back may be stored twice, under two actors."""
    by_actor: dict[str, Counter[tuple[float, str]]] = defaultdict(Counter)
    for entry in present:
        by_actor[entry.actor][entry.time, entry.writer] += 1
    known = Counter[tuple[float, str]]()
    for each in by_actor.values():
        known |= each
    pruned = sum(summary.count for summary in summaries) + uncounted - known.total()
    for entry in coming:
        if known[entry.time, entry.writer]:
            known[entry.time, entry.writer] -= 1
        elif pruned > 0 and any(summary.may_have_counted(entry) for summary in summaries):
            pruned -= 1
        else:
            yield entry


def _counted(rule_id: str, number: int, present: Sequence[Version], stored: Slots) -> list[Version]:
    """Those of a window's stored entries that are in the rule's summaries."""
    through = {}
    for actor in {entry.actor for entry in present}:
        summary = Summary.best_in(stored.get(kinds.summary_id(rule_id, actor, number), EMPTY))
        through[actor] = summary.through if summary else 0
    return [entry for entry in present if entry.counter <= through[entry.actor]]


def _unpruned(stored: Slots) -> Iterator[Version]:
    floors = {kinds.name_of(at): floor_in(slot).pruned for at, slot in stored.items() if at[:1] == kinds.FLOOR}
    entries = (slot.versions[0] for at, slot in stored.items() if at[:1] == kinds.ENTRY)
    return (entry for entry in entries if entry.counter > floors.get(entry.actor, 0))


def _by_window(rule: RollupRule, entries: Sequence[Version]) -> dict[int, list[Version]]:
    windows: dict[int, list[Version]] = {}
    for entry in entries:
        windows.setdefault(window_number(rule, entry.time), []).append(entry)
    return windows
