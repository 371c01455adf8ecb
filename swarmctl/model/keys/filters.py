"""What `find` looks for: comparisons of a value's fields, and a vector."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, get_args

from swarmctl.model import limits
from swarmctl.model.encoding.json_values import to_json
from swarmctl.model.encoding.values import check_text, decode, encode, shown
from swarmctl.model.errors import InvalidInput, LimitExceeded

Operator = Literal["$eq", "$ne", "$gt", "$gte", "$lt", "$lte"]
OPERATORS = get_args(Operator)


def check_path(path: tuple[str, ...]) -> tuple[str, ...]:
    check_text(".".join(path), "field", may_be_empty=True)
    return path


FieldPath = Annotated[tuple[str, ...], check_path]
"""The names that lead from a value to one of its fields. With none, it is the value itself."""


class Comparison(NamedTuple):
    path: FieldPath
    operator: Operator
    operand: str
    """As JSON."""


def path_of(dotted: object) -> tuple[str, ...]:
    return tuple(check_text(dotted, "field").split("."))


def comparisons_in(where: object) -> Sequence[Comparison]:
    """Dots part the names at the top of `where`. Those of a nested dict are taken as they are."""
    if not isinstance(where, Mapping):
        raise InvalidInput(f'`where` is a dict, such as {{"topic": "raft"}}, not {shown(where)}.')
    return check_comparisons(list(_comparisons((), decode(encode(dict(where))))))


def check_comparisons(comparisons: Sequence[Comparison]) -> Sequence[Comparison]:
    if len(comparisons) > limits.COMPARISONS:
        raise LimitExceeded(f"`where` makes at most {limits.COMPARISONS} comparisons. For more, use `query`.")
    return comparisons


def _comparisons(path: tuple[str, ...], wanted: Any) -> Iterator[Comparison]:
    if not isinstance(wanted, dict):
        wanted = {"$eq": wanted}
    for name, operand in wanted.items():
        if not name.startswith("$"):
            yield from _comparisons(check_path((*path, name)) if path else path_of(name), operand)
        elif name not in OPERATORS:
            raise InvalidInput(f"`where` has no operator {name[:40]!r}. Use {', '.join(OPERATORS)}.")
        elif name not in ("$eq", "$ne") and type(operand) not in (int, float, str):
            raise InvalidInput(f"{name} compares with a number or a string, not {shown(operand)}.")
        else:
            yield Comparison(path, name, to_json(operand))


def unit_vector(numbers: Any) -> bytes | None:
    """Scaled to a length of 1, as 32-bit floats. None for what is no list of numbers, or has no direction."""
    if isinstance(numbers, str | bytes | Mapping):
        return None
    try:
        length = math.hypot(*(numbers := list(numbers)))
    except (TypeError, OverflowError):
        return None
    return array("f", [number / length for number in numbers]).tobytes() if 0 < length < math.inf else None


def check_vector(vector: bytes | None) -> bytes:
    if not vector:
        raise InvalidInput("`near` is a list of finite numbers, not all of them 0.")
    if len(vector) > 4 * limits.VECTOR_NUMBERS:
        raise LimitExceeded(f"`near` has {len(vector) // 4:,} numbers, and the limit is {limits.VECTOR_NUMBERS:,}.")
    return vector
