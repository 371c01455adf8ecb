"""The operator's connection to one replica. It does not retry: one that is away is to be named, not waited for."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from typing import cast

from swarmctl.api.plan import Call, Plan, T
from swarmctl.api.reads import all_slots, read_summary, slots_of_keys
from swarmctl.client.transport.asynchronous import Channel, run_plan
from swarmctl.client.transport.endpoint import Connect, Endpoint
from swarmctl.model.encoding.values import check_text
from swarmctl.model.errors import StorageFailed, Unavailable
from swarmctl.model.keys.rollup import SummaryRow
from swarmctl.model.recording.contention import Ranking, RankingQuestion, Tallies, TalliesQuestion
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.slot import Slot
from swarmctl.model.swarm.status import PendingWrites, ReplicaStatus
from swarmctl.protocol.wire import requests
from swarmctl.protocol.wire.queries import AS_IT_IS, ReadKey, ReadSlots, ScanKeys
from swarmctl.protocol.wire.requests import Request

_KNOWN_ALIVE_FOR = 0.25


class ReplicaAdmin:
    def __init__(self, endpoint: Endpoint, timeout: float = 5.0, connect: Connect | None = None) -> None:
        self.name = endpoint.replica
        self._channel = Channel(None, endpoint, timeout, connect)
        self._timeout = timeout
        self._checked_at = -math.inf

    async def status(self) -> ReplicaStatus:
        return await self.call(requests.GetStatus())

    async def slots(self, key: str, entries_from: Clock | None = None) -> dict[bytes, Slot]:
        """All that the replica stores of a key, but for entries before those counters. Asking changes nothing."""
        query = partial(ReadSlots, entries_from=entries_from or {})
        return await self.run(all_slots(query, key, await self.call(query(AS_IT_IS, check_text(key)))))

    async def read_slots(self, keys: Sequence[str]) -> AsyncIterator[tuple[str, dict[bytes, Slot]]]:
        """The slots that a read of each key would fold, many keys to a request."""
        while keys:
            found = await self.run(slots_of_keys(keys, 1), patiently=True)
            for item in found.items():
                yield item
            keys = keys[len(found) :]

    async def scan(self, prefix: str) -> AsyncIterator[list[tuple[str, dict[bytes, Slot] | bytes]]]:
        """Every key with the prefix, and the slots that a read folds; or a lone register, as it is stored.

        The replica fills the next page meanwhile.
        """
        coming = asyncio.ensure_future(self.call_patiently(ScanKeys(1, prefix, "")))
        try:
            while True:
                scanned = await coming
                if (rest := scanned.rest) is not None:
                    coming = asyncio.ensure_future(self.call_patiently(ScanKeys(1, prefix, rest)))
                    await asyncio.sleep(0.001)  # for the request to leave
                some: list[tuple[str, dict[bytes, Slot] | bytes]] = []
                for key, page in scanned.keys.items():
                    if isinstance(page, bytes):
                        some.append((key, page))
                    elif page.bookmark is None:
                        some.append((key, dict(page.slots)))
                    else:  # by itself, so that only one large key is in memory
                        yield [*some, (key, await self.run(all_slots(ReadKey, key, page), patiently=True))]
                        some = []
                yield some
                if rest is None:
                    return
        finally:
            if not coming.cancel() and not coming.cancelled():
                coming.exception()  # marks it as seen

    async def key_digest(self, key: str) -> requests.KeyDigest:
        """Equal on replicas that hold the same slots of the key."""
        return await self.call_patiently(requests.DigestKey(check_text(key)))

    async def pending(self) -> list[PendingWrites]:
        return await self.call(requests.ListPending())

    async def verify(self, deep: bool = False) -> int:
        """Have damaged rows set aside, and return how many were since the last call. `deep` reads every row."""
        return await self.call_patiently(requests.Verify(deep))

    async def reconcile(self, peer: str, dry_run: bool = False) -> int:
        """Make the replica hold all that `peer` holds. Returns how many slots that changed."""
        return await self.call_patiently(requests.Reconcile(peer, dry_run))

    async def rollup(self, key: str | None = None) -> list[str]:
        """Roll up one log, or all, from what this replica holds. Returns their keys."""
        return await self.call_patiently(requests.RollUp(key if key is None else check_text(key)))

    async def summary(self, key: str, all_rules: bool = False) -> list[SummaryRow]:
        return await self.run(read_summary(key, all_rules, 1))

    async def reload(self) -> None:
        await self.call(requests.Reload())

    async def drain(self, on: bool = True) -> None:
        await self.call(requests.Drain(on))

    async def contention_ranking(self, question: RankingQuestion) -> Ranking:
        return await self.call_patiently(requests.RankContention(question))

    async def contention_tallies(self, question: TalliesQuestion) -> Tallies:
        return await self.call_patiently(requests.TallyContention(question))

    async def run(self, plan: Plan[T], *, patiently: bool = False) -> T:
        call = (lambda step: self.call_patiently(step.request)) if patiently else self._channel.call
        return cast(T, (await run_plan(call, plan))[0])

    async def call(self, request: Request[T], patience: float | None = None) -> T:
        return cast(T, await self._channel.call(Call(request, patience)))

    async def call_patiently(self, request: Request[T]) -> T:
        """For work that grows with the data: wait for as long as the replica shows that it is alive."""
        if time.monotonic() - self._checked_at > _KNOWN_ALIVE_FOR:
            await self._channel.check_alive()
            self._checked_at = time.monotonic()
        work = asyncio.ensure_future(self.call(request, math.inf))
        try:
            while not (await asyncio.wait([work], timeout=self._timeout / 2))[0]:
                await self.call(requests.CheckAlive(), 3 * self._timeout)
            if isinstance(work.exception(), Unavailable):
                await self._check_disk()
            return work.result()
        finally:
            if not work.cancel() and not work.cancelled():
                work.exception()  # marks it as seen

    async def _check_disk(self) -> None:
        """A replica hangs up on its clients when its disk fails under their work."""
        with suppress(Unavailable):
            if (status := await self.call(requests.GetStatus(), 1.0)).storage_error:
                raise StorageFailed(f"{self.name} can't store writes: {status.storage_error}")

    async def close(self) -> None:
        self._channel.close()

    async def __aenter__(self) -> ReplicaAdmin:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
