"""The keys that a group's agents may read, and those that they may write."""

import re
from collections.abc import Callable
from fnmatch import translate
from functools import cache

from swarmctl.model.encoding.frozen import frozen

EVERYTHING = ("*",)


@frozen
class Scope:
    """Globs, as in rollup rules: `*` also matches a slash. A key is always covered by its own spelling."""

    read: tuple[str, ...] = EVERYTHING
    write: tuple[str, ...] = EVERYTHING

    @property
    def is_everything(self) -> bool:
        return "*" in self.read and "*" in self.write

    def may_read(self, key: str) -> bool:
        return key in self.read or bool(_matcher(self.read)(key))

    def may_write(self, key: str) -> bool:
        return key in self.write or bool(_matcher(self.write)(key))


@cache
def _matcher(globs: tuple[str, ...]) -> Callable[[str], object]:
    return re.compile("|".join(map(translate, globs)) or "(?!)").match
