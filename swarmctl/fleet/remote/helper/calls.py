"""Every call to the helper, each a `Call[what it returns]`, and the frames in which they travel."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from swarmctl.fleet.machine.facts import Facts
from swarmctl.model.frozen import frozen
from swarmctl.model.records import fields_of

R = TypeVar("R")
LENGTHS = struct.Struct(">II")


class Call(Generic[R]):
    """A field named `data`, and a result that is bytes, travel as they are, behind the JSON."""


@frozen
class Request:
    id: int
    kind: str
    fields: dict[str, object]


@frozen
class Reply:
    id: int | None
    """None in a heartbeat."""
    result: object = None
    error: str | None = None


def frame(message: Request | Reply, data: bytes = b"") -> bytes:
    text = json.dumps(message, default=lambda part: sorted(part) if isinstance(part, frozenset) else fields_of(part))
    return LENGTHS.pack(len(text), len(data)) + text.encode() + data


@frozen
class LockHolder:
    who: str = "Another command"
    token: str = ""
    pid: int | None = None
    since: float | None = None
    leaving: bool = False


@frozen
class TakeLock(Call[LockHolder | None]):
    who: str
    token: str


@frozen
class Observe(Call[Facts]):
    endpoint: str


@frozen
class ReadClock(Call[float]): ...


@frozen
class ReadFiles(Call[dict[str, str]]): ...


@frozen
class WriteFiles(Call[None]):
    files: Mapping[str, str | None]


@frozen
class InstallPackages(Call[None]):
    names: Sequence[str] = ()
    """Besides those that the swarm itself needs."""


@frozen
class FindMissingPackages(Call[list[str]]):
    names: Sequence[str]


@frozen
class EstablishAccount(Call[None]): ...


@frozen
class InstallUnits(Call[None]):
    units: Mapping[str, str]


@frozen
class InstallRelease(Call[None]):
    release: str
    data: bytes


@frozen
class ActivateRelease(Call[None]):
    release: str


@frozen
class PruneReleases(Call[None]):
    keep: frozenset[str]


@frozen
class CanImport(Call[bool]):
    module: str


@frozen
class StartReplicas(Call[None]):
    names: Sequence[str]


@frozen
class EraseReplicas(Call[None]):
    names: Sequence[str]


@frozen
class StartUnits(Call[None]):
    units: Sequence[str]


@frozen
class StopUnits(Call[None]):
    units: Sequence[str]


@frozen
class AgentUnit:
    agent: str
    text: str
    fingerprint: str
    spec: str


@frozen
class ApplyAgents(Call[None]):
    units: Sequence[AgentUnit]


@frozen
class CheckAgents(Call[list[str]]):
    units: Sequence[AgentUnit]


@frozen
class ReadAgentReport(Call[str | None]): ...


@frozen
class StopAgents(Call[None]): ...


@frozen
class RemoveAgents(Call[None]):
    keep: frozenset[str]


@frozen
class PrepareSetup(Call[None]):
    name: str


@frozen
class Purge(Call[None]):
    server: str


@frozen
class KeepKey(Call[str]):
    config: str


@frozen
class ConfigureMesh(Call[str]):
    config: str
    restart: bool = False
    fresh_key: bool = False


@frozen
class TryTcp(Call[bool]):
    address: str
    port: int
    seconds: float


@frozen
class TryPackets(Call[int | None]):
    address: str
    mtu: int


@frozen
class TryDatagrams(Call[list[str]]):
    port: int
    greeting: str
    peers: Mapping[str, str]
    seconds: float


@frozen
class Dial(Call[int]):
    """This and the next four return a stream."""

    host: str
    port: int


@frozen
class Listen(Call[int]):
    host: str
    port: int


@frozen
class RunProgram(Call[int]):
    command: Sequence[str]


@frozen
class RunCommand(Call[int]):
    arguments: Sequence[str]
    data: bytes
    as_root: bool = False


@frozen
class RunModule(Call[int]):
    release: str
    module: str
    arguments: Sequence[str]


@frozen
class Receive(Call[bytes]):
    stream: int


@frozen
class Send(Call[None]):
    stream: int
    data: bytes


@frozen
class Close(Call[None]):
    stream: int
