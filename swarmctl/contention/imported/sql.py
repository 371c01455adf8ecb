"""A sharded counter in SQL that runs as it is printed."""

import re
from collections.abc import Callable

# D1's exec() takes each line for a statement, so a comment can't have one to itself.
_TEMPLATE = """\
CREATE TABLE IF NOT EXISTS counter_shards (name TEXT NOT NULL, shard INTEGER NOT NULL, value NUMERIC NOT NULL, \
PRIMARY KEY (name, shard)){storage};
/* Add 1, as writer number 7. Add the old total once, in the same way. Use a name for each column. */ \
INSERT INTO counter_shards (name, shard, value) VALUES ({key}, 7 % {shards}, 1) \
ON CONFLICT (name, shard) DO UPDATE SET value = counter_shards.value + excluded.value;
/* Read the total. */ SELECT COALESCE(SUM(value), 0) FROM counter_shards WHERE name = {key};"""

# What a terminal would hide or obey, and the backslash, which PostgreSQL reads in two ways depending on a setting.
_AWKWARD = re.compile("([\\\\\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff])")


def sharded_counter_sql(key: str, shards: int) -> dict[str, str]:
    """By dialect. D1 takes SQLite's."""
    return {
        "sqlite": _TEMPLATE.format(storage=" WITHOUT ROWID", shards=shards, key=_literal(key, "char({})".format)),
        "postgresql": _TEMPLATE.format(storage="", shards=shards, key=_literal(key, "chr({})".format)),
    }


def _literal(text: str, character: Callable[[int], str]) -> str:
    parts = []
    for at, part in enumerate(_AWKWARD.split(text)):
        if at % 2:
            storable = part != "\x00" and not "\ud800" <= part <= "\udfff"
            parts.append(character(ord(part) if storable else 0xFFFD))
        elif part:
            parts.append("'" + part.replace("'", "''") + "'")
    return " || ".join(parts)
