"""Names what an update's function does with its value. Each function's code is looked at once."""

from __future__ import annotations

from functools import lru_cache
from types import MethodType

from swarmctl.api.usage.bytecode import Walk
from swarmctl.api.usage.lookups import ROOT, Route, follow, likeness
from swarmctl.api.usage.symbols import EACH, UNKNOWN, VALUE, Symbol, Trace, constant
from swarmctl.model.recording.usage import Form

_TESTS = frozenset({"bound", "length", "age", "member", "truth", "extreme", "test"})
_CHANGES = frozenset({"sorts", "pops", "trims", "removes", "alters"})
_VARIANTS = 16
"""Findings kept for one piece of code, which may call another helper each time."""


def form_of(function: object, value: object) -> Form:
    """Of `value`, only the type matters."""
    kind: type = type(value) if type(value) in (list, dict) else object
    known = _findings(identity(function), kind)
    for consulted, form in known:
        if not consulted or all(likeness(follow(function, route)) == was for route, was in consulted):
            return form
    if len(known) >= _VARIANTS:
        return "unclear"
    walk = Walk(function, kind)
    try:
        form = _named(walk.trace, walk.results())
    except Exception:  # an instruction that a later Python has changed must not stop an `update`
        form = "unclear"
    known.append(([each for each in walk.consulted.items() if each[0] != ROOT], form))
    return form


def identity(function: object) -> object:
    """The same for every closure that one `lambda` or `def` makes."""
    like = likeness(function)
    if like is MethodType or isinstance(like, tuple):
        return like, identity(getattr(function, "__func__" if like is MethodType else "func"))
    return like


@lru_cache(1024)
def _findings(code: object, kind: type) -> list[tuple[list[tuple[Route, object]], Form]]:
    return []


def _named(trace: Trace, results: set[Symbol]) -> Form:
    notes = trace.notes
    if trace.kind is dict:
        return _of_dict(trace, results)
    tests, is_sum = notes & _TESTS, all(each.is_linear for each in results)
    if tests == {"truth"} and not ("raises" in notes or notes & _CHANGES or results & {VALUE, constant(0)}):
        return "unclear"  # as in `n + 1 if n else 1`, which may only be making the key
    if form := (_of_list if trace.kind is list else _of_number)(trace, results):
        return form
    if tests:
        return "tests"
    if notes & {"leaks", "lost", "walks"} or UNKNOWN in results or not results:
        return "unclear"
    if notes & _CHANGES:
        return "computes"
    return "adds" if is_sum else "replaces" if all(each.is_free for each in results) else "computes"


def _of_number(trace: Trace, results: set[Symbol]) -> Form | None:
    tests, changed = trace.notes & _TESTS, results - {VALUE}
    if tests and tests <= {"bound", "truth"} and changed == {Symbol("grown")} and "lost" not in trace.notes:
        return "bounded"
    if trace.notes == {"extreme"} and changed == {Symbol("extreme")}:
        return "extreme"
    if trace.notes == {"bound"} and VALUE in results and [each.name for each in changed] == list(trace.bounds):
        return "extreme"
    return None


def _of_list(trace: Trace, results: set[Symbol]) -> Form | None:
    notes = trace.notes
    tests, changes, tells = notes & _TESTS, notes & _CHANGES, notes & {"raises", "effects", "leaks"}
    if "lost" in notes or "alters" in notes or UNKNOWN in results:
        return None
    if "grows" not in notes:
        if changes - {"trims"} == {"pops"} and tests <= {"truth", "length"} and "leaks" in notes:
            return "takes"
        is_filter = "walks" in notes and tests == {"member"} and not changes
        return "removes" if is_filter or (changes == {"removes"} and tests <= {"member"}) else None
    if {"age", "length"} <= tests <= {"age", "length", "truth"} and "sorts" not in notes:
        return "rate"
    if not changes and all(each.is_linear for each in results):
        if tests == {"member"}:
            return "first" if tells else "unique"
        return "capped" if "length" in tests and tests <= {"length", "member"} else None
    if tells:
        return None
    if changes == {"sorts", "trims"} and not tests:
        return "ranks"
    drops_old = ("walks" in notes and tests == {"age"} and not changes) or changes in ({"trims"}, {"pops"})
    return "window" if drops_old and tests <= {"age", "length", "truth"} else None


def _of_dict(trace: Trace, results: set[Symbol]) -> Form:
    notes = trace.notes
    if results and not (notes - {"effects"} or trace.fields) and all(each.is_free for each in results):
        return "replaces"
    is_rebuilt = any(each.role == "literal" for each in results)
    results = {trace.merge(VALUE, each) if each.role == "literal" else each for each in results}
    if "whole" in notes:
        return "spans"
    if "lost" in notes or not results or not all(each.is_linear and not each.at for each in results):
        return "unclear"
    is_one = len(trace.fields) == 1 and EACH.name not in trace.fields and not is_rebuilt
    if notes <= {"effects", "raises"}:
        return "count" if is_one else "counts"
    if is_one:
        return "field"
    are_distinct = len(trace.fields) > 1 and all(name[0] == "constant" for name in trace.fields)
    return "spans" if are_distinct and notes & _TESTS else "unclear"
