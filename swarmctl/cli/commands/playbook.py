"""`swarmctl run`."""

import json
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated

import typer

from swarmctl.cli.options import InventoryOption, JsonOption
from swarmctl.cli.terminal import interrupts, output
from swarmctl.cli.terminal.completion import complete_playbooks
from swarmctl.cli.terminal.exits import FAILED
from swarmctl.cli.terminal.running import run
from swarmctl.cli.terminal.wording import command, count, duration, safe
from swarmctl.cli.tree import check_command
from swarmctl.fleet.inventory import load_inventory
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput
from swarmctl.ops.playbook.bundled import bundled_playbooks, find_playbook
from swarmctl.ops.playbook.reader import read_playbook
from swarmctl.ops.playbook.records import Playbook, Step
from swarmctl.ops.playbook.runner import PlaybookRun, Runner, StepOutcome


def run_playbook(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[PLAYBOOK]",
            autocompletion=complete_playbooks,
            help="A YAML file, or the name of a bundled playbook. Without one, they are listed.",
        ),
    ] = None,
    variables: Annotated[
        list[str] | None, typer.Option("--var", metavar="NAME=VALUE", help="Set one of its variables. May be repeated.")
    ] = None,
    only_cleanup: Annotated[bool, typer.Option("--cleanup", help="Run only its clean-up.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check it and print its commands, running none.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Pass --yes to each step that would ask.")] = False,
    accept_host_keys: Annotated[
        bool, typer.Option("--accept-host-keys", help="Pass --accept-host-keys to each step that takes it.")
    ] = False,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """It is checked whole before the first step, and stops at the first step that fails. Its clean-up always runs.

    Examples:
        swarmctl run
        swarmctl run rolling-restart --dry-run
        swarmctl run nightly --var folder=/var/backups
        swarmctl run ./migrate.yaml --yes
    """
    if name is None:
        _list_bundled(as_json)
        return
    swarm = load_inventory(inventory)
    flags = ["--yes"] * yes + ["--accept-host-keys"] * accept_host_keys
    playbook = read_playbook(find_playbook(name), swarm, dict(map(_assignment, variables or [])), _check_step, flags)
    if only_cleanup:
        playbook = replace(playbook, steps=())
    result = PlaybookRun([], [])
    if not dry_run:
        runner = Runner(swarm, _Narrator(playbook), (sys.stderr if as_json else sys.stdout).fileno())
        if playbook.cleanup:
            interrupts.lift_deadline()
        result = run(runner.run(playbook))

    if as_json:
        output.print_json(_fields(playbook, result, dry_run))
    elif dry_run:
        _show_plan(playbook)
    elif not result.failures:
        passed = result.steps + result.cleanup
        output.say(f"Done: {count(len(passed), 'step')} in {duration(sum(o.seconds for o in passed))}.", "bold green")
    for failure in result.failures:
        where = f"{playbook.path}, line {failure.step.line}"
        output.error(f"{where}: {_place(playbook, failure.step)} ({failure.step.name}) failed: {failure.problem}.")
    if result.failures:
        raise typer.Exit(FAILED)


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InvalidInput(f"--var takes NAME=VALUE, not {text!r}.")
    return name, value


def _check_step(words: Sequence[str]) -> Collection[str]:
    if words and words[0] == "run":
        raise InvalidInput("a playbook can't run another playbook. Copy its steps here.")
    return check_command(words)


def _place(playbook: Playbook, step: Step) -> str:
    part, steps = ("step", playbook.steps) if any(s is step for s in playbook.steps) else ("clean-up", playbook.cleanup)
    return f"{part} {[s is step for s in steps].index(True) + 1} of {len(steps)}"


def _command_line(step: Step) -> str:
    conditions = [f"{path} is {json.dumps(value, ensure_ascii=False)}" for path, value in step.expect.items()]
    if step.exits != (0,) and not step.expect:
        conditions.append(f"it exits with {' or '.join(map(str, step.exits))}")
    remark = " and ".join(conditions)
    if step.wait_seconds:
        remark = f"for up to {duration(step.wait_seconds)}, until {remark or 'it succeeds'}"
    elif remark:
        remark = f"passes if {remark}"
    return command(*step.words) + (f"  # {safe(remark)}" if remark else "")


@frozen
class _Narrator:
    playbook: Playbook

    def starting(self, step: Step) -> None:
        output.note(f"[{_place(self.playbook, step)}] {safe(step.name)}", "bold")
        output.console(stderr=True).print(f"$ {_command_line(step)}", style="dim", soft_wrap=True)

    def finished(self, outcome: StepOutcome) -> None:
        output.note(outcome.printed)  # It ends with a newline or is empty, so a blank line follows each step.

    def interrupted(self) -> None:
        if self.playbook.cleanup:
            output.warn("Interrupted. The clean-up comes first. Ctrl-C again abandons it, and --cleanup runs it later.")


def _list_bundled(as_json: bool) -> None:
    playbooks = bundled_playbooks()
    if as_json:
        output.print_json({"playbooks": playbooks})
    else:
        output.show(output.table(["playbook", "what it does"], [(one.name, one.description) for one in playbooks]))


def _show_plan(playbook: Playbook) -> None:
    """Valid shell, to be pasted in part or whole."""
    print(f"# {safe(str(playbook.path))}")
    if playbook.description:
        print(f"# {safe(playbook.description)}")
    for name, value in playbook.variables.items():
        print(f"# {name} = {safe(value)}")
    for step in (*playbook.steps, *playbook.cleanup):
        print(f"\n# {_place(playbook, step)}: {safe(step.name)}\n{_command_line(step)}")


def _fields(playbook: Playbook, result: PlaybookRun, dry_run: bool) -> dict[str, object]:
    def listed(steps: Sequence[Step], outcomes: list[StepOutcome]) -> list[dict[str, object]]:
        return [
            {
                "name": outcome.step.name,
                "line": outcome.step.line,
                "command": outcome.step.words,
                "state": "not-run" if number >= len(outcomes) else "failed" if outcome.problem else "passed",
                "problem": outcome.problem,
                "exit_status": outcome.exit_status,
                "elapsed_seconds": outcome.seconds,
            }
            for number, outcome in enumerate([*outcomes, *map(StepOutcome, steps[len(outcomes) :])])
        ]

    return {
        "playbook": playbook.path,
        "passed": not result.failures,
        "dry_run": dry_run,
        "variables": playbook.variables,
        "steps": listed(playbook.steps, result.steps),
        "cleanup": listed(playbook.cleanup, result.cleanup),
    }
