from random import Random

from swarmctl.protocol.decided import ordering
from swarmctl.protocol.decided.ordering import SortedEntries


def test_entries_stay_in_order_as_chunks_split_and_empty(monkeypatch):
    monkeypatch.setattr(ordering, "_LONGEST_CHUNK", 4)
    random, entries, expected = Random(1), SortedEntries(), set()
    for step in range(4000):
        entry, is_growing = (random.randrange(60),), step // 500 % 2 == 0
        if entry in expected and (not is_growing or random.random() < 0.3):
            entries.remove(entry)
            expected.remove(entry)
        elif entry not in expected and is_growing:
            entries.add(entry)
            expected.add(entry)
        assert (list(entries.after()), len(entries)) == (sorted(expected), len(expected))
        assert entries.first == min(expected, default=None)
        assert list(entries.after(entry)) == sorted(each for each in expected if each > entry)
