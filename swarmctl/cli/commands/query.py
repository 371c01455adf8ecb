"""`swarmctl query`."""

import csv
import json
import re
import sys
from contextlib import closing
from itertools import islice
from typing import Annotated

import typer

from swarmctl.cli.options import InventoryOption, JsonOption, as_key
from swarmctl.cli.terminal import interrupts, output
from swarmctl.cli.terminal.running import run_on_swarm
from swarmctl.cli.terminal.wording import safe_lines
from swarmctl.model.encoding.json_values import marked
from swarmctl.model.errors import InvalidInput
from swarmctl.ops.query.copying import copy_tables
from swarmctl.ops.query.database import Cell, Result, Scratch

ROWS_IN_A_TABLE = 1000
LONGEST_CELL = 500
_FORMULA = re.compile(r"[=+@\t\r]|-(?![0-9.eE+-]+$)")


def query(
    sql: Annotated[str, typer.Argument(metavar="SQL", help="One SELECT, in SQLite's dialect.")],
    prefix: Annotated[
        str, typer.Option("--prefix", metavar="PREFIX", callback=as_key, help="Only keys that start with this.")
    ] = "",
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with a header.")] = False,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """The tables are keys, entries, claims and tasks, and values are JSON text. Those that it names are copied to
    this machine first, so give --prefix on a large swarm.

    Examples:
        swarmctl query "select key, size from keys order by size desc limit 10"
        swarmctl query "select writer, sum(value ->> 'tokens') from entries group by 1" --prefix events/ --csv
    """
    if as_csv and as_json:
        raise InvalidInput("Give --csv or --json, not both.")
    with closing(Scratch(sql)) as scratch:
        with output.progress("Copying") as step:
            causes = run_on_swarm(inventory, lambda swarm: copy_tables(swarm, scratch, prefix, step))
        try:
            result = scratch.run()
            if as_json:
                _print_json(result, causes)
            elif as_csv:
                _print_csv(result)
            else:
                _print_tables(result)
        finally:
            interrupts.raise_if_received()  # SQLite reports it as an error of its own
    output.warn_unreachable(causes, "It lacks any writes that are only on")
    output.exit_if_unsettled(causes)


def _print_json(result: Result, causes: dict[str, str]) -> None:
    """A row at a time, as there may be more than fit in memory."""
    print(
        json.dumps({"columns": result.columns, "unreachable": list(causes), "causes": causes})[:-1], end=', "rows": ['
    )
    for number, row in enumerate(result.rows):
        cells = (None if cell in (float("inf"), float("-inf")) else marked(cell) for cell in row)
        print("," * bool(number), json.dumps(dict(zip(result.columns, cells, strict=True))), sep="\n", end="")
    print("]}")


def _print_csv(result: Result) -> None:
    def text(cell: Cell) -> Cell:
        if not isinstance(cell, str):
            return cell.hex() if isinstance(cell, bytes) else cell
        # A spreadsheet would run it.
        return "'" * bool(_FORMULA.match(cell)) + (safe_lines(cell) if sys.stdout.isatty() else cell)

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(text, result.columns))
    writer.writerows(map(text, row) for row in result.rows)


def _print_tables(result: Result) -> None:
    def short(cell: Cell) -> Cell:
        cell = cell.hex() if isinstance(cell, bytes) else cell
        return cell[: LONGEST_CELL - 1] + "…" if isinstance(cell, str) and len(cell) > LONGEST_CELL else cell

    rows, shown = (list(map(short, row)) for row in result.rows), 0
    while page := list(islice(rows, ROWS_IN_A_TABLE)):
        headers = [
            ">" * isinstance(cell, int | float) + name for name, cell in zip(result.columns, page[0], strict=True)
        ]
        output.show(output.table(headers, page))
        shown += len(page)
    if not shown:
        output.note("No rows.", "dim")
