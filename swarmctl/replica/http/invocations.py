"""The one request of a launched agent's supervisor. It comes with the token of the invocation that it is about."""

from __future__ import annotations

from typing import get_args

from swarmctl.api.plan import Plan, ask
from swarmctl.model.errors import InvalidInput
from swarmctl.model.keys.tasks import as_error
from swarmctl.model.swarm.invocations import HTTP_PATH, Stage
from swarmctl.protocol.wire.invocations import NoteInvocation
from swarmctl.replica.http.arguments import from_body
from swarmctl.replica.http.responses import Response, answer


def note_invocation(invocation: bytes, body: bytes) -> Plan[Response]:
    fields = from_body(body)
    stage, cause = fields.get("stage", ""), fields.get("cause", "")
    if not invocation or stage not in get_args(Stage) or type(cause) is not str:
        raise InvalidInput(f"{HTTP_PATH} is for the supervisor of a launched agent. Agents use /v1/.")
    return answer({"tasks": (yield from ask(NoteInvocation(invocation, stage, as_error(cause))))})
