"""Follows a playbook. Each step is a swarmctl process of its own, and behaves just as it would if typed."""

import asyncio
import json
import os
import sys
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import field, replace
from typing import Protocol

from swarmctl.fleet.access.sites import shared_connections
from swarmctl.fleet.inventory.durations import format_duration
from swarmctl.fleet.inventory.records import Inventory
from swarmctl.model.encoding.frozen import frozen
from swarmctl.ops.playbook.records import Playbook, Step

RETRY_SECONDS = 0.5
STOP_SECONDS = 2.0
"""What an interrupted step gets to end in, as any command does."""
BAD_INPUT = 2


@frozen
class StepOutcome:
    step: Step
    problem: str | None = None
    """None if the step passed."""
    exit_status: int | None = None
    seconds: float = 0.0
    printed: str = ""
    """The output of a step that was checked or repeated. Other steps print as they go."""


@frozen
class PlaybookRun:
    steps: list[StepOutcome]
    """Up to the first that failed."""
    cleanup: list[StepOutcome]

    @property
    def failures(self) -> list[StepOutcome]:
        return [outcome for outcome in self.steps + self.cleanup if outcome.problem]


class Audience(Protocol):
    def starting(self, step: Step) -> None: ...
    def finished(self, outcome: StepOutcome) -> None: ...
    def interrupted(self) -> None: ...


@frozen
class Runner:
    inventory: Inventory
    audience: Audience
    stdout: int
    """The file descriptor that steps print to."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """Added to the steps' environment."""

    async def run(self, playbook: Playbook) -> PlaybookRun:
        named = {"SWARMCTL_INVENTORY": str(self.inventory.path)} if self.inventory.path else {}
        async with shared_connections(self.inventory) as shared:
            return await replace(self, variables={**named, **shared})._follow(playbook)

    async def _follow(self, playbook: Playbook) -> PlaybookRun:
        outcomes: list[StepOutcome] = []
        try:
            for step in playbook.steps:
                outcomes.append(await self._step(step))
                if outcomes[-1].problem:
                    break
        except asyncio.CancelledError:
            self.audience.interrupted()
            raise
        finally:
            cleanup = await self._clean_up(playbook)
        return PlaybookRun(outcomes, cleanup)

    async def _clean_up(self, playbook: Playbook) -> list[StepOutcome]:
        """Every step of it, whether or not the one before passed, and even if Ctrl-C comes meanwhile."""
        outcomes = []
        for step in playbook.cleanup:
            running = asyncio.create_task(self._step(step, sheltered=True))
            try:
                await asyncio.wait([running])
            except asyncio.CancelledError:
                self.audience.interrupted()
            outcomes.append(await running)
        return outcomes

    async def _step(self, step: Step, sheltered: bool = False) -> StepOutcome:
        self.audience.starting(step)
        started = time.monotonic()
        status, printed = None, ""
        problem: str | None = "the command did not finish"
        try:
            async with asyncio.timeout(step.wait_seconds):
                while True:
                    status, stdout, stderr = await self._command(step, sheltered)
                    problem, hopeless = _judge(step, status, stdout)
                    printed = stderr if step.expect else stdout + stderr
                    if problem is None or hopeless or step.wait_seconds is None:
                        break
                    await asyncio.sleep(RETRY_SECONDS)
        except TimeoutError:
            problem = f"after {format_duration(step.wait_seconds or 0)} of waiting, {problem}"
        outcome = StepOutcome(step, problem, status, time.monotonic() - started, printed)
        self.audience.finished(outcome)
        return outcome

    async def _command(self, step: Step, sheltered: bool) -> tuple[int, str, str]:
        captured = bool(step.expect or step.wait_seconds)
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "swarmctl", *step.words),
            env={**os.environ, **self.variables},
            stdin=DEVNULL if captured else None,  # Nobody would see its question.
            stdout=PIPE if captured else self.stdout,
            stderr=PIPE if captured else None,
            start_new_session=sheltered,  # The terminal sends Ctrl-C to all of our process group.
        )
        try:
            stdout, stderr = await process.communicate()
        finally:
            await _stop(process)
        return await process.wait(), (stdout or b"").decode(errors="replace"), (stderr or b"").decode(errors="replace")


async def _stop(process: Process) -> None:
    for send in (process.terminate, process.kill):
        if process.returncode is None:
            with suppress(ProcessLookupError, TimeoutError):
                send()
                await asyncio.wait_for(process.wait(), STOP_SECONDS)


def _judge(step: Step, status: int, stdout: str) -> tuple[str | None, bool]:
    """What is wrong, if anything, and whether waiting is pointless."""
    if status not in step.exits:
        return f"the exit status was {status}", status == BAD_INPUT
    if not step.expect:
        return None, False
    try:
        result = json.loads(stdout)
    except ValueError:
        return "the command printed no JSON object to check", False
    for path, expected in step.expect.items():
        if (first := path.split(".")[0]) not in result:
            return f"its JSON has no field {first!r}, only {', '.join(result)}", True
        found = _at(result, path)
        if found != expected or isinstance(found, bool) != isinstance(expected, bool):
            return f"{path} was {json.dumps(found)[:200]}, not {json.dumps(expected)}", False
    return None, False


def _at(value: object, path: str) -> object:
    """None if there is nothing there, as in jq."""
    for part in path.split("."):
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(part) if isinstance(value, dict) else None
    return value
