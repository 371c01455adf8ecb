from hypothesis import given
from hypothesis import strategies as st

from swarmctl.model import limits
from swarmctl.model.encoding.packing import pack
from swarmctl.model.encoding.values import encode
from swarmctl.model.keys.rollup import OVERFLOW, Measure, Summary, summary_rows
from swarmctl.model.slots import kinds
from swarmctl.model.slots.slot import Slot, Version
from swarmctl.model.swarm.config import RollupRule
from tests.support.strategies import seeded, values

RULE = RollupRule("log", by=("model",), measure=("tokens",))


def folded(entries, summary=None, first=1):
    summary = summary or Summary.empty(RULE, 0)
    summary.add([Version("a", counter, 0.0, "a", 0, encode(value)) for counter, value in enumerate(entries, first)])
    return summary


def slot_of(*summaries):
    return Slot({}, tuple(Version(f"r{n}", 1, 0.0, "r", 0, each.packed()) for n, each in enumerate(summaries)))


def rows_of(*summaries):
    return summary_rows([(kinds.summary_id(RULE.id, f"a{n}", 0), slot_of(each)) for n, each in enumerate(summaries)])


@seeded
@given(st.lists(values | st.fixed_dictionaries({"model": values, "tokens": values}), max_size=12), st.integers(0, 12))
def test_rolling_up_in_two_goes_gives_the_same_bytes_as_in_one(entries, cut):
    resumed = Summary.best_in(slot_of(folded(entries[:cut])))
    assert folded(entries[cut:], resumed, cut + 1).packed() == folded(entries).packed()
    assert sum(row.count for row in rows_of(folded(entries))) == len(entries)


def test_floats_are_added_in_order_on_every_python():
    (row,) = rows_of(folded([{"tokens": 0.1}] * 10))
    assert row.measures["tokens"].sum == 0.9999999999999999


def test_actors_add_up_and_what_is_no_number_is_counted_but_not_measured():
    one = folded([{"model": "q", "tokens": 5}, {"model": "q", "tokens": True}, "text"])
    other = folded([{"model": "q", "tokens": -2}])
    assert [(row.group, row.count, row.measures) for row in rows_of(one, other)] == [
        ({"model": "q"}, 3, {"tokens": Measure(3, -2, 5)}),
        ({"model": None}, 1, {}),
    ]


def test_the_summary_that_covers_more_wins_whichever_is_newer():
    longer, shorter = folded([1, 2, 3]), folded([1, 2])
    assert Summary.best_in(slot_of(longer, shorter)).count == Summary.best_in(slot_of(shorter, longer)).count == 3


def test_groups_past_the_limit_share_one_row(monkeypatch):
    monkeypatch.setattr(limits, "ROLLUP_GROUPS", 2)
    rows = rows_of(folded([{"model": name} for name in "abcda"]))
    assert {row.group["model"]: row.count for row in rows} == {"a": 2, "b": 1, OVERFLOW: 2}


def test_a_sum_past_64_bits_goes_on_as_a_float():
    (row,) = rows_of(folded([{"tokens": 2**63}] * 4))
    assert row.measures["tokens"].sum == 2.0**65


def test_dots_reach_inside_an_entry_and_what_is_skipped_is_counted():
    rule = RollupRule("log", by=("$writer", "choices.0.end"), measure=("usage.tokens", "cost"))
    choices = [{"end": "stop"}]
    entries = [{"usage": {"tokens": 5}, "cost": "0.1"}, {"usage.tokens": 2}, {"usage": {"tokens": "7"}}, {"usage": 1}]
    [row] = rows_of(folded([entry | {"choices": choices} for entry in entries], Summary.empty(rule, 0)))
    assert row.group == {"$writer": "a", "choices.0.end": "stop"}
    assert (row.measures, row.skipped) == ({"usage.tokens": Measure(7, 2, 5)}, {"usage.tokens": 2, "cost": 4})


def test_a_summary_of_store_format_1_is_read_and_added_to():
    rows = {pack(["q"]): (2, [(7, 2, 5)]), pack(["text"]): (1, [None])}
    stored = pack((3, 3, 0.0, 3600.0, RULE.by, RULE.measure, rows))
    summary = Summary.best_in(Slot({}, (Version("r", 1, 0.0, "r", 0, stored),)))
    summary = folded([{"model": "q", "tokens": 1}, {"model": "q"}], summary, first=4)
    assert [(row.count, row.measures, row.skipped) for row in rows_of(summary)] == [
        (4, {"tokens": Measure(8, 1, 5)}, {"tokens": 1}),
        (1, {}, {"tokens": 1}),
    ]
