"""Follows every path through a function's bytecode, and through the helpers that it hands its argument to.

Bytecode, since a function's source may be missing, or shared with another lambda on its line. It differs between
versions of CPython, so only the instructions named here are followed: any other makes the finding "unclear".
"""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, MethodType

from swarmctl.api.usage.lookups import ROOT, Route, follow, likeness
from swarmctl.api.usage.symbols import EACH, EMPTY, NEGATED, NULL, UNKNOWN, VALUE, VERDICT, Symbol, Trace, constant

_MOST_STEPS = 2000
_DEEPEST = 8
_KEYWORDS = ""
"""In place of a variable's name: the keywords of the next call."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_IDLE = _names("""RESUME NOP NOT_TAKEN EXTENDED_ARG PRECALL MAKE_CELL COPY_FREE_VARS GEN_START TO_BOOL GET_ITER
    GET_AWAITABLE DELETE_FAST POP_BLOCK SETUP_FINALLY LIST_TO_TUPLE""")
_DROPS = _names("END_FOR POP_ITER YIELD_FROM")
_COMBINES = _names("""BUILD_LIST BUILD_TUPLE BUILD_SET BUILD_STRING FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC
    CONVERT_VALUE UNARY_INVERT UNARY_POSITIVE CALL_INTRINSIC_1 LOAD_ASSERTION_ERROR LOAD_COMMON_CONSTANT
    IMPORT_NAME LOAD_CLOSURE""")
_CALLS = _names("CALL CALL_KW CALL_FUNCTION CALL_FUNCTION_KW CALL_METHOD")
_GATHERS = _names("LIST_APPEND LIST_EXTEND SET_ADD SET_UPDATE DICT_UPDATE DICT_MERGE")
_HANDLERS = _names("PUSH_EXC_INFO POP_EXCEPT")
_ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
_SIGNS = {"ADD": "+", "SUBTRACT": "-", "OR": "|", "SUBSCR": "[]"}


class _Frame:
    """One path, at one instruction."""

    def __init__(self, at: int, stack: Sequence[Symbol], names: Mapping[str, Symbol]) -> None:
        self.at, self.stack, self.names = at, list(stack), dict(names)

    def pop(self, count: int) -> list[Symbol]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def fork(self, at: int, *pushed: Symbol) -> _Frame:
        return _Frame(at, [*self.stack, *pushed], self.names)


class Walk:
    """One look at a function. `consulted` has what it took from outside the code, to tell when it must look again."""

    def __init__(self, function: object, kind: type) -> None:
        self._function = function
        self.trace = Trace(kind)
        self.consulted: dict[Route, object] = {}
        self.steps = self.depth = 0

    def results(self) -> set[Symbol]:
        return self.call(Symbol("free", ROOT), [VALUE], {})

    def consult(self, symbol: Symbol) -> object:
        if symbol.role != "free" or symbol.name[:1] != ROOT:
            return symbol.name[1] if symbol.name[:1] == ("constant",) and not symbol.name[1] else ...
        return self.consulted.setdefault(symbol.name, likeness(follow(self._function, symbol.name)))

    def call(self, callee: Symbol, given: Sequence[Symbol], named: Mapping[str, Symbol]) -> set[Symbol]:
        route, found = callee.name, self.consult(callee)
        if isinstance(found, str):
            return {self.trace.call_builtin(found, [*given, *named.values()])}
        if found is MethodType:
            return self.call(_part(route, "__func__"), [_part(route, "__self__"), *given], named)
        if isinstance(found, tuple) and found:  # a partial
            first = [_part(route, "args", number) for number in range(found[1])]
            preset = {name: _part(route, "keywords", name) for name in found[2]}
            return self.call(_part(route, "func"), [*first, *given], {**preset, **named})
        if not isinstance(found, CodeType):
            return {self.trace.leak(*given, *named.values())}
        names = {name: Symbol("free", (*route, ("cell", number))) for number, name in enumerate(found.co_freevars)}
        for number, name in enumerate(found.co_varnames[: found.co_argcount + found.co_kwonlyargcount]):
            back = number - found.co_argcount
            names[name] = _part(route, "__defaults__", back) if back < 0 else _part(route, "__kwdefaults__", name)
        return self.run(found, route, given, {**names, **named})

    def run(self, code: CodeType, route: Route, given: Sequence[Symbol], names: Mapping[str, Symbol]) -> set[Symbol]:
        if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) or self.depth >= _DEEPEST:
            return {self.trace.leak(*given, *names.values())}
        self.depth += 1
        results = _Body(self, code, route).run({**names, **dict(zip(code.co_varnames, given, strict=False))})
        self.depth -= 1
        return {Symbol("derived")} if code.co_flags & inspect.CO_GENERATOR else results


class _Body:
    """One call. A path ends where another has been in the same state, so loops end too."""

    def __init__(self, walk: Walk, code: CodeType, route: Route) -> None:
        self._walk, self._trace, self._code, self._route = walk, walk.trace, code, route
        self._program = list(dis.get_instructions(code))
        self._index = {each.offset: number for number, each in enumerate(self._program)}
        self._results: set[Symbol] = set()
        self._number = walk.steps

    def run(self, names: Mapping[str, Symbol]) -> set[Symbol]:
        if any(each.opname in _HANDLERS for each in self._program):
            self._trace.notes.add("lost")  # no jump leads to an `except`
        waiting, seen = [_Frame(0, (), names)], set()
        while waiting:
            frame = waiting.pop()
            if (state := (frame.at, *frame.stack, frozenset(frame.names.items()))) in seen:
                continue
            seen.add(state)
            self._walk.steps += 1
            if self._walk.steps > _MOST_STEPS:
                return self._results | self._give_up()
            frame.at += 1
            waiting += self._step(frame, self._program[frame.at - 1])
        return self._results

    def _give_up(self) -> set[Symbol]:
        self._trace.notes.add("lost")
        return {UNKNOWN}

    def _step(self, frame: _Frame, op: dis.Instruction) -> Iterator[_Frame]:
        name = op.opname
        if name in ("RETURN_VALUE", "RETURN_CONST"):
            self._results.add(constant(op.argval) if name == "RETURN_CONST" else frame.stack.pop())
        elif name == "RAISE_VARARGS":
            self._trace.notes.add("raises")
        elif "JUMP" in name or name in ("FOR_ITER", "SEND"):
            yield from self._jump(frame, op)
        elif name in _CALLS:
            for result in self._call(frame, op):
                yield frame.fork(frame.at, result)
        elif _is_idle(op) or self._shuffle(frame, op) or self._move(frame, op) or self._operate(frame, op):
            yield frame
        else:
            self._results |= self._give_up()

    def _jump(self, frame: _Frame, op: dis.Instruction) -> Iterator[_Frame]:
        name, target = op.opname, self._index[op.argval]
        if name == "FOR_ITER":
            items = frame.stack[-1]
            yield frame.fork(frame.at, EACH if items.is_free else self._trace.walk(items))
            frame.stack.append(NULL)
            frame.pop(1 - _effect(op, jump=True))
            yield frame.fork(target)
        elif "_IF_" not in name:
            frame.pop(-_effect(op, jump=True))
            yield frame.fork(target)
        else:
            symbol, jumps_if_empty = frame.stack.pop(), name.endswith(("IF_NONE", "IF_FALSE", "IF_FALSE_OR_POP"))
            for is_empty in self._none_or_not(symbol) if "NONE" in name else self._false_or_not(symbol, frame):
                if is_empty != jumps_if_empty:
                    yield frame.fork(frame.at)
                else:
                    yield frame.fork(target, *[symbol] * name.endswith("OR_POP"))

    def _none_or_not(self, symbol: Symbol) -> Sequence[bool]:
        """To ask whether the key exists is no test of its value. An optional limit that is None guards nothing."""
        if symbol.is_linear and not symbol.at:
            return [False]
        if symbol.is_free:
            return [True] if self._walk.consult(symbol) is None else [False, True]
        self._trace.branch(symbol)
        return [False, True]

    def _false_or_not(self, symbol: Symbol, frame: _Frame) -> Sequence[bool]:
        if symbol == constant(True):
            return [False]
        if symbol.is_free:
            return [False, True] if self._walk.consult(symbol) else [True]
        before, *after = (each for each in self._program[frame.at - 1 : frame.at + 3] if each.opname != "NOT_TAKEN")
        is_or = before.opname == "JUMP_IF_TRUE_OR_POP" or (
            before.opname == "POP_JUMP_IF_TRUE" and after.pop(0).opname == "POP_TOP"
        )
        makes = ("LOAD_CONST", "LOAD_SMALL_INT", "BUILD_LIST", "BUILD_MAP")
        if symbol.is_linear and is_or and after[0].opname in makes and not after[0].argval:
            return [False]  # `n or 0` is `n`
        self._trace.branch(symbol)
        return [False, True]

    def _call(self, frame: _Frame, op: dis.Instruction) -> set[Symbol]:
        passed_by_name = frame.stack.pop() if op.opname.endswith("_KW") else frame.names.pop(_KEYWORDS, constant(()))
        # A comprehension's function is called as if it were a method of its iterator, so NULL may be absent.
        callee, *given = (each for each in frame.pop(op.argval + 2 - op.opname.startswith("CALL_FUNC")) if each != NULL)
        if callee.is_free and all(each.is_free for each in given):
            if self._program[frame.at].opname == "POP_TOP":
                self._trace.notes.add("effects")
            return {self._fresh(op)}
        if callee.role == "method" and not (owner := callee.parts[0]).is_free:
            return {self._trace.call_method(owner, callee.name[0], given)}
        if callee.role == "method":
            if owner.name[:1] == ("empty",):  # a list or a dict of the function's own is being filled
                filled = given[0] if callee.name == ("extend",) else self._trace.derive(*given)
                frame.names = {name: filled if each == owner else each for name, each in frame.names.items()}
                return {filled}
            callee = Symbol("free", (*owner.name, ("attribute", callee.name[0])))
        named = dict(zip(passed_by_name.name[1][::-1], given[::-1], strict=False))
        given = given[: len(given) - len(named)]
        if callee.name[:1] == ("code",):
            inner = callee.name[1]
            shared = {name: frame.names.get(name, UNKNOWN) for name in inner.co_freevars}
            return self._walk.run(inner, self._route, given, {**shared, **named})
        return self._walk.call(callee, given, named)

    def _shuffle(self, frame: _Frame, op: dis.Instruction) -> bool:
        name, stack = op.opname, frame.stack
        if name in ("POP_TOP", "END_SEND", "SET_FUNCTION_ATTRIBUTE"):
            stack.pop(-1 if name == "POP_TOP" else -2)
        elif name in _DROPS:
            frame.pop(-_effect(op))
        elif name in _ROTATIONS:
            top = stack.pop()
            stack.insert(len(stack) + 1 - _ROTATIONS[name], top)
        elif name in ("DUP_TOP", "DUP_TOP_TWO"):
            stack += stack[-_effect(op) :]
        elif name == "COPY":
            stack.append(stack[-op.argval])
        elif name == "SWAP":
            stack[-1], stack[-op.argval] = stack[-op.argval], stack[-1]
        elif name == "YIELD_VALUE":
            stack[-1] = constant(None)
        elif name in ("PUSH_NULL", "RETURN_GENERATOR"):
            stack.append(NULL)
        elif name == "KW_NAMES":
            frame.names[_KEYWORDS] = constant(self._code.co_consts[op.arg or 0])
        else:
            return False
        return True

    def _move(self, frame: _Frame, op: dis.Instruction) -> bool:
        """Loads and stores."""
        name, stack = op.opname, frame.stack
        if name.startswith(("LOAD_FAST", "STORE_FAST")) or name in ("LOAD_DEREF", "STORE_DEREF"):
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
            for verb, variable in zip(verbs, op.argval if verbs[1:] else [op.argval], strict=True):
                if verb == "LOAD":
                    stack.append(frame.names.get(variable, EMPTY))
                    continue
                frame.names[variable] = stack.pop()
                if variable in self._code.co_freevars:
                    self._let_out(frame.names[variable])
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(_loaded(op.argval))
        elif name == "LOAD_GLOBAL":
            stack += [NULL, Symbol("free", (*self._route, ("global", op.argval)))][-_effect(op) :]
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            owner = stack.pop()
            if _effect(op) or not owner.is_free:
                stack += [Symbol("method", (op.argval,), parts=(owner,)), NULL][: 1 + _effect(op)]
            else:
                stack.append(Symbol("free", (*owner.name, ("attribute", op.argval))))
        elif name in ("STORE_GLOBAL", "STORE_ATTR"):
            self._let_out(*frame.pop(-_effect(op)))
        elif name in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"):
            symbols = frame.pop(-_effect(op))
            *stored, container, key = symbols[:3]
            if container.is_free:
                self._let_out(*symbols)
            else:
                self._trace.store(container, key, stored[0] if stored else None)
        elif name in ("UNPACK_SEQUENCE", "UNPACK_EX"):
            stack += self._unpacked(stack.pop(), op)
        else:
            return False
        return True

    def _unpacked(self, whole: Symbol, op: dis.Instruction) -> list[Symbol]:
        count = 1 + _effect(op)
        if whole.is_free:
            return [EACH if whole == EACH else self._fresh(op, number) for number in range(count)]
        if op.opname == "UNPACK_EX" and whole.is_linear:  # first, *rest = items
            self._trace.notes.add("pops")
        return [self._trace.walk(whole)] * count

    def _operate(self, frame: _Frame, op: dis.Instruction) -> bool:
        name, stack, trace = op.opname, frame.stack, self._trace
        if name in _GATHERS:
            more = stack.pop()
            into = stack[-op.argval]
            if into.is_free and more.is_free:
                stack[-op.argval] = self._fresh(op)
            elif name.startswith("DICT"):
                stack[-op.argval] = trace.merge(into, more)
            else:
                is_nested = name != "LIST_EXTEND" and not more.is_free
                stack[-op.argval] = trace.derive(into, more) if is_nested else trace.extend(into, more)
        elif name == "MAKE_FUNCTION":
            code = frame.pop(1 - _effect(op))[-2 if sys.version_info < (3, 11) else -1].name[1]
            is_free = all(frame.names.get(each, UNKNOWN).is_free for each in code.co_freevars)
            stack.append(Symbol("free" if is_free else "derived", ("code", code)))
        elif name in _COMBINES or name.startswith(("BINARY_", "INPLACE_", "UNARY_", "BUILD_")) or name.endswith("_OP"):
            stack.append(self._combine(op, frame.pop(1 - _effect(op))))
        else:
            return False
        return True

    def _combine(self, op: dis.Instruction, symbols: list[Symbol]) -> Symbol:
        name, trace = op.opname, self._trace
        if name == "BUILD_CONST_KEY_MAP":
            pairs = zip(map(constant, symbols.pop().name[1]), symbols, strict=True)
            return Symbol("literal", parts=tuple(each for pair in pairs for each in pair))
        if name in ("BUILD_MAP", "BUILD_LIST") and not symbols:
            return EMPTY
        if name == "BUILD_MAP":
            return Symbol("literal", parts=tuple(symbols))
        if name == "IS_OP" and constant(None) in symbols:
            answers = self._none_or_not(symbols[0])
            return self._fresh(op) if answers[1:] else constant(answers[0] != bool(op.arg))
        sign = op.argrepr.rstrip("=") if name == "BINARY_OP" else _SIGNS.get(name.partition("_")[2], "")
        if all(each.is_free for each in symbols):
            if sign == "[]":
                return Symbol("free", ("item", *symbols))
            if name == "BUILD_SLICE":
                return _slice(*symbols)
            return NEGATED if name == "UNARY_NEGATIVE" else self._fresh(op)
        if name == "BINARY_SLICE":
            is_free = symbols[1].is_free and symbols[2].is_free
            return trace.subscript(symbols[0], _slice(*symbols[1:])) if is_free else trace.derive(*symbols)
        if name.startswith(("BINARY_", "INPLACE_")):
            is_in_place = name.startswith("INPLACE_") or op.argrepr.endswith("=")
            if is_in_place and trace.kind is list and symbols[0].is_linear and (sign != "+" or not symbols[1].is_free):
                trace.notes.add("alters")  # under its other names too
            return trace.arithmetic(sign, *symbols)
        if name == "COMPARE_OP":
            return trace.compare(op.argval, *symbols)
        if name == "CONTAINS_OP":
            return trace.contains(*symbols)
        if name in ("UNARY_NOT", "IS_OP"):
            trace.branch(next(each for each in symbols if not each.is_free))
            return VERDICT
        return trace.derive(*symbols)

    def _let_out(self, *symbols: Symbol) -> None:
        self._trace.notes.add("effects")
        if not all(each.is_free for each in symbols):
            self._trace.leak(*symbols)

    def _fresh(self, op: dis.Instruction, number: int = 0) -> Symbol:
        return Symbol("free", ("made", self._number, op.offset, number))


def _is_idle(op: dis.Instruction) -> bool:
    return op.opname in _IDLE or op.argrepr == "INTRINSIC_LIST_TO_TUPLE"


def _part(route: Route, name: str, *index: int | str) -> Symbol:
    return Symbol("free", (*route, ("part", name), *(("index", each) for each in index)))


def _loaded(value: object) -> Symbol:
    return _slice(*map(constant, (value.start, value.stop, value.step))) if type(value) is slice else constant(value)


def _slice(start: Symbol, stop: Symbol, step: Symbol | None = None) -> Symbol:
    return Symbol("free", ("slice", start, stop) if step in (None, constant(None)) else ("slice", NEGATED, step))


def _effect(op: dis.Instruction, jump: bool = False) -> int:
    return dis.stack_effect(op.opcode, op.arg, jump=jump)
