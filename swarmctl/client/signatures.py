"""What `help` shows of a client's methods: the types that its user gets, and no plans or type variables."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from types import FunctionType, GenericAlias
from typing import Any, TypeVar

from swarmctl.api.plan import Awaiting

C = TypeVar("C", bound=type)


def returning(**types: object) -> Callable[[C], C]:
    """Give a class its own copy of each method that it has from `api/`. `types` stand for the type variables there."""

    def decorate(client: C) -> C:
        for name in dir(client):
            method = getattr(client, name, None)
            if not name.startswith("_") and type(method) is FunctionType and ".api." in method.__module__:
                setattr(client, name, _copy(method, _result_of(method, types, issubclass(client, Awaiting))))
        return client

    return decorate


def _result_of(method: Any, types: dict[str, object], is_async: bool) -> object:
    if hasattr(method, "emits"):
        return GenericAlias(AsyncIterator if is_async else Iterator, method.emits)
    written = getattr(method, "__wrapped__", method)
    names = {**types, "Plan": Awaitable if is_async else _Itself()}
    result = written.__annotations__["return"]
    return eval(result, written.__globals__, names) if isinstance(result, str) else result  # a base's copy


class _Itself:
    def __getitem__(self, result: object) -> object:
        return result


def _copy(function: Any, result: object) -> FunctionType:
    """No wrapper, so that a call costs what it did."""
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__kwdefaults__"):
        setattr(copy, name, getattr(function, name))
    copy.__annotations__ = {**function.__annotations__, "return": result}
    vars(copy).update(vars(function))
    if hasattr(function, "__wrapped__"):  # which is where `inspect` looks
        vars(copy)["__wrapped__"] = _copy(function.__wrapped__, result)
    return copy
