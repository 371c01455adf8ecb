"""Three etcd members, through aetcd."""

import os
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from benchmarks.processes import Daemons, free_ports, library, program
from benchmarks.session import Session

_COUNTER = b"counter"
_CHANNEL = {
    "grpc.enable_http_proxy": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_receive_message_length": -1,
}


@asynccontextmanager
async def etcd(session: Session) -> AsyncIterator["Etcd"]:
    server = program("etcd", "On Debian: `apt install etcd-server`.")
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # our children exec at once, and gRPC's fork handlers can hang
    aetcd = library("aetcd")
    async with AsyncExitStack() as exits:
        folder = exits.enter_context(session.scratch())
        daemons = exits.enter_context(Daemons(folder))
        ports = free_ports(folder, 6)
        urls = [f"http://127.0.0.1:{port}" for port in ports]
        cluster = ",".join(f"etcd{number}={url}" for number, url in enumerate(urls[3:]))
        for number, (clients, peers) in enumerate(zip(urls[:3], urls[3:], strict=True)):
            daemons.start(
                *(server, f"--name=etcd{number}", f"--initial-cluster={cluster}"),
                *(f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
                *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
            )
        members = [await exits.enter_async_context(aetcd.Client("127.0.0.1", p, options=_CHANNEL)) for p in ports[:3]]
        for member in members:
            await daemons.until(partial(member.put, _COUNTER, b"0"), "etcd", aetcd.ClientError)
        leader = (await members[0].status()).leader
        yield Etcd(members, members[int(leader.name.removeprefix("etcd"))])


class Etcd:
    """Writers share one HTTP/2 channel to the leader, which spares them a hop."""

    def __init__(self, members: Sequence[Any], leader: Any) -> None:
        self._members = {f"etcd{number}": member for number, member in enumerate(members)}
        self._leader = leader

    async def incr(self, writer: int) -> None:
        """A swap that fails brings back the current value, and is retried at once."""
        steps, seen = self._leader.transactions, await self._leader.get(_COUNTER)
        while True:
            swapped, answers = await self._leader.transaction(
                [steps.mod(_COUNTER) == seen.mod_revision],
                success=[steps.put(_COUNTER, b"%d" % (int(seen.value) + 1))],
                failure=[steps.get(_COUNTER)],
            )
            if swapped:
                return
            [[(_, seen)]] = answers

    update = incr

    def put(self, writer: int, key: str, value: bytes) -> Awaitable[object]:
        return self._leader.put(key.encode(), value)

    async def settle(self) -> None:
        """Its reads are linearizable."""

    async def counter_by_copy(self) -> dict[str, int]:
        return {name: int((await member.get(_COUNTER)).value) for name, member in self._members.items()}

    async def keys_by_copy(self) -> dict[str, int]:
        return {name: (await each.get_prefix(b"values/", keys_only=True)).count for name, each in self._members.items()}
