"""What shows of an `update` only after its request has gone, kept until the next one of that key can carry it."""

from __future__ import annotations

from collections import OrderedDict
from contextlib import suppress

from swarmctl.api.usage.forms import identity
from swarmctl.model.recording.usage import Sign

_REMEMBERED = 1024


class Hindsight:
    """Threads may race here. That can cost one sign of many, and never a write."""

    def __init__(self) -> None:
        self._seen: OrderedDict[object, frozenset[Sign]] = OrderedDict()
        """By key, since its last update. And by function, for good: it speaks for keys that are each updated once."""

    def signs(self, key: str, function: object) -> tuple[Sign, ...]:
        """A receipt that is not known to have been read may yet be. So "unread" is said only of an earlier one."""
        if (seen := self._seen.get(key)) is None:
            return ("unread",) if self._seen.get(identity(function)) == frozenset() else ()
        return tuple(sorted(seen)) or ("unread",)

    def note_sent(self, key: str, function: object, signs: tuple[Sign, ...]) -> None:
        self._keep(key, self._seen.pop(key, frozenset()).difference(signs))
        self._seen.setdefault(identity(function), frozenset())

    def note(self, key: str, function: object, sign: Sign) -> None:
        self._keep(key, self._seen.get(key, frozenset()) | {sign})
        if sign == "read":
            self._keep(identity(function), frozenset({sign}))

    def _keep(self, name: object, signs: frozenset[Sign]) -> None:
        self._seen[name] = signs
        with suppress(KeyError):  # another thread may have emptied it
            while len(self._seen) > _REMEMBERED:
                self._seen.popitem(last=False)
