from swarmctl.model.encoding.packing import pack
from swarmctl.model.encoding.values import encode
from swarmctl.model.slots import kinds
from swarmctl.model.slots.slot import Slot, Version
from swarmctl.ops.inspect.key_versions import KeyCopy, compare, merged


def slot(actor, counter, value=b"\x01", **seen):
    return Slot({**seen, actor: counter}, (Version(actor, counter, float(counter), actor, 1, value),))


def compared(*held):
    holdings = [KeyCopy([f"agent-{number}"], slots) for number, slots in enumerate(held, 1)]
    return compare(holdings, merged(holdings))


def test_who_is_behind_and_who_is_concurrent():
    old, left, right = slot("a", 1), slot("a", 2), slot("b", 1, a=1)
    versions = compared({b"r": left}, {b"r": right}, {b"r": old}, {}, None)
    assert [(v.label, v.state, v.behind, v.concurrent_with) for v in versions] == [
        ("A", "concurrent", [], ["B"]),
        ("B", "concurrent", [], ["A"]),
        ("C", "behind", ["A", "B"], []),
        ("D", "behind", ["A", "B", "C"], []),
        ("E", "not-compared", [], []),
    ]


def test_a_missing_slot_shows_though_the_clocks_over_the_whole_key_are_equal():
    whole, holed = compared({b"mx": slot("a", 1), b"my": slot("a", 2)}, {b"my": slot("a", 2)})
    assert whole.clock == holed.clock
    assert (whole.state, holed.state, holed.lacks_sample) == ("latest", "behind", ["field x"])


def test_other_content_under_the_same_clock_is_damage():
    versions = compared({b"r": slot("a", 1, encode("right"))}, {b"r": slot("a", 1, encode("wrong"))})
    assert [version.state for version in versions] == ["latest", "damaged"]


def test_a_replica_that_has_pruned_is_ahead_of_one_that_has_not():
    entries = {kinds.entry_id("a", n): slot("a", n) for n in (1, 2)}
    pruned = {kinds.entry_id("a", 2): slot("a", 2), kinds.named(kinds.FLOOR, "a"): slot("b", 1, pack((1, 1, {})))}
    assert [version.state for version in compared(entries, pruned)] == ["behind", "latest"]
