"""Every error that swarmctl raises on purpose. A message names the cause, then the cure."""


class SwarmError(Exception):
    """The base of them all."""


class InvalidInput(SwarmError, ValueError):
    """A key, value, option or file that can never be accepted as it is."""


class LimitExceeded(InvalidInput):
    """Input past one of the stated limits."""


class WrongKind(InvalidInput):
    """A write or read meant for another kind of key."""


class NotShardable(InvalidInput):
    """A write to a sharded key that is no integer delta, append or field edit."""


class Conflict(SwarmError):
    """A conditional write was refused because the key had moved on."""


class OutOfBounds(SwarmError):
    """An `adjust` would have passed its bound. Nothing was written. It is no Conflict, since a retry won't help."""


class Unavailable(SwarmError):
    """The replica, or enough of its peers, could not be reached. Nothing was written."""


class Overloaded(Unavailable):
    """The replica has too much queued. Nothing was written."""


class NotTakingWrites(Unavailable):
    """The replica is being drained or upgraded. Nothing was written, and the client sends the write again."""


class AgentStopping(Unavailable):
    """The agent is being stopped, and is handed no task. Its client waits for the end, so no program sees this."""


class OutcomeUnknown(SwarmError):
    """A write was sent and never answered. Repeat it with the same `op_id` to be sure."""


class StorageFailed(SwarmError):
    """The replica could not store a write, and refused it."""


class AccessDenied(SwarmError):
    """The other end has another secret, belongs to another swarm, or does not know this name."""


class NewerFormat(SwarmError):
    """A store, frame, context or configuration made by a later swarmctl."""


class LeaseLost(SwarmError):
    """A claim ran out or passed to another holder."""


class ProtocolError(SwarmError):
    """The other end sent something that is not our protocol."""
