import math
import operator
import random

import pytest

from swarmctl import Match
from swarmctl.model.errors import InvalidInput

ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
SCALARS = [0, 1, -1, 1.5, 0.1, 2**40, "", "1", "a", "b'\"", "é", "[]", "true"]
OTHERS = [None, True, False, [], [1, "a"], b"\0"]
NAMES = ["n", "it's", 'a"b', "é [0]", "back\\slash"]


def keys(found):
    return [read.key for read in found]


def fits(field, name, operand):
    kinds = {int: "number", float: "number"}
    is_alike = kinds.get(type(field), type(field)) == kinds.get(type(operand), type(operand))
    if name in ORDERINGS:
        return is_alike and ORDERINGS[name](field, operand)
    return (is_alike and field == operand) == (name == "$eq")


def test_a_search_by_field_agrees_with_a_scan(a):
    draw = random.Random(1)
    for _ in range(6):
        with a.batch() as batch:
            for number in draw.sample(range(80), 40):
                fields = {name: draw.choice(SCALARS + OTHERS) for name in draw.sample(NAMES, 4)}
                batch.put(f"field/{number}", {"in": fields}) if draw.random() < 0.9 else batch.delete(f"field/{number}")
        held = list(a.scan("field/"))
        for _ in range(40):
            name, compare = draw.choice(NAMES), draw.choice(["$eq", "$ne", *ORDERINGS])
            operand = draw.choice(SCALARS + OTHERS * (compare not in ORDERINGS))
            where = draw.choice([{f"in.{name}": {compare: operand}}, {"in": {name: {compare: operand}}}])
            wanted = [read.key for read in held if fits(read.value["in"].get(name), compare, operand)]
            assert keys(a.find("field/", where=where, limit=100)) == wanted, where
            assert keys(a.find("field/", where=where, limit=5)) == wanted[:5], "so few need no worker"


def test_what_is_found_is_a_read_that_a_write_can_follow(a):
    a.put("read/1", {"n": 1})
    a.set_field("read/2", "n", 1)
    a.append("read/3", {"n": 1})
    found = a.find("read/", where={"n": 1})
    assert [(type(it), it.kind, it.score) for it in found] == [(Match, "register", None), (Match, "map", None)]
    assert [it.context for it in found] == [it.context for it in a.get_many(keys(found))]
    assert keys(a.find("read/", limit=1)) == ["read/1"]


def test_text_is_searched_by_its_words_and_stays_text(a):
    a.put("text/1", {"title": "Split brains", "tags": ["a café", {"deep": "NOT raft"}], "name": b"split"})
    a.put("text/2", "split " + "and more " * 30 + "brain")
    a.put("text/3", {"split": 1, "brain": 2})
    assert keys(found := a.find("text/", text="brain SPLIT")) == ["text/1", "text/2"]
    assert found[0].score > found[1].score > 0
    for text in ("cafe", "NOT raft", 'raft"', "(raft*", "^raft \0 -", "café: raft"):
        assert keys(a.find("text/", text=text)) == ["text/1"], text
    for text in ("", " ", '"', "*", "raft OR more", "strings:raft", "spl*", "c3BsaXQ"):
        assert a.find("text/", text=text) == [], text
    a.put("text/1", "healed")
    a.delete("text/2")
    assert (keys(a.find(text="healed")), a.find("text/", text="split")) == (["text/1"], [])


def test_vectors_are_ranked_by_cosine_and_combine_with_the_rest(a):
    draw = random.Random(2)
    vectors = {f"near/{number}": [draw.gauss(0, 3) for _ in range(16)] for number in range(50)}
    with a.batch() as batch:
        for number, (key, vector) in enumerate(vectors.items()):
            batch.put(key, {"embedding": vector, "odd": number % 2, "word": f"w{number % 3}"})
        for number, other in enumerate([[1, 2], [0] * 16, ["a"] * 16, "text", None, [[1]] * 16]):
            batch.put(f"near/other{number}", {"embedding": other, "at": {"v": [1e200, number * 1e200]}})
    near = [draw.random() for _ in range(16)]
    cosines = {k: sum(map(operator.mul, near, v)) / math.hypot(*near) / math.hypot(*v) for k, v in vectors.items()}
    best = sorted(cosines, key=cosines.get, reverse=True)

    assert keys(found := a.find("near/", near=near, limit=100)) == best
    assert [read.score for read in found] == pytest.approx([cosines[key] for key in best], abs=1e-5)
    both = a.find("near/", near=near, where={"odd": 1}, text="w0", limit=3)
    assert keys(both) == [key for key in best if int(key[5:]) % 6 == 3][:3]
    assert keys(a.find("near/", near=(1, 2), vector_field="at.v", limit=1)) == ["near/other2"]
    a.delete(best[0])
    a.put(best[1], {"embedding": [-number for number in near]})
    assert keys(a.find("near/", near=near, limit=100)) == [*best[2:], best[1]]


def test_a_key_with_several_vectors_is_found_once_by_its_best(a):
    a.put("chunks/many", {"embedding": [[1, 0.1], [1, 0.2], [1, 0.3], [1], "no vector", [0, 1]]})
    a.put("chunks/one", {"embedding": [1, 1]})
    a.put("chunks/far", {"embedding": [[-1, 0]]})
    assert keys(found := a.find("chunks/", near=[1, 0], limit=2)) == ["chunks/many", "chunks/one"]
    assert found[0].score == pytest.approx(1 / math.hypot(1, 0.1), abs=1e-5)
    assert keys(a.find("chunks/", near=[1, 0], where={"x": None})) == ["chunks/many", "chunks/one", "chunks/far"]


@pytest.mark.parametrize("count", [6, 600])
def test_a_field_gives_the_order_and_the_key_breaks_ties(a, count):
    values = {f"order{count}/{n:03}": {"at": {"t": n * 7 % 5}, "odd": n % 2} for n in range(count)}
    with a.batch() as batch:
        for key, value in values.items():
            batch.put(key, value)
    for order_by, sign in (("at.t", 1), ("-at.t", -1)):
        for where in (None, {"odd": 1}, {"odd": {"$gt": 0}}):
            wanted = sorted((sign * it["at"]["t"], key) for key, it in values.items() if it["odd"] or not where)
            found = a.find(f"order{count}/", where=where, order_by=order_by, limit=200)
            assert keys(found) == [key for _, key in wanted[:200]]


def test_a_score_reveals_nothing_outside_the_scope(a, worker):
    for number, words in enumerate(["merger talks", "lunch", "dinner", "tea"]):
        a.put(f"open/{number}", {"words": words, "embedding": [1, number]})
    [before] = worker.find(text="merger")
    for number in range(10):
        a.put(f"secret/{number}", {"words": "merger merger", "embedding": [1, 0]})
    assert [(it.key, it.score) for it in worker.find(text="merger")] == [("open/0", before.score)]
    assert a.find("open/", text="merger")[0].score != before.score
    assert keys(worker.find(near=[1, 0], limit=2)) == ["open/0", "open/1"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"where": "topic = 1"}, "`where` is a dict"),
        ({"where": {"n": {"$like": 1}}}, r"no operator '\$like'"),
        ({"where": {"n": {"$gt": None}}}, "a number or a string"),
        ({"where": {str(n): n for n in range(51)}}, "at most 50"),
        ({"text": 5}, "must be a string"),
        ({"near": [0, 0]}, "not all of them 0"),
        ({"near": [math.nan]}, "finite numbers"),
        ({"near": "split brain"}, "finite numbers"),
        ({"order_by": "n", "text": "a"}, "can't go with them"),
        ({"order_by": 1}, "must be a string"),
        ({"limit": 0}, "`limit` is a whole number"),
        ({"timeout": -1}, "`timeout` is a number"),
    ],
)
def test_a_bad_argument_is_named(a, options, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        a.find(**options)
