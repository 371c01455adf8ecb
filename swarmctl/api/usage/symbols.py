"""Stand-ins for the values in a function, and what each operation on them shows of how it uses its argument."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

Role = Literal[
    "free",  # owes nothing to the argument
    "value",  # the argument or a copy; or, with `at`, a field of it
    "grown",  # that, with something free added
    "room",  # something free, less that
    "extreme",  # the greater or the lesser of that and something free
    "item",  # of the list
    "length",
    "verdict",  # of a test that has been noted
    "derived",  # from the argument, in any other known way
    "unknown",  # from code that was given the argument, and could not be followed
    "literal",  # a dict display, whose `parts` are its keys and values by turns
    "method",  # `name`, of `parts[0]`
    "null",  # what CPython puts beside a function that it is about to call
]
Note = Literal[
    "bound",  # The tests: of a number against a free one,
    "length",  # of a list's length,
    "age",  # of an item's size,
    "member",  # of whether an item is there,
    "truth",  # of whether it is 0 or empty,
    "extreme",  # by `max` or `min`,
    "test",  # and any other.
    "grows",  # What is done to a list.
    "walks",
    "sorts",
    "pops",
    "trims",
    "removes",
    "alters",
    "sets",  # A field gets something other than a sum.
    "whole",  # A dict is used as a whole.
    "leaks",  # Something of the argument leaves the function.
    "effects",  # It changes something outside itself.
    "raises",
    "lost",  # Some path could not be followed.
]


class Symbol(NamedTuple):
    role: Role
    name: tuple[Any, ...] = ()
    """Free symbols of one name are the same thing."""
    at: tuple[Hashable, ...] = ()
    parts: tuple[Symbol, ...] = ()

    @property
    def is_free(self) -> bool:
        return self.role == "free" or (self.role in ("literal", "method") and all(p.is_free for p in self.parts))

    @property
    def is_linear(self) -> bool:
        return self.role in ("value", "grown")


def constant(value: object) -> Symbol:
    return Symbol("free", ("constant", value))


VALUE, NULL, VERDICT, UNKNOWN = Symbol("value"), Symbol("null"), Symbol("verdict"), Symbol("unknown")
EMPTY, NEGATED, EACH = Symbol("free", ("empty",)), Symbol("free", ("negated",)), Symbol("free", ("each",))
_ORDER = ("<", "<=", ">", ">=")
_LIST_METHODS: dict[str, Note] = {"pop": "pops", "remove": "removes", "sort": "sorts", "count": "member"}


class Trace:
    """What was seen on all paths together. Each operation is given some symbol that is not free."""

    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.notes: set[Note] = set()
        self.fields: set[tuple[Any, ...]] = set()
        """The names of those that were read or written."""
        self.bounds: set[tuple[Any, ...]] = set()
        """The names of what the value itself was compared with."""

    def derive(self, *symbols: Symbol) -> Symbol:
        if self.kind is dict and any(symbol.is_linear and not symbol.at for symbol in symbols):
            self.notes.add("whole")
        return UNKNOWN if UNKNOWN in symbols else Symbol("derived")

    def leak(self, *symbols: Symbol) -> Symbol:
        self.notes.add("leaks")
        if self.kind is dict and any(symbol.is_linear and not symbol.at for symbol in symbols):
            self.notes.add("lost")  # any field may be read there
        return UNKNOWN

    def arithmetic(self, sign: str, left: Symbol, right: Symbol) -> Symbol:
        if sign == "[]":
            return self.subscript(left, right)
        if sign == "|" and self.kind is dict:
            return self.merge(left, right)
        if sign == "+" and self.kind is list and left.role not in ("item", "length"):
            return self.extend(left, right)
        ours, other = (right, left) if left.is_free else (left, right)
        if other.is_free and ours.role in ("item", "length"):
            return ours
        if other.is_free and ours.is_linear and sign in ("+", "-") and self.kind is not list:
            return Symbol("room") if sign == "-" and ours is right else Symbol("grown", at=ours.at)
        return (
            Symbol("room") if other.is_free and ours.role == "room" and sign in ("+", "-") else self.derive(left, right)
        )

    def extend(self, items: Symbol, more: Symbol) -> Symbol:
        if items == EMPTY and self.kind is list:
            return more
        if more.is_free or items.is_free:
            self.notes.add("grows")
        return Symbol("grown", at=items.at) if items.is_linear and more.is_free else self.derive(items, more)

    def compare(self, sign: str, left: Symbol, right: Symbol) -> Symbol:
        ours, other = (right, left) if left.is_free else (left, right)
        note: Note = "test"
        if other.is_free and ours.role == "length":
            note = "length"
        elif other.is_free and ours.role == "item":
            note = "age" if sign in _ORDER else "member"
        elif other.is_free and (ours.is_linear or ours.role == "room") and sign in _ORDER:
            note = "bound"
            if ours == VALUE:
                self.bounds.add(other.name)
        self.derive(left, right)
        self.notes.add(note)
        return VERDICT

    def contains(self, item: Symbol, container: Symbol) -> Symbol:
        if self.kind is dict and container.is_linear and item.is_free:
            self.subscript(container, item)
        else:
            self.derive(item, container)
        self.notes.add("member" if item.is_free else "test")
        return VERDICT

    def branch(self, symbol: Symbol) -> None:
        if symbol != VERDICT:
            self.derive(symbol)
            self.notes.add("truth" if symbol.is_linear or symbol.role == "length" else "test")

    def walk(self, items: Symbol) -> Symbol:
        self.notes.add("walks")
        return UNKNOWN if self.derive(items) == UNKNOWN else Symbol("item")

    def subscript(self, container: Symbol, key: Symbol) -> Symbol:
        if not key.is_free or container.role in ("unknown", "literal"):
            return self.derive(container, key)
        if self.kind is dict and container.is_linear:
            self.fields.add(container.at[0] if container.at else key.name)  # type: ignore[arg-type]
            return Symbol("value", at=(*container.at, key.name))
        if key.name[0] != "slice" or container.role == "item":
            return Symbol("item")
        start, stop = key.name[1:3]
        if start == stop == constant(None):
            return container
        self.notes.add(
            "pops" if _is_negative(stop) or (stop == constant(None) and not _is_negative(start)) else "trims"
        )
        return self.derive(container)

    def store(self, container: Symbol, key: Symbol, stored: Symbol | None) -> None:
        """`container[key] = stored`, or with None `del container[key]`."""
        if self.kind is not dict:
            self.notes.add("pops" if stored is None else "alters")
        elif self.subscript(container, key)._replace(role="grown") != stored:
            self.derive(stored or EMPTY)
            self.notes.add("sets")

    def merge(self, into: Symbol, more: Symbol) -> Symbol:
        if into == EMPTY and self.kind is dict:
            return more
        if self.kind is not dict or not into.is_linear or more.role != "literal":
            return UNKNOWN
        for key, stored in zip(more.parts[::2], more.parts[1::2], strict=True):
            self.store(into, key, stored)
        return into._replace(role="grown")

    def call_method(self, owner: Symbol, name: str, given: Sequence[Symbol]) -> Symbol:
        if name == "copy":
            return owner
        if self.kind is dict and owner.is_linear and given:
            if name in ("get", "setdefault") and all(each.is_free for each in given):
                if given[1:] and given[1] not in (constant(0), EMPTY):  # a count that starts elsewhere is no plain sum
                    self.notes.add("sets")
                return self.subscript(owner, given[0])
            if name == "pop":
                self.store(owner, given[0], None)
                return Symbol("derived")
            if name == "update" and self.merge(owner, given[0]) != UNKNOWN:
                return constant(None)
        if self.kind is list and name in ("append", "extend") and (given[0].is_free or not owner.is_linear):
            if given[0].is_free:
                self.notes.add("grows")
            return constant(None)
        self.notes.add(
            "sets" if self.kind is dict else _LIST_METHODS.get(name, "alters" if self.kind is list else "lost")
        )
        return self.derive(owner, *given)

    def call_builtin(self, name: str, given: Sequence[Symbol]) -> Symbol:
        ours, *others = sorted(given, key=lambda symbol: symbol.is_free)
        if name in ("isinstance", "type"):
            return Symbol("free", ("type",))
        if name in ("copy", "deepcopy", "list", "dict", "float", "int") and not others:
            return ours
        if name in ("max", "min"):
            self.notes.add("extreme")
            if ours == VALUE and others and all(each.is_free for each in others):
                return Symbol("extreme")
        elif name == "len" or (name == "sum" and self.kind is not object):
            return UNKNOWN if self.derive(ours) == UNKNOWN else Symbol("length")
        elif name in ("any", "all"):
            return VERDICT
        elif name == "sorted":
            self.notes.add("sorts")
        elif name not in ("set", "enumerate", "reversed", "abs"):
            return self.leak(*given)
        return self.derive(*given)


def _is_negative(symbol: Symbol) -> bool:
    return symbol == NEGATED or (
        symbol.name[:1] == ("constant",) and type(symbol.name[1]) is int and symbol.name[1] < 0
    )
