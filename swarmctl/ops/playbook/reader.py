"""Reads a playbook whole, so that a mistake in its last step is found before its first one runs."""

import json
import re
import secrets
import shlex
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from swarmctl.fleet.inventory import Inventory
from swarmctl.fleet.inventory.document import Field, read_document
from swarmctl.fleet.inventory.spelling import suggest
from swarmctl.model.errors import InvalidInput
from swarmctl.ops.playbook.records import Playbook, Step

MAX_STEPS = 1000
MAX_TEXT = 64 * 1024
"""Of one word or value, once its variables are filled in."""

CommandCheck = Callable[[Sequence[str]], Collection[str]]
"""Raises InvalidInput unless the words are a whole swarmctl command, and returns the options that it takes."""

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
_REFERENCE = re.compile(r"\$(\$?)\{([^{}]*)\}")
_SHELL_SYNTAX = re.compile(r"\|\|?|&&?|;|[12]?>.*|<.*")


def read_playbook(
    path: Path, inventory: Inventory, given: Mapping[str, str], check: CommandCheck, flags: Sequence[str] = ()
) -> Playbook:
    """Each of `flags` goes to every command that takes it."""
    fields = read_document(path, "playbook").fields("description", "vars", "cleanup", required=("steps",))
    now = time.gmtime()
    built_in = {"swarm": inventory.name, "date": time.strftime("%Y-%m-%d", now), "time": time.strftime("%H%M%S", now)}
    variables = _variables(fields.get("vars"), given, built_in)
    reader = _StepReader([server.name for server in inventory.servers], check, flags)
    steps = reader.steps(fields["steps"], built_in | variables)
    if not steps:
        raise fields["steps"].refuse("there are no steps. Add one, such as `- run: status`.")
    cleanup = reader.steps(fields["cleanup"], built_in | variables) if "cleanup" in fields else []
    description = fields["description"].text().strip() if "description" in fields else ""
    return Playbook(path, description, variables, tuple(steps), tuple(cleanup))


def _variables(declared: Field | None, given: Mapping[str, str], built_in: dict[str, str]) -> dict[str, str]:
    defaults = declared.entries() if declared else {}
    for name in given.keys() - defaults.keys():
        advice = suggest(name, defaults) if defaults else "It has none."
        raise InvalidInput(f"The playbook has no variable {name!r}. {advice}")
    values: dict[str, str] = {}
    for name, default in defaults.items():
        if name in built_in:
            raise default.refuse(f"${{{name}}} is built in. Give this variable another name.")
        if not _NAME.fullmatch(name):
            raise default.refuse(f"{name[:40]!r} can't name a variable. Use letters, digits, - and _.")
        if name not in given and default.is_empty:
            raise default.refuse(f"{name} has no default. Give it with --var {name}=VALUE.")
        values[name] = given[name] if name in given else _fill(default.text(), built_in | values, default)
    return values


def _fill(text: str, variables: Mapping[str, str], field: Field) -> str:
    length = len(text)

    def value(reference: re.Match[str]) -> str:
        nonlocal length
        escaped, name = reference[1], reference[2].strip()
        if escaped:
            return reference[0][1:]
        if name not in variables:
            advice = "It is set inside `for_each: servers`." if name == "server" else suggest(name, variables)
            raise field.refuse(f"there is no variable {name[:40]!r}. {advice}")
        if (length := length + len(variables[name])) > MAX_TEXT:
            raise field.refuse(f"{field.name} grows past {MAX_TEXT // 1024} KiB. Pass large values with --file.")
        return variables[name]

    return _REFERENCE.sub(value, text)


@dataclass
class _StepReader:
    servers: list[str]
    check: CommandCheck
    flags: Sequence[str]
    read: int = 0

    def steps(self, listing: Field, variables: Mapping[str, str], looping: bool = False) -> list[Step]:
        steps: list[Step] = []
        for item in listing.items():
            if item.is_text:
                raise item.refuse("a step needs `run:` before its command, as in `- run: status`.")
            if "for_each" not in item.entries():
                steps.append(self._step(item, variables))
            elif looping:
                raise item.refuse("a loop can't hold another loop.")
            else:
                loop = item.fields(required=("for_each", "steps"))
                loop["for_each"].choice("servers")
                for server in self.servers:
                    steps += self.steps(loop["steps"], {**variables, "server": server}, looping=True)
        return steps

    def _step(self, item: Field, variables: Mapping[str, str]) -> Step:
        self.read += 1
        if self.read > MAX_STEPS:
            raise item.refuse(f"the playbook has over {MAX_STEPS} steps. Split it.")
        fields = item.fields("name", "expect", "wait", "exit", required=("run",))
        words = _words(fields["run"], variables)
        try:
            options = self.check(words)
        except InvalidInput as error:
            raise fields["run"].refuse(str(error)) from None
        name = _fill(fields["name"].text().strip(), variables, fields["name"]) if "name" in fields else " ".join(words)
        expected = fields["expect"].entries() if "expect" in fields else {}
        # A pending write fails its step, and would take effect again at every repeat.
        once = f"--op-id=playbook-{secrets.token_hex(8)}"
        for flag in (*self.flags, *["--json"] * bool(expected), *[once] * ("wait" in fields)):
            option = flag.partition("=")[0]
            if option in options and option not in (word.partition("=")[0] for word in words):
                words.insert(words.index("--") if "--" in words else len(words), flag)
        return Step(
            name=name,
            line=item.line,
            words=tuple(words),
            exits=_exits(fields["exit"]) if "exit" in fields else (0, 3) if expected else (0,),
            expect={path: _expected(field, variables) for path, field in expected.items()},
            wait_seconds=fields["wait"].duration(1, 86400) if "wait" in fields else None,
        )


def _words(run: Field, variables: Mapping[str, str]) -> list[str]:
    """Split first and fill in afterwards, so that a value is one argument whatever it holds."""
    if run.is_list:
        typed = list(run.texts())
    else:
        text = re.sub(r"\$\{\s*([\w-]+)\s*\}", r"${\1}", run.text()).replace("\\\n", " ").strip()
        if template := re.search(r"\{\{\s*([\w-]+)\s*\}\}", text):
            raise run.refuse(f"write ${{{template[1]}}} in place of {template[0]}.")
        try:
            typed = shlex.split(text)
        except ValueError as error:
            raise run.refuse(f"the command's quotes don't match ({str(error).lower()}).") from None
        unquoted = re.sub(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.""", "_", text)
        if "\n" in unquoted:
            raise run.refuse("a step is one command. Give each line a step, or end a line that goes on with \\.")
        if operator := next(filter(_SHELL_SYNTAX.fullmatch, unquoted.split()), None):
            raise run.refuse(f"a step is one swarmctl command, and no shell reads it: remove or quote {operator!r}.")
    words = []
    for word in typed[1:] if typed[:1] == ["swarmctl"] else typed:
        filled = _fill(word, variables, run)
        if re.match(r"-[^0-9]", filled) and not word.startswith("-") and "--" not in words:
            raise run.refuse(f"{word} is {filled[:40]!r}, which would be read as an option. Put -- before it.")
        words.append(filled)
    return words


def _exits(field: Field) -> tuple[int, ...]:
    statuses = tuple(item.integer(0, 3) for item in (field.items() if field.is_list else [field]))
    if not statuses:
        raise field.refuse(f"{field.name} lists no exit status, so the step could never pass.")
    return statuses


def _expected(field: Field, variables: Mapping[str, str]) -> object:
    if field.is_list:
        return [_scalar(item, variables) for item in field.items()]
    if not field.is_text:
        raise field.refuse(f"{field.name} must be a value or a list. Reach into an object with dots: value.model.")
    return _scalar(field, variables)


def _scalar(field: Field, variables: Mapping[str, str]) -> object:
    """Quotes make a string, as in YAML; anything else is read as `put` reads a value."""
    if field.is_empty:
        return None
    text = _fill(field.text(), variables, field)
    if getattr(field.node, "style", None):
        return text
    try:
        return json.loads(text.lower() if text in ("True", "TRUE", "False", "FALSE") else text, parse_constant=str)
    except (ValueError, RecursionError):
        return text
