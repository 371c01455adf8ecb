"""`@frozen`, for records. It stands for `@dataclass(frozen=True)`, and takes a fifth of the time to define.

`dataclass` compiles six methods for each class, which would be a third of a command's start. Here it compiles only
`__init__`, and it is the type checker that refuses an assignment, so a record is also quicker to make.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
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
    made: Any = dataclass(eq=False, repr=False)(kind)
    values = _getter([each.name for each in fields(made) if each.compare])
    hashed = _getter([each.name for each in fields(made) if each.compare and each.hash is not False])
    made.__eq__ = lambda self, other: values(self) == values(other) if type(other) is type(self) else NotImplemented
    made.__hash__ = lambda self: hash(hashed(self))
    if "__repr__" not in vars(kind):
        made.__repr__ = _describe
    return kind


def _getter(names: list[str]) -> Callable[[object], object]:
    return attrgetter(*names) if names else lambda record: ()


def _describe(record: Any) -> str:
    shown = ", ".join(f"{each.name}={getattr(record, each.name)!r}" for each in fields(record) if each.repr)
    return f"{type(record).__qualname__}({shown})"
