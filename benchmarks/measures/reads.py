"""How many reads are answered in a second."""

from functools import partial

from benchmarks.load import Reads, flat_out
from benchmarks.measures.writes import PER_AGENT, PER_SERVER, STORES
from benchmarks.results import Row, at_least
from benchmarks.session import Sample, Session


async def get(session: Session) -> list[Row]:
    async def sample(name: str) -> Sample:
        async with STORES[name](session) as store:
            return await flat_out(await Reads.prepared(store), session.seconds)

    series = await session.interleave({name: partial(sample, name) for name in (PER_SERVER, "PG3", PER_AGENT)})
    rates = {name: figures["per_second"] for name, figures in series.items()}
    return [
        Row(f"`get`, {ours}", "reads/s", rates[ours], "PG3", rates["PG3"], target)
        for ours, target in ((PER_SERVER, at_least(1.5)), (PER_AGENT, None))
    ]
