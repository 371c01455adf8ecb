"""One write, made as an agent."""

from collections.abc import Awaitable, Callable

from swarmctl.client.asynchronous import AsyncReceipt, AsyncSwarm
from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.ops.targets import client_as


@frozen
class WriteOptions:
    """What every write of a command has in common."""

    agent: str | None = None
    w: QuorumSize | None = None
    op_id: str | None = None

    async def client(self, swarm: SwarmAccess) -> AsyncSwarm:
        return await client_as(swarm, self.agent, self.op_id)


@frozen
class WriteReport:
    key: str
    committed: bool
    copies: int
    servers: list[str]
    agent: str

    @classmethod
    def of(cls, receipt: AsyncReceipt, client: AsyncSwarm) -> "WriteReport":
        return cls(receipt.key, receipt.committed, receipt.copies, list(receipt.servers), client.agent)


@frozen
class AdjustReport(WriteReport):
    value: float | None
    """What it left."""


async def write_as(
    swarm: SwarmAccess, writer: WriteOptions, send: Callable[[AsyncSwarm], Awaitable[AsyncReceipt]]
) -> WriteReport:
    client = await writer.client(swarm)
    return WriteReport.of(await send(client), client)


async def adjust_as(
    swarm: SwarmAccess, writer: WriteOptions, send: Callable[[AsyncSwarm], Awaitable[AsyncReceipt]]
) -> AdjustReport:
    receipt = await send(client := await writer.client(swarm))
    return AdjustReport(**vars(WriteReport.of(receipt, client)), value=receipt.value)
