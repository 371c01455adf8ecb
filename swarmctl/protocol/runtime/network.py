"""Messages between replicas: one-way ones, and questions with their answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

from swarmctl.model.errors import SwarmError, Unavailable
from swarmctl.protocol.runtime.outbox import Outbox
from swarmctl.protocol.runtime.scheduler import Promise, Scheduler, Timer, call
from swarmctl.protocol.wire.consensus import Accept, Prepare, Propose, QuorumCheck
from swarmctl.protocol.wire.frames import Failure, checked
from swarmctl.protocol.wire.messages import Answer, Ask, Message, Question

M = TypeVar("M", bound=Message)
Q = TypeVar("Q", bound=Question)  # type: ignore[type-arg]
R = TypeVar("R")

_Handler = Callable[[str, object], object]
_URGENT = {QuorumCheck, Propose, Prepare, Accept}
"""Leases wait for these."""


class _OpenQuestion(NamedTuple):
    peer: str
    decode: Callable[[object], object]
    answer: Promise[object]
    timer: Timer


class Network:
    def __init__(self, name: str, scheduler: Scheduler, outbox: Outbox, first_question: int) -> None:
        self._name = name
        self._scheduler = scheduler
        self._outbox = outbox
        self._handlers: dict[type, _Handler] = {}
        self._asked: dict[int, _OpenQuestion] = {}
        # Starts at random, so that an answer meant for an earlier life matches nothing.
        self._last_question = first_question
        self.listen(Ask, self._on_ask)
        self.listen(Answer, self._on_answer)

    def listen(self, kind: type[M], listener: Callable[[str, M], object]) -> None:
        self._handlers[kind] = cast(_Handler, listener)

    def serve(self, kind: type[Q], service: Callable[[str, Q], object]) -> None:
        """The service returns the answer or a promise of it, or raises a SwarmError."""
        self._handlers[kind] = cast(_Handler, service)

    def send(self, peers: Sequence[str], message: Message) -> None:
        if peers:
            self._outbox.send(peers, message, message.waits_for)

    def ask(self, peer: str, question: Question[R], timeout: float) -> Promise[R]:
        """A replica may ask itself, which takes no message."""
        answer: Promise[R] = self._scheduler.promise()
        if type(question) in _URGENT:
            self._scheduler.hurry()
        if peer == self._name:
            call(
                lambda: self._handlers[type(question)](peer, question),
                lambda error, value: answer.fail(error) if error else answer.resolve(cast(R, value)),
            )
            return answer
        number = self._last_question = self._last_question + 1
        timer = self._scheduler.later(timeout, lambda: self._give_up(number, f"{peer} did not answer."))
        self._asked[number] = _OpenQuestion(peer, question.answer_decoder(), cast("Promise[object]", answer), timer)
        self.send((peer,), Ask(number, question))
        return answer

    def handles(self, message: Message) -> bool:
        return type(message.question if isinstance(message, Ask) else message) in self._handlers

    def receive(self, peer: str, message: Message) -> None:
        self._handlers[type(message)](peer, message)

    def link_down(self, peer: str) -> None:
        for number in [number for number, asked in self._asked.items() if asked.peer == peer]:
            self._give_up(number, f"{peer} can't be reached.")

    def _give_up(self, number: int, reason: str) -> None:
        asked = self._asked.pop(number)
        asked.timer.cancel()
        asked.answer.fail(Unavailable(reason))

    def _on_ask(self, peer: str, ask: Ask) -> None:
        def answer(error: SwarmError | None, value: object) -> None:
            failure = None if error is None else Failure.of(error)
            self._outbox.send((peer,), Answer(ask.number, failure, value), ask.waits_for)

        if type(ask.question) in _URGENT:
            self._scheduler.hurry()
        call(lambda: self._handlers[type(ask.question)](peer, ask.question), answer)

    def _on_answer(self, peer: str, answer: Answer) -> None:
        asked = self._asked.get(answer.number)
        if asked is None or asked.peer != peer:
            return
        if answer.failure:
            asked.answer.fail(answer.failure.error())
        else:
            asked.answer.resolve(checked(asked.decode, answer.body, "answer"))
        asked.timer.cancel()
        del self._asked[answer.number]
