"""What the messages between replicas have in common. Any of them may be lost, late or repeated.

A replica ignores a kind that it does not know. A question goes inside an `Ask`, and its class names its answer.
"""

from __future__ import annotations

from typing import TypeVar

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.records import Tagged
from swarmctl.protocol.wire.durability import Durability
from swarmctl.protocol.wire.frames import Failure
from swarmctl.protocol.wire.requests import Answerable

R = TypeVar("R", covariant=True)


class Message(Tagged):
    """One way, with no answer."""

    @property
    def waits_for(self) -> Durability:
        return Durability.EVERYTHING


class Question(Tagged, Answerable[R]):
    pass


@frozen
class Ask(Message):
    number: int
    question: Question[object]

    @property
    def waits_for(self) -> Durability:
        return self.question.waits_for


@frozen
class Answer(Message):
    number: int
    failure: Failure | None
    body: object
    """Only the asker knows its type."""
