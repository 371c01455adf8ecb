"""Finds the objects that a function's names stand for, without running any of the user's code."""

from __future__ import annotations

import builtins
import copy
import inspect
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

Route = tuple[Any, ...]
"""From the function that `update` was given to an object: "root", and then steps such as ("global", "check")."""
ROOT: Route = ("root",)
_MISSING = object()


def follow(function: object, route: Route) -> Any:
    found: Any = function
    try:
        for way, name in route[1:]:
            if way == "global":
                found = found.__globals__.get(name, vars(builtins).get(name, _MISSING))
            elif way == "cell":
                found = found.__closure__[name].cell_contents
            elif way == "attribute":
                found = _attribute(found, name)
            elif way == "part":
                found = getattr(found, name)
            else:
                found = found[name]
    except (AttributeError, LookupError, TypeError, ValueError):
        return _MISSING
    return found


def likeness(found: Any) -> object:
    """All that the look at a function takes from an object. Two that are alike in this lead to the same finding."""
    kind = type(found)
    if found is copy.copy or found is copy.deepcopy:
        return found.__name__
    if kind is FunctionType:
        return found.__code__
    if kind is partial:
        return partial, len(found.args), tuple(found.keywords)
    if kind in (BuiltinFunctionType, type) and vars(builtins).get(name := str(getattr(found, "__name__", ""))) is found:
        return name
    return found if found is None or found is False else MethodType if kind is MethodType else _MISSING


def _attribute(owner: object, name: str) -> object:
    if type(owner) is ModuleType:
        return vars(owner)[name]
    found = inspect.getattr_static(owner, name)
    if type(found) in (FunctionType, staticmethod, classmethod):
        return getattr(owner, name)
    return _MISSING if hasattr(type(found), "__get__") else found  # a property could do anything
