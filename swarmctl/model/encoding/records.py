"""Turning what msgpack or JSON decoded into typed records, checking every field against its annotation on the way.

A NamedTuple travels as an array, and a dataclass as a map of its fields. In both, fields that the reader does not know
are ignored and missing ones take their defaults, so a record may gain fields, with defaults, at its end.
"""

from __future__ import annotations

import dataclasses
from collections import abc
from collections.abc import Callable
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")
Decoder = Callable[[Any], T]


class Malformed(ValueError):
    """Not of the shape that its type says."""


class UnknownTag(Malformed):
    """Perhaps a later version's."""


class Tagged:
    """One of a family of dataclasses, which travels as an array: its name in lower case, then its fields."""

    tag: ClassVar[str]
    _family: ClassVar[dict[str, type]]
    _decoders: ClassVar[dict[str, Decoder[Any]]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.tag, cls._decoders = cls.__name__.lower(), {}
        if Tagged in cls.__bases__:
            cls._family = {}
        else:
            cls._family[cls.tag] = cls

    @classmethod
    def decoded(cls, raw: Any) -> Any:
        if type(raw) is tuple and raw and type(raw[0]) is str and (known := cls._decoders.get(raw[0])):
            return known(raw[1:])
        kind = cls._family.get(raw[0]) if _array(raw) and type(raw[0]) is str else _refuse("a tag", raw)
        if kind is None or "__dataclass_fields__" not in vars(kind) or not issubclass(kind, cls):
            raise UnknownTag(f"{raw[0][:40]!r} is no known {cls.__name__.lower()}")
        return cls._decoders.setdefault(raw[0], _array_decoder(kind))(raw[1:])


def decode_as(kind: type[T], raw: object) -> T:
    """Raises Malformed."""
    return cast(T, decoder(cast(Any, kind))(raw))


@cache
def decoder(kind: Any) -> Decoder[Any]:
    """A class may bring a quicker `decoded` of its own, and `Annotated[T, check]` has `check` judge the T."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any or kind is object:
        return lambda raw: raw
    if kind is float:
        return lambda raw: raw if type(raw) is float else float(_exactly(int)(raw))
    if kind in (bool, int, str, bytes, NoneType, None):
        return _exactly(cast(Any, kind or NoneType))
    if origin is Annotated:
        plain, inner, check = _plain_types(arguments[0]), decoder(arguments[0]), arguments[1]
        return lambda raw: check(raw if type(raw) in plain else inner(raw))
    if origin is Literal:
        return lambda raw: raw if raw in arguments else _refuse(f"one of {arguments}", raw)
    if origin in (Union, UnionType):
        return _first_that_fits(kind)
    if origin in (dict, abc.Mapping):
        return _by_key(*arguments)
    if origin is tuple and arguments[-1] is not ...:
        return _in_order(tuple, arguments, len(arguments))
    if origin in (tuple, list, frozenset, abc.Sequence):
        item, collect = decoder(arguments[0]), list if origin is abc.Sequence else origin
        return lambda raw: collect(map(item, raw if type(raw) is tuple else _array(raw)))
    if hasattr(kind, "decoded"):
        return cast(Decoder[Any], kind.decoded)
    return _from_map(kind) if dataclasses.is_dataclass(kind) else _array_decoder(kind)


@cache
def _array_decoder(kind: Any) -> Decoder[Any]:
    """For a record whose fields come in order."""
    if dataclasses.is_dataclass(kind):
        names, least = [each.name for each in dataclasses.fields(kind)], len(_required(kind))
    else:
        names, least = kind._fields, len(kind._fields) - len(kind._field_defaults)
    hints = get_type_hints(kind, include_extras=True)
    return _in_order(kind, [hints[name] for name in names], least)


def as_sent(record: object) -> object:
    """The `default` for an encoder. It raises TypeError for what is no dataclass."""
    return (record.tag, *vars(record).values()) if isinstance(record, Tagged) else fields_of(record)


def fields_of(record: object) -> dict[str, object]:
    return {each.name: getattr(record, each.name) for each in dataclasses.fields(cast(Any, record))}


def _from_map(kind: Any) -> Decoder[Any]:
    hints, required = get_type_hints(kind, include_extras=True), _required(kind)
    parts = {each.name: decoder(hints[each.name]) for each in dataclasses.fields(kind)}

    def decode(raw: Any) -> Any:
        if missing := required.difference(_exactly(dict)(raw)):
            raise Malformed(f"{kind.__name__} lacks {', '.join(sorted(missing))}")
        return kind(**{name: parts[name](value) for name, value in raw.items() if name in parts})

    return decode


def _required(kind: Any) -> set[str]:
    return {f.name for f in dataclasses.fields(kind) if f.default is f.default_factory is dataclasses.MISSING}


_IN_ORDER = """
def decode(raw):
    if type(raw) is not tuple or len(raw) != {count}:
        return uneven(raw)
    [{names}] = raw
    return {record}
"""


def _in_order(kind: Any, fields: abc.Sequence[Any], least: int) -> Decoder[Any]:
    """It is written out field by field, as dataclasses are: a loop would take three times as long."""
    parts, numbers = [decoder(each) for each in fields], range(len(fields))

    def uneven(raw: Any) -> Any:
        if len(_array(raw)) < least:
            raise Malformed(f"{least} fields were expected, and {len(raw)} came")
        values = [part(each) for part, each in zip(parts, raw, strict=False)]
        return tuple(values) if kind is tuple else kind(*values)

    scope: dict[str, Any] = {"uneven": uneven, "kind": kind, "new": tuple.__new__}
    checked = " ".join(f"{_checking(fields[n], f'f{n}', scope)}," for n in numbers)
    record = (
        f"({checked})"
        if kind is tuple
        else f"new(kind, ({checked}))"
        if issubclass(kind, tuple)
        else f"kind({checked})"
    )
    exec(_IN_ORDER.format(count=len(fields), names=", ".join(f"f{n}" for n in numbers), record=record), scope)
    return cast(Decoder[Any], scope["decode"])


_BY_KEY = """
def decode(raw):
    decoded = {{}}
    for key, item in (raw if type(raw) is dict else refuse("dict", raw)).items():
        decoded[{key}] = {item}
    return decoded
"""


def _by_key(key: Any, item: Any) -> Decoder[Any]:
    scope: dict[str, Any] = {"refuse": _refuse}
    exec(_BY_KEY.format(key=_checking(key, "key", scope), item=_checking(item, "item", scope)), scope)
    return cast(Decoder[Any], scope["decode"])


def _checking(kind: Any, name: str, scope: dict[str, Any]) -> str:
    """An expression for the checked variable, which spares the usual values a call. What it calls goes into `scope`."""
    scope[f"decode_{name}"], passed, in_full = decoder(kind), name, f"decode_{name}({name})"
    if kind is Any or kind is object:
        return name
    if _may_be_empty(kind):
        return f"() if {name} == () else {in_full}"
    if get_origin(kind) is Annotated:
        kind, scope[f"check_{name}"], *_ = get_args(kind)
        passed, scope[f"decode_{name}"] = f"check_{name}({name})", decoder(kind)
        in_full = f"check_{name}({in_full})"
    if get_origin(kind) in (Union, UnionType) and get_args(kind)[1:] == (NoneType,):
        scope[f"decode_{name}"] = decoder(get_args(kind)[0])
    plain = _plain_types(kind)
    tests = [f"{name} is None"] * (NoneType in plain)
    tests += sorted(f"type({name}) is {each.__name__}" for each in plain - {NoneType})
    return f"{passed} if {' or '.join(tests)} else {in_full}" if tests else in_full


def _may_be_empty(kind: Any) -> bool:
    return get_origin(kind) is abc.Sequence or (get_origin(kind) is tuple and get_args(kind)[-1] is ...)


def _plain_types(kind: Any) -> set[type]:
    """The types that pass for it as they are."""
    options = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    return {each for each in options if each in (bool, int, float, str, bytes, NoneType)}


def _first_that_fits(union: Any) -> Decoder[Any]:
    as_they_are = _plain_types(union)
    *others, last = [decoder(kind) for kind in get_args(union) if kind is not NoneType]

    def decode(raw: Any) -> Any:
        if type(raw) in as_they_are:
            return raw
        for attempt in others:
            try:
                return attempt(raw)
            except Malformed:
                continue
        return last(raw)

    return decode


@cache
def _exactly(kind: type) -> Decoder[Any]:
    return lambda raw: raw if type(raw) is kind else _refuse(kind.__name__, raw)


def _array(raw: Any) -> Any:
    return raw if isinstance(raw, tuple | list) else _refuse("an array", raw)


def _refuse(expected: str, raw: object) -> Any:
    raise Malformed(f"{expected} was expected, and {type(raw).__name__} came")
