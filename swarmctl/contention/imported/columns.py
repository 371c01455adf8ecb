"""Which column of a log holds what, however deep in a record it lies."""

import json
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import repeat

from swarmctl.model.errors import InvalidInput

ROLES = ("time", "key", "writer", "event", "duration_ms")
_ALSO_CALLED = {"time": ("timestamp", "ts")}
_PAIR = re.compile(r'(?<!\S)([^\s="]+)=(?:"((?:[^"\\]|\\.)*+)"|(\S*))')
_DEEPEST = 8

Record = dict[str, object]


def plain(name: str) -> str:
    """ "Duration (ms)" and "duration_ms" are the same name."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name.strip()


def parse_pairs(pairs: Iterable[str], option: str, example: str) -> list[tuple[str, str]]:
    parsed = []
    for pair in pairs:
        left, equals, right = pair.partition("=")
        if not equals:
            raise InvalidInput(f"{option} {pair} has no '='. Write it like {option} {example}.")
        parsed.append((left.strip(), right.strip()))
    return parsed


class Naming:
    """The usual names, and those given with --column. An empty name leaves a role out."""

    def __init__(self, pairs: Iterable[str] = ()) -> None:
        self.given: dict[str, str] = {}
        for role, name in parse_pairs(pairs, "--column", "key=row_id"):
            if role.lower() not in ROLES:
                raise InvalidInput(f"--column {role}={name}: the part before '=' is one of {', '.join(ROLES)}.")
            self.given[role.lower()] = name
        if self.given.get("key") == "":
            raise InvalidInput("--column key= names no column, and the key is required.")
        self._paths = {name: re.findall(r"[^][.*]+", name) for name in self.given.values() if re.search(r"[.[]", name)}
        self.has_paths = bool(self._paths)

    def flatten(self, record: Record) -> Iterator[Record]:
        """One record for each place that the key's path reaches, with the fields around it, the nearest winning."""
        key = self._paths.get(self.given.get("key", ""), [])
        for trail in (key and list(_trails(record, key))) or [[record]]:
            flat = {name: value for each in trail if isinstance(each, dict) for name, value in each.items()}
            for name, steps in self._paths.items():
                # As far as a path runs beside the key's, it keeps to the same items of arrays.
                shared = next(
                    (at for at, (a, b) in enumerate(zip(steps, key, strict=False)) if a != b), min(len(steps), len(key))
                )
                shared = min(shared, len(trail) - 1)
                if found := next(_trails(trail[shared], steps[shared:]), None):
                    flat[name] = found[-1]
            yield flat

    def match(self, names: Iterable[str]) -> dict[str, list[str]]:
        """For each role that is present, the names that could hold it, the closest first."""
        plainly = {name: plain(name) for name in sorted(names)}
        found = {}
        for role in ROLES:
            wanted = (self.given[role],) if role in self.given else (role, *_ALSO_CALLED.get(role, ()))
            matches = [name for each in wanted if each for name in plainly if plainly[name] == plain(each)]
            if matches:
                found[role] = sorted(matches, key=wanted[0].__ne__)
        return found

    def columns(self, records: Sequence[Record], names: Iterable[str]) -> dict[str, list[object]]:
        """A column for each role that the records have. `names` are all of their fields."""
        columns: dict[str, list[object]] = {}
        for role, (name, *others) in self.match(names).items():
            cells = list(map(dict.get, records, repeat(name)))
            for other in others:
                cells = [each.get(other) if cell is None else cell for each, cell in zip(records, cells, strict=True)]
            columns[role] = cells
        return columns

    def require(self, found: Iterable[str], names: Iterable[str], file: str, hint: str = "") -> None:
        """Refuse a file that lacks the key, or a column that was asked for by name."""
        for role in ("key", *self.given):
            if role not in found and (name := self.given.get(role, role)):
                seen = ", ".join(repr(each[:30]) for each in list(names)[:12]) or "none"
                cure = hint or f"Name the right one with --column {role}=NAME."
                raise InvalidInput(f"{file} has no column {name!r}. Its columns: {seen}. {cure}")

    def suggestion(self, sample: Iterable[Record], is_event: Callable[[object], bool]) -> str:
        """The flags for where the sample seems to keep its keys and events, if they are not in force already."""
        leaves = [leaf for record in sample for leaf in _leaves(record, ())]
        seen = {
            "key": Counter(".".join(path) for path, _ in leaves if plain(path[-1]) == "key"),
            "event": Counter(".".join(path) for path, value in leaves if is_event(value)),
        }
        best = {role: paths.most_common(1)[0][0] for role, paths in seen.items() if paths}
        best = {role: path for role, path in best.items() if plain(path) != plain(self.given.get(role, role))}
        flags = [f"--column {shlex.quote(f'{role}={path}')}" for role, path in best.items()]
        return f"Try `{' '.join(flags)}`." if flags else ""


def logfmt_fields(text: str) -> Record:
    return {name: re.sub(r'\\(["\\])', r"\1", quoted) if quoted else bare for name, quoted, bare in _PAIR.findall(text)}


def _opened(value: object) -> object:
    """journald and Docker keep an application's whole line in a string."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return logfmt_fields(value) or value


def _trails(value: object, steps: Sequence[str], depth: int = 0) -> Iterator[list[object]]:
    """Each way down a path, as the value before every step and the one at the end. A name tries every item."""
    if not steps:
        yield [value]
    elif isinstance(value := _opened(value), dict):
        for taken in range(1, len(steps) + 1):  # a field's own name may have dots
            if (name := ".".join(steps[:taken])) in value:
                yield from ([value] * taken + rest for rest in _trails(value[name], steps[taken:]))
    elif isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", steps[0]):
        if -len(value) <= int(steps[0]) < len(value):
            yield from ([value, *rest] for rest in _trails(value[int(steps[0])], steps[1:]))
    elif isinstance(value, list) and depth < _DEEPEST:
        for item in value:
            yield from _trails(item, steps, depth + 1)


def _leaves(value: object, path: tuple[str, ...], depth: int = 0) -> Iterator[tuple[tuple[str, ...], object]]:
    if not isinstance(value := _opened(value), dict | list):
        yield path, value
    elif depth < _DEEPEST:
        items = (
            [((*path, name), each) for name, each in value.items()]
            if isinstance(value, dict)
            else [(path, each) for each in value]
        )
        for inner, each in items[:100]:
            yield from _leaves(each, inner, depth + 1)
