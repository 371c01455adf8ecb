"""What the client can tell of how an update uses its value."""

import random
from collections import Counter

from swarmctl.api.usage import forms
from swarmctl.api.usage.forms import form_of
from swarmctl.api.usage.hindsight import Hindsight
from tests.api import functions


def test_each_function_has_its_form():
    assert functions.misjudged(form_of) == []


def expression(chance, depth):
    if not depth or chance.random() < 0.2:
        return chance.choice(["n", "n", "m", "step", "step", "1", "2.5", "0"])
    shapes = ["({} + {})"] * 5 + ["({} - {})", "({} * {})", "-{}", "max({}, {})", "({} or {})", "({} and {})"]
    shapes += ["({} if {} < {} else {})", "({} if {} else {})", "plus({}, {})", "(lambda: {})()", "[{}, {}][0]"]
    shapes += ["(m := {})", "sum(each + {} for each in (1, 2))", "(not {})", "{{1: {}}}[1]"]
    return chance.choice(shapes).format(*(expression(chance, depth - 1) for _ in range(4)))


def test_whatever_is_said_to_add_does_add_the_same_to_any_total():
    chance, found = random.Random(1), Counter()
    for _ in range(1000):
        first, second, last = (expression(chance, depth) for depth in (1, 1, 2))
        source = f"def f(n):\n m = step\n m = {first}\n for _ in (1, 2):\n  n, m = n + step, {second}\n return {last}"
        exec(source, scope := {"step": 3, "plus": lambda a, b: a + b})
        found[form := form_of(scope["f"], 0)] += 1
        if form == "adds":
            assert len({scope["f"](total) - total for total in (-6, -3, 0, 1, 50)}) == 1, source
    assert min(found["adds"], found["tests"], found["computes"]) > 15


def test_code_is_looked_at_once_and_again_only_if_its_helper_changes(monkeypatch):
    looks, walk = [], forms.Walk
    monkeypatch.setattr(forms, "Walk", lambda *arguments: looks.append(1) or walk(*arguments))

    def calling(helper):
        return lambda total: helper(total) + 1

    helpers = [functions.add_each, functions.spend] * 50
    assert [form_of(calling(helper), 0) for helper in helpers] == ["adds", "bounded"] * 50
    assert len(looks) == 2


def test_a_function_with_too_many_paths_is_unclear():
    branches = "".join(f"    x{n} = 1 if flag() else 2\n" for n in range(40))
    exec(f"def f(n):\n{branches}    return n + 1", scope := {})
    assert form_of(scope["f"], 0) == "unclear"


def test_a_receipt_counts_as_unread_only_once_its_client_has_moved_on():
    hindsight, function = Hindsight(), functions.add_each

    def update(key):
        hindsight.note_sent(key, function, signs := hindsight.signs(key, function))
        return signs

    assert [update("a"), update("a"), update("b")] == [(), ("unread",), ("unread",)]
    hindsight.note("a", function, "read")
    hindsight.note("a", function, "raised")
    assert [update("a"), update("a"), update("b"), update("c")] == [("raised", "read"), ("unread",), ("unread",), ()]
