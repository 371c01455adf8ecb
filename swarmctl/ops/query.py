"""`swarmctl query`: the statement runs on a server, and only its answer comes here."""

from collections.abc import Iterator, Sequence
from typing import IO

import msgpack

from swarmctl.api.searches import each_page
from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import SwarmError
from swarmctl.ops.sync import Step, filled_pivot
from swarmctl.protocol.wire.searches import Cell, RunSql

_PATIENCE = 30.0


@frozen
class Result:
    columns: Sequence[str]
    rows: Iterator[Sequence[Cell]]
    causes: dict[str, str]
    """Why any replica's writes may be missing."""


async def run_query(swarm: SwarmAccess, request: RunSql, spool: IO[bytes], step: Step) -> Result:
    """The rows wait in `spool`, so that they need not fit in memory, and a slow reader holds nothing on the server."""

    def keep(rows: bytes) -> None:
        try:
            spool.write(rows)
            spool.flush()
        except OSError as error:
            raise SwarmError(f"Can't keep the answer: {error.strerror}. Set TMPDIR, or ask for less.") from None

    pivot = await filled_pivot(swarm, step, steady=True)
    step(f"Running on {pivot.admin.name}")
    columns = await pivot.admin.run(each_page(request, _PATIENCE, keep))
    spool.seek(0)
    return Result(columns, (row for page in msgpack.Unpacker(spool) for row in page), pivot.causes)
