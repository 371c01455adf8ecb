import pytest

from swarmctl.model.encoding.values import encode
from swarmctl.model.errors import NotShardable
from swarmctl.model.keys.sharding import ABSENT, base_of, basis_of, change_from, translated


def translate(kind, before, after):
    basis = ABSENT if before is None else basis_of(before)
    return translated("key", kind, change_from(basis, encode(after)), after)


@pytest.mark.parametrize(
    ("kind", "before", "after", "added"),
    [
        ("counter", 5, 8, 3),
        ("counter", 5, 1, -4),
        ("counter", 5, 5, 0),
        ("counter", 5, 5.5, 0.5),
        ("counter", 0.25, 2, 1.75),
        ("counter", None, 0.25, 0.25),
        ("counter", None, 2, 2),
        ("log", [1, {"a": 1}], [1, {"a": 1}, 2, 3], [2, 3]),
        ("log", [1], [1], []),
        ("map", {"a": 1, "b": 2, "c": 3}, {"a": 1.0, "c": 3, "d": 4}, ("a", "d", "b")),
    ],
)
def test_deltas_appends_and_field_edits_translate(kind, before, after, added):
    assert translate(kind, before, after) == added


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        ("counter", 5, 1e301),
        ("counter", 0, True),
        ("log", [1, 2], [2, 3]),
        ("log", [1, 2], [1]),
        ("log", [1], [True, 2]),
        ("map", {"a": 1}, [1]),
    ],
)
def test_other_writes_are_refused(kind, before, after):
    with pytest.raises(NotShardable, match="undo"):
        translate(kind, before, after)


def test_base_siblings_give_their_greatest_or_their_union():
    assert base_of("counter", [7, 9, "odd", 8]) == 9
    assert base_of("log", [["a", "a", "x"], ["a", "a", "a", "y"]]) == ["a", "a", "x", "a", "y"]
    assert base_of("map", [{"a": 1, "b": 1}, {"b": 2, "c": 2}]) == {"a": 1, "b": 2, "c": 2}
