"""Frames: four bytes of length, big-endian, then one msgpack array."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

from swarmctl.model import errors
from swarmctl.model.encoding.packing import UNREADABLE, pack, unpack
from swarmctl.model.encoding.records import Decoder, UnknownTag
from swarmctl.model.errors import ProtocolError, SwarmError

T = TypeVar("T")

Frame = tuple[object, ...]
"""As it arrived: `checked` makes a record of it."""


class Failure(NamedTuple):
    """An error, as it travels."""

    name: str
    text: str

    @classmethod
    def of(cls, error: SwarmError) -> Failure:
        known = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        return cls(known.__name__, str(error))

    def error(self) -> SwarmError:
        """One that a later version added arrives as a plain SwarmError."""
        kind = getattr(errors, self.name, None)
        return (kind if isinstance(kind, type) and issubclass(kind, SwarmError) else SwarmError)(self.text)


def checked(decode: Decoder[T], raw: object, what: str) -> T:
    """The one check of what came over a connection. Past it, an exception is a fault of ours and not the sender's."""
    try:
        return decode(raw)
    except (SwarmError, UnknownTag):
        raise
    except (ValueError, TypeError) as error:
        raise ProtocolError(f"The {what} is malformed ({error}).") from None


def frame(message: object) -> bytes:
    body = pack(message)
    return len(body).to_bytes(4, "big") + body


def head_size(message: tuple[object, ...]) -> int:
    """How much of its frame comes before its last field."""
    return len(frame((*message[:-1], None))) - 1


class FrameReader:
    """Holds only the bytes that have arrived, whatever length a frame claims."""

    __slots__ = ("_buffer", "limit")

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next(self) -> Frame | None:
        """The next whole message, if there is one."""
        buffer = self._buffer
        if len(buffer) < 4:
            return None
        end = 4 + int.from_bytes(buffer[:4], "big")
        if end - 4 > self.limit:
            raise ProtocolError(f"A frame of {end - 4:,} bytes is over the limit of {self.limit:,}.")
        if len(buffer) < end:
            return None
        try:
            message = unpack(buffer[4:end])
        except UNREADABLE:
            raise ProtocolError("A frame is not msgpack.") from None
        del buffer[:end]
        if type(message) is not tuple or not message:
            raise ProtocolError("A frame holds no message.")
        return message
