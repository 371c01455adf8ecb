"""Keys that are one thing under many names, such as task/*/status, where no single member looks bad."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from swarmctl.contention.findings import Family, Figures

MIN_MEMBERS = 5
"""Parts without digits are words, and a few different words are more likely different things."""

_SEPARATOR = re.compile(r"([/:(),])")
_IDENTIFIER = re.compile(r"(\D+[-_.#=])?.*\d.*", re.DOTALL)
_MAX_PARTS = 32


def find_families(figures: Mapping[str, Figures]) -> list[Family]:
    """Worst first."""
    families = [_add_up(pattern, keys, figures) for pattern, keys in members_by_pattern(figures).items()]
    return sorted(families, key=lambda family: (-family.conflicts - family.retries - family.waits, family.pattern))


def members_by_pattern(all_keys: Iterable[str]) -> dict[str, list[str]]:
    numbered: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for key in all_keys:
        numbered[tuple(map(_without_number, _SEPARATOR.split(key, _MAX_PARTS)))].append(key)
    matching: defaultdict[tuple[str, ...], int] = defaultdict(int)
    for parts in numbered:
        for wider in _wider(parts):
            matching[wider] += 1
    members: defaultdict[str, list[str]] = defaultdict(list)
    for parts, keys in numbered.items():
        widest = max(_wider(parts), key=matching.__getitem__, default=parts)
        members["".join(widest if len(keys) == 1 and matching[widest] >= MIN_MEMBERS else parts)] += keys
    return {pattern: keys for pattern, keys in members.items() if len(keys) > 1 and pattern != "*"}


def _without_number(part: str) -> str:
    """ "41" is "*", and "agent-7" is "agent-*"."""
    if not any(map(str.isdigit, part)):
        return part
    found = _IDENTIFIER.fullmatch(part)
    return f"{found[1] or ''}*" if found else part


def _wider(parts: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The pattern with each one part left open, but never the first, which says what the key is."""
    return [(*parts[:at], "*", *parts[at + 1 :]) for at in range(2, len(parts), 2)]


def _add_up(pattern: str, keys: list[str], figures: Mapping[str, Figures]) -> Family:
    total = sum(map(figures.__getitem__, keys), Figures())
    worst = max(keys, key=lambda key: figures[key].collisions)
    return Family(pattern, len(keys), total.writes, total.conflicts, total.retries, total.waits, worst)
