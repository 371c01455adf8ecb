"""`@frozen`, for records. It stands for `@dataclass(frozen=True)`, and takes a tenth of the time to define.

`dataclass` compiles six methods for each class, which would be a third of a command's start. Here it compiles only
`__init__`, and that on first use. It is the type checker that refuses an assignment, so a record is also quicker to
make.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, fields, make_dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from typing import dataclass_transform
else:  # Python 3.10 has none

    def dataclass_transform(**_):
        return lambda decorator: decorator


T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(kind: type[T]) -> type[T]:
    kind.__doc__ = kind.__doc__ or kind.__name__  # or `dataclass` would work out its signature
    made: Any = dataclass(init=False, eq=False, repr=False)(kind)
    made.__init__ = _LateInit(made)
    values = _getter([each.name for each in fields(made) if each.compare])
    hashed = _getter([each.name for each in fields(made) if each.compare and each.hash is not False])
    made.__eq__ = lambda self, other: values(self) == values(other) if type(other) is type(self) else NotImplemented
    made.__hash__ = lambda self: hash(hashed(self))
    if "__repr__" not in vars(kind):
        made.__repr__ = _describe
    return kind


class _LateInit:
    """A command defines over a hundred kinds of record, and makes few of them."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind

    def __get__(self, record: object, owner: type) -> object:
        kind = self._kind
        parts = [(each.name, each.type, copy(each)) for each in fields(kind)]
        after = {"__post_init__": kind.__post_init__} if hasattr(kind, "__post_init__") else {}
        twin: Any = make_dataclass(kind.__name__, parts, namespace={"__doc__": "-", **after}, eq=False, repr=False)
        kind.__init__ = twin.__init__
        return twin.__init__.__get__(record, owner)


def _getter(names: list[str]) -> Callable[[object], object]:
    return attrgetter(*names) if names else lambda record: ()


def _describe(record: Any) -> str:
    shown = ", ".join(f"{each.name}={getattr(record, each.name)!r}" for each in fields(record) if each.repr)
    return f"{type(record).__qualname__}({shown})"
