"""Which row a SQL statement locks, and what it does to it.

A row is named by the table and the columns that the statement picks it by. Its place on disk, the ctid, which the log
also gives, moves with every update.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import sqlglot
from sqlglot import exp

from swarmctl.contention.imported.postgres.evidence import Use

MAX_PARSED = 100_000
"""Characters. Longer statements are bulk loads."""
MAX_VALUE = 200

_MAY_LOCK = re.compile(r"\b(?:UPDATE|DELETE|INSERT|MERGE|SHARE)\b", re.IGNORECASE)
_STRING = r"'(?:[^']|'')*+'"
_PARAMETER = re.compile(rf"\$(\d+) = ({_STRING})")
# What must be passed over whole, or else a literal where a parameter could stand.
_LITERAL = re.compile(rf"""--.*|/\*(?s:.*?)(?:\*/|$)|"[^"]*"|{_STRING}|([=+(,]\s*)({_STRING}|\d++(?![.\w]))""")
_COMMENT = re.compile(rf"""--.*|/\*(?s:.*?)(?:\*/|$)|("[^"]*"|{_STRING})""")
_IDENTIFYING = re.compile(r"(?:^|_)(?:id|uuid|guid|pk|key)$|[a-z]Id$")
_STATE = re.compile(r"(?:^|_)(?:status|state|stage|phase|done|processed|locked|claimed|queue|priority)(?:_|$)")
_NUMBER = re.compile(r"\s*[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?\s*", re.IGNORECASE)
_LIFTED = 100_000
"""Above the number of any real parameter."""

logging.getLogger("sqlglot").setLevel(logging.CRITICAL)  # its warnings quote statements, which can hold secrets


class LockedRow(NamedTuple):
    name: str
    use: Use
    written: bool
    versioned: bool
    """Its WHERE tests a column that it sets, so it can fail by matching nothing, which no log shows."""


class _Increment(NamedTuple):
    """What is added to a column, or taken from it."""

    is_taken: bool
    amount: str | int | None
    """A literal, the number of a parameter, or None if it is worked out."""


class _Shape(NamedTuple):
    table: str
    columns: dict[str, str | int]
    """Each with its literal, or the number of its parameter."""
    use: Use
    versioned: bool
    steps: list[_Increment]


def parameters_in(text: str) -> dict[int, str]:
    """Those that the server cut short are left out: two rows may begin alike."""
    found = _PARAMETER.findall(text.partition("arameters: ")[2])
    return {int(number): _unquoted(value) for number, value in found if not value.endswith("...'")}


def without_comments(sql: str) -> str:
    """Frameworks tag every statement with one, COMMIT too."""
    return _COMMENT.sub(lambda found: found[1] or " ", sql) if "/*" in sql or "--" in sql else sql


def rows_of(sql: str, parameters: Mapping[int, str]) -> list[LockedRow]:
    if len(sql) > MAX_PARSED or not _MAY_LOCK.search(sql):
        return []
    values = dict(parameters)

    def lift(found: re.Match[str]) -> str:
        if not found[2]:
            return "" if found[0][0] in "-/" else found[0]
        values[number := _LIFTED + len(values) - len(parameters)] = _unquoted(found[2])
        return f"{found[1]}${number}"

    # Statements that differ only in their literals are parsed once.
    shapes = _shapes(_LITERAL.sub(lift, sql)) or _shapes(sql)
    return [_row(shape, values) for shape in shapes]


def _row(shape: _Shape, values: Mapping[int, str]) -> LockedRow:
    known = {name: each if isinstance(each, str) else values.get(each) for name, each in shape.columns.items()}
    inside = ", ".join(f"{name}={_shown(value)}" for name, value in sorted(known.items())) or "?"
    use = shape.use if shape.use == "picks" or (known and None not in known.values()) else "unnamed"
    if use == "adds":
        use = _use_of_steps(shape.steps, values)
    return LockedRow(f"{shape.table}({inside})", use, shape.use not in ("locks", "picks"), shape.versioned)


def _use_of_steps(steps: list[_Increment], values: Mapping[int, str]) -> Use:
    """`+` and `-` work on dates, ranges and jsonb too."""
    amounts = [(values.get(amount) if isinstance(amount, int) else amount) or "1" for _, amount in steps]
    if not all(map(_NUMBER.fullmatch, amounts)):
        return "sets"
    falls = any(step.is_taken != (float(amount) < 0) for step, amount in zip(steps, amounts, strict=True))
    return "subtracts" if falls else "adds"


def _shown(value: str | None) -> str:
    """A parameter is always logged in quotes, so 7 and '7' must name the same row."""
    if value is None:
        return "?"
    return value if re.fullmatch(r"-?\d{1,40}", value) else "'" + value[:MAX_VALUE].replace("'", "''") + "'"


def _unquoted(literal: str) -> str:
    return literal[1:-1].replace("''", "'") if literal[0] == "'" else literal


@lru_cache(maxsize=4096)
def _shapes(sql: str) -> list[_Shape]:
    try:
        trees = sqlglot.parse(sql, dialect="postgres")
    except (sqlglot.errors.SqlglotError, RecursionError):
        return []
    shapes: list[_Shape] = []
    for tree in filter(None, trees):
        if merge := tree.find(exp.Merge):
            shapes += filter(None, [_merge_shape(merge)])
        elif isinstance(tree, exp.Update | exp.Delete | exp.Insert | exp.Query):
            changes = list(tree.find_all(exp.Update, exp.Delete, exp.Insert))
            locks = [node for node in tree.find_all(exp.Select) if node.args.get("locks")]
            shapes += [shape for node in changes or locks if (shape := _shape(node))]
    return shapes


def _shape(node: exp.Expression) -> _Shape | None:
    source = node.find(exp.From) if isinstance(node, exp.Select) else node.this
    if source is None or (table := source.find(exp.Table)) is None:
        return None
    conflict = node.args.get("conflict")
    change = conflict or node
    assigned = {_name(each.this): each.expression for each in change.expressions if isinstance(each, exp.EQ)}
    conditions = list(_conditions(change))
    columns = dict(_inserted(node, conflict) if conflict else _equalities(conditions, table))
    tested = {_name(column) for condition in conditions for column in condition.find_all(exp.Column)}
    # A column that the statement sets, such as a version, says when and not which.
    picked = {name: value for name, value in columns.items() if name not in assigned} or columns
    steps = _steps(assigned)
    use: Use
    if any(_takes_any_row(each, picked) for each in node.find_all(exp.Select)):
        use = "picks"
    elif isinstance(node, exp.Select):
        use = "locks"
    elif not steps:
        use = "sets"
    else:
        use = "checks" if tested & assigned.keys() or node.args.get("returning") else "adds"
    name = _name(table) if table.db in ("", "public") else f"{table.db}.{_name(table)}"
    return _Shape(name, picked, use, picked.keys() != columns.keys(), steps)


def _takes_any_row(select: exp.Select, picked: Mapping[str, object]) -> bool:
    """As a queue of jobs does. A LIMIT alone does not show that: ORMs add one when they fetch a row by its key."""
    if not (select.args.get("locks") and select.args.get("limit")) or "id" in picked:
        return False
    is_by_key = any(map(_IDENTIFYING.search, picked))
    skips_locked = any(lock.args.get("wait") is False for lock in select.args["locks"])
    by_state = any(map(_STATE.search, picked))
    return not picked or skips_locked or by_state or (bool(select.args.get("order")) and not is_by_key)


def _merge_shape(merge: exp.Merge) -> _Shape | None:
    """That of the UPDATE which does the same to a row that exists, with the source's values written in."""
    source, given = merge.args["using"], {}
    if (values := source.find(exp.Values)) and len(values.expressions) == 1 and (alias := source.args.get("alias")):
        given = dict(zip(map(_name, alias.columns), values.expressions[0].expressions, strict=False))
    elif (select := source.find(exp.Select)) and not select.find(exp.From):
        given = {each.alias.lower(): each.unalias() for each in select.expressions}

    def written_in(node: exp.Expression) -> exp.Expression:
        if isinstance(node, exp.Column) and node.table.lower() == source.alias_or_name.lower():
            return given[_name(node)].copy() if _name(node) in given else exp.Null()
        return node

    whens = [when for when in merge.find_all(exp.When) if when.args.get("matched")]
    updates = [when.args["then"] for when in whens if isinstance(when.args["then"], exp.Update)]
    conditions = [merge.args.get("on"), *(when.args.get("condition") for when in whens if len(whens) == 1)]
    update = exp.Update(
        this=merge.this.copy(),
        expressions=[each.copy() for each in updates[0].expressions] if len(updates) == len(whens) == 1 else [],
        where=exp.Where(this=exp.and_(*filter(None, conditions))) if any(conditions) else None,
        returning=merge.args.get("returning"),
    )
    return _shape(update.transform(written_in))


def _conditions(node: exp.Expression) -> Iterator[exp.Expression]:
    if where := node.args.get("where"):
        for each in where.this.walk(prune=lambda inner: not isinstance(inner, exp.And | exp.Paren)):
            if not isinstance(each, exp.And | exp.Paren):
                yield each


def _equalities(conditions: list[exp.Expression], table: exp.Table) -> Iterator[tuple[str, str | int]]:
    for each in conditions:
        pairs = []
        if isinstance(each, exp.EQ):
            pairs = [(each.this, each.expression), (each.expression, each.this)]
        elif isinstance(each, exp.In) and len(each.expressions) == 1:
            pairs = [(each.this, each.expressions[0])]
        for column, other in pairs:
            ours = isinstance(column, exp.Column) and column.table.lower() in ("", table.alias_or_name.lower())
            if ours and (value := _value(other)) is not None:
                yield _name(column), value


def _inserted(insert: exp.Expression, conflict: exp.Expression) -> Iterator[tuple[str, str | int]]:
    """The values of the columns that an upsert of one row clashes on."""
    rows = insert.expression.expressions if isinstance(insert.expression, exp.Values) else []
    alias = insert.this.args.get("alias")
    names = map(_name, alias.columns if alias else insert.this.expressions)
    given = dict(zip(names, rows[0].expressions, strict=False)) if len(rows) == 1 else {}
    for key in conflict.args.get("conflict_keys") or ():
        name = _name(key)
        value = _value(given[name]) if name in given else None
        yield name, 0 if value is None else value  # no parameter has the number 0


def _value(node: exp.Expression) -> str | int | None:
    while isinstance(node, exp.Cast | exp.Paren):
        node = node.this
    if isinstance(node, exp.Parameter) and node.name.isdigit():
        return int(node.name)
    if isinstance(node, exp.Neg) and isinstance(node.this, exp.Literal):
        return f"-{node.this.name}"
    return node.name if isinstance(node, exp.Literal) else None


def _steps(assigned: Mapping[str, exp.Expression]) -> list[_Increment]:
    """None at all unless every column gets one. Setting a column to the present time beside a sum does no harm."""
    sums = {name: value for name, value in assigned.items() if not isinstance(value, exp.CurrentTimestamp)}
    steps = [step for name, value in sums.items() if (step := _step(name, value))]
    return steps if len(steps) == len(sums) else []


def _step(name: str, value: exp.Expression) -> _Increment | None:
    value = value.this if isinstance(value, exp.Paren) else value
    old = [each for each in value.find_all(exp.Column) if each.table.lower() != "excluded"]
    if not isinstance(value, exp.Add | exp.Sub) or [_name(each) for each in old] != [name]:
        return None
    casts_to_numbers = all(each.is_type(*exp.DataType.NUMERIC_TYPES) for each in value.find_all(exp.Cast))
    if value.find(exp.Interval, exp.MakeInterval) or not casts_to_numbers:
        return None
    is_taken, sides = isinstance(value, exp.Sub), [(value.this, value.expression), (value.expression, value.this)]
    for side, amount in sides[:1] if is_taken else sides:
        if (side.this if isinstance(side, exp.Coalesce) else side) is old[0]:
            return _Increment(is_taken, _value(amount))
    return None


def _name(node: exp.Expression) -> str:
    """As the server folds it."""
    found = node.find(exp.Identifier)
    return "" if found is None else found.name if found.quoted else found.name.lower()
