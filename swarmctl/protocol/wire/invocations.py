"""What a supervisor tells a replica of an agent that it launched."""

from __future__ import annotations

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.swarm.invocations import Stage
from swarmctl.protocol.wire.access import Touches
from swarmctl.protocol.wire.requests import AgentRequest


@frozen
class NoteInvocation(AgentRequest[int]):
    """While it is draining, the reply is how many tasks it holds."""

    invocation: bytes
    stage: Stage
    cause: str = ""
    """Of a crash, as in "exit status 7"."""

    def touches(self) -> Touches:
        return Touches()
