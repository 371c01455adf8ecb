"""A hot `adjust`, and transfers among a few accounts, beside what PostgreSQL needs for the same."""

import random

from benchmarks.failures import WrongTotal, check_totals
from benchmarks.load import Job
from benchmarks.measures.writes import PER_AGENT, PER_SERVER, rates
from benchmarks.results import Row, at_least
from benchmarks.session import Session

ACCOUNTS = 10
BOUND = 2**40


class HotAdjust(Job):
    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        self._results: set[int] = set()

    async def step(self, writer: int) -> None:
        self._results.add(await self.store.adjust(writer, BOUND))
        self.acknowledged += 1

    async def check(self) -> None:
        check_totals("the adjusted key", self.acknowledged, await self.store.counter_by_copy())
        if len(self._results) != self.acknowledged:
            raise WrongTotal("two adjusts got the same number")


class Transfers(Job):
    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        self._balances = [0] * ACCOUNTS

    async def step(self, writer: int) -> None:
        source, target = random.sample(range(ACCOUNTS), 2)
        await self.store.transfer(writer, source, target)
        self._balances[source] -= 1
        self._balances[target] += 1
        self.acknowledged += 1

    async def check(self) -> None:
        if (found := await self.store.balances(ACCOUNTS)) != self._balances:
            raise WrongTotal(f"the accounts hold {found}, and the transfers add up to {self._balances}")


async def hot_adjust(session: Session) -> list[Row]:
    pairings = [(PER_SERVER, "PG3", at_least(5)), (PER_AGENT, "PG3", at_least(1))]
    return await rates(session, "a hot `adjust`", HotAdjust, pairings)


async def transfers(session: Session) -> list[Row]:
    return await rates(session, f"transfers among {ACCOUNTS} accounts", Transfers, [(PER_SERVER, "PG3", at_least(1))])
