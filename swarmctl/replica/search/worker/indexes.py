"""The indexes that `find` uses, each made at its first use, and the statement that uses them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import apsw

from swarmctl.model.encoding.values import PAST_EVERY_KEY
from swarmctl.model.keys.filters import unit_vector
from swarmctl.protocol.wire.searches import FindKeys
from swarmctl.replica.search.jobs import MirrorIndex
from swarmctl.replica.search.worker import schema

MOST_FIELDS = 16
"""Each slows the copying of every change. Further fields are searched without an index."""
_ROWS_AT_ONCE = 2000
_SIGNS = {"$eq": "IS", "$ne": "IS NOT", "$gt": ">", "$gte": ">=", "$lt": "<", "$lte": "<="}
_NEW_ROWS = "FROM stored_keys WHERE id > ?1 AND id <= ?2"
_STRINGS = "SELECT group_concat(atom, char(10)) FROM json_tree(stored_keys.value) WHERE type = 'text' AND key IS NOT ?3"


def build(db: apsw.Connection, indexes: Sequence[MirrorIndex]) -> None:
    for index in indexes:
        if index.kind == "field":
            _index_field(db, index)
        else:
            _take_in_new_rows(db, index)


def statement_for(db: apsw.Connection, find: FindKeys) -> tuple[str, list[Any]]:
    """The user's text and operands go in as parameters, and never as SQL or as FTS5's syntax."""
    given: list[Any] = []

    def parameter(value: object) -> str:
        given.append(value)
        return f"?{len(given)}"

    tables, conditions, score = ["stored_keys AS found"], ["found.value IS NOT NULL"], "NULL"
    for path, operator, text in find.where:
        field = _field("found.value", path)
        operand = db.execute(f"SELECT {_field('?1', ())}", (text,)).get  # read by the same code as the field is
        conditions.append(f"{field} {_SIGNS[operator]} {parameter(operand)}")
        # SQLite orders nulls, then numbers, then strings, then blobs. Only a number compares with a number.
        if operator.startswith("$g"):
            conditions.append(f"{field} < " + ("x''" if isinstance(operand, str) else "''"))
        elif operator.startswith("$l") and isinstance(operand, str):
            conditions.append(f"{field} >= ''")
    if find.text is not None:
        words = ['"{}"'.format(word.replace('"', '""')) for word in find.text.replace("\0", " ").split()]
        tables.insert(0, "texts")
        conditions += [f"texts MATCH {parameter(' '.join(words) or chr(34) * 2)}", "found.id = texts.rowid"]
        score = "-bm25(texts)"
    key = "found.key"
    if find.near is not None:
        if find.where or find.text is not None:
            tables.append("vectors")
            conditions.append("vectors.id = found.id")
        else:
            tables, conditions, key = ["vectors"], [], "vectors.key"
        conditions.append(f"vectors.name = {parameter(_name(MirrorIndex('vector', find.vector_field)))}")
        conditions.append(f"length(vector) = {len(find.near)}")
        # Between vectors of length 1 this is the cosine, and takes a third of the arithmetic.
        score = f"max(-1.0, 1 - pow(vec_distance_l2(vector, {parameter(find.near)}), 2) / 2)"
    operators = {each.operator for each in find.where}
    if operators - {"$ne"} and "$eq" not in operators:
        key = f"+{key}"  # or SQLite would go through every key in order, and pass over the field's index
    conditions.append(f"{key} >= {parameter(find.prefix)} AND {key} < {parameter(find.prefix + PAST_EVERY_KEY)}")
    order = "name_" if score == "NULL" else "score DESC, name_"
    best = f"""
        SELECT {key} AS name_, {score} AS score FROM {" CROSS JOIN ".join(tables)} WHERE {" AND ".join(conditions)}
        ORDER BY {order} LIMIT {parameter(find.limit)}
    """
    return f"SELECT name_, score, packed FROM ({best}) CROSS JOIN stored_slots ON key = name_ ORDER BY {order}", given


def _index_field(db: apsw.Connection, index: MirrorIndex) -> None:
    made = [name for (name,) in db.execute("SELECT name FROM sqlite_schema WHERE name GLOB 'field_*'")]
    if _name(index) not in made and len(made) < MOST_FIELDS:
        schema.check_room(db, db.pragma("page_count") * db.pragma("page_size"))
        db.execute(f"CREATE INDEX {_name(index)} ON stored_keys ({_field('value', index.path)}, key)")


def _take_in_new_rows(db: apsw.Connection, index: MirrorIndex) -> None:
    name, place = _name(index), _json_path(index.path)
    table, column = ("texts", "rowid") if index.kind == "text" else ("vectors", "id")
    forget = f"BEGIN DELETE FROM {table} WHERE {column} = old.id; END"
    db.execute(f"CREATE TRIGGER IF NOT EXISTS forget_{table} AFTER DELETE ON stored_keys {forget}")
    through = db.execute("SELECT through FROM indexed WHERE name = ?", (name,)).get or 0
    next_rows = f"SELECT max(id) FROM (SELECT id FROM stored_keys WHERE id > ? ORDER BY id LIMIT {_ROWS_AT_ONCE})"
    while last := db.execute(next_rows, (through,)).get:
        schema.check_room(db)
        with db:
            if index.kind == "text":
                strings = f"SELECT id, ({_STRINGS}) AS strings {_NEW_ROWS}"
                insert = f"INSERT INTO texts (rowid, strings) SELECT * FROM ({strings}) WHERE strings IS NOT NULL"
                db.execute(insert, (through, last, "$base64"))
            else:
                lists = f"SELECT id, key, value -> {place} {_NEW_ROWS} AND json_type(value, {place}) = 'array'"
                rows = [(*row, unit_vector(json.loads(text))) for *row, text in db.execute(lists, (through, last))]
                db.executemany(
                    "INSERT INTO vectors VALUES (?, ?, ?, ?)", [(n, name, *row) for n, *row in rows if row[1]]
                )
            db.execute("REPLACE INTO indexed VALUES (?, ?)", (name, through := last))


def _name(index: MirrorIndex) -> str:
    return f"{index.kind}_{blake2b(json.dumps(index.path).encode(), digest_size=8).hexdigest()}"


def _field(value: str, path: Sequence[str]) -> str:
    """A number, a string or null as it is, and the rest as a blob of JSON: so true is not 1, and "[]" is not []."""
    place = _json_path(path)
    is_other = f"json_type({value}, {place}) IN ('true', 'false', 'array', 'object')"
    return f"(CASE WHEN {is_other} THEN CAST({value} -> {place} AS BLOB) ELSE {value} ->> {place} END)"


def _json_path(path: Sequence[str]) -> str:
    """As an SQL string. An index is used only for the very expression that it was made with, so it is no parameter."""
    labels = ["".join(map(_escaped, name)) for name in path]
    return "'$" + "".join(f'."{label}"' for label in labels) + "'"


def _escaped(character: str) -> str:
    return f"\\u{ord(character):04x}" if character < " " or character in "\"'\\" else character
