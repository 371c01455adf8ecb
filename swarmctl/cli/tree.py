"""Turns the catalog into typer commands, importing a command's module only when it is used."""

import importlib
import inspect
import re
import signal
import textwrap
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import typer
from typer._click import Command as ClickCommand
from typer._click import Context, HelpFormatter
from typer.core import TyperCommand, TyperGroup

from swarmctl.cli.catalog import ENTRIES, GROUPS, SECTIONS, CatalogEntry
from swarmctl.cli.terminal.interrupts import Interrupted
from swarmctl.model.errors import InvalidInput

HELP_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
NEGATIVE_NUMBER = re.compile(r"-[0-9][0-9.eE+-]*")


class SwarmCommand(TyperCommand):
    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        # "-5" is a number. Letting every unknown option through would store a misspelt "--jsno" as a value.
        known = {name for option in self.get_params(ctx) for name in (*option.opts, *option.secondary_opts)}
        unknown = [word for word in args if word.startswith("-") and word.partition("=")[0] not in {"-", *known}]
        if unknown and all(map(NEGATIVE_NUMBER.fullmatch, unknown)):
            ctx.ignore_unknown_options = True
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Context) -> list[str]:
        """Each metavar as it was written, without the brackets that typer adds."""
        return ["[OPTIONS]", *(str(p.metavar) for p in self.params if p.param_type_name == "argument")]

    def format_epilog(self, ctx: Context, formatter: HelpFormatter) -> None:
        _write_examples(self.epilog, formatter)


class CommandGroup(TyperGroup):
    """`swarmctl` itself, or one of its groups, such as `inspect`."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        prefix = f"{self.name} " if self.name in GROUPS else ""
        for section, entries in SECTIONS.items():
            for entry in entries:
                if entry.name.startswith(prefix):
                    word, _, rest = entry.name.removeprefix(prefix).partition(" ")
                    summary = GROUPS[word] if rest else entry.summary
                    # Enough for listing, completion and "did you mean". `resolve_command` loads the real one.
                    self.commands[word] = TyperCommand(word, help=summary, rich_help_panel=section)
        self._prefix = prefix

    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        if args and args[0].partition("=")[0] in ("-i", "--inventory", "--json") and not ctx.resilient_parsing:
            ctx.fail(
                f"{args[0].partition('=')[0]} goes after the command's name, as in `swarmctl status -i FILE --json`."
            )
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            # Typer would turn it into exit status 1, which means that the command failed.
            raise Interrupted(signal.SIGPIPE) from None

    def resolve_command(self, ctx: Context, args: list[str]) -> tuple[str | None, ClickCommand | None, list[str]]:
        if args[0] in self.commands:
            self.commands[args[0]] = load(self._prefix + args[0])
        elif self._prefix and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. After `{self.name}` comes one of: {', '.join(self.commands)}.")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: Context, formatter: HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        width = max(map(len, self.commands))
        for word, command in self.commands.items():
            section = "Commands" if self._prefix else getattr(command, "rich_help_panel", "Commands")
            sections.setdefault(section, []).append((word.ljust(width), command.help or ""))
        for section, rows in sections.items():
            with formatter.section(section):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: Context, formatter: HelpFormatter) -> None:
        _write_examples(self.epilog, formatter)


@cache
def load(name: str) -> ClickCommand:
    """The command or group with this full name."""
    if name in GROUPS:
        return CommandGroup(name=name, help=GROUPS[name], no_args_is_help=True, rich_markup_mode=None)
    entry = ENTRIES[name]
    function = _function(entry)
    details, _, examples = (inspect.getdoc(function) or "").partition("Examples:\n")
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(
        name.split()[-1],
        cls=SwarmCommand,
        help=f"{entry.summary}\n\n{details}".strip(),
        epilog=textwrap.dedent(examples),
    )(function)
    return typer.main.get_command(app)


def check_command(words: Sequence[str]) -> set[str]:
    """Parse a command line without running it, and return the options that its command takes."""
    from swarmctl.fleet.inventory.spelling import suggest

    length = 2 if words and words[0] in GROUPS else 1
    name = " ".join(words[:length])
    if name not in ENTRIES:
        raise InvalidInput(f"swarmctl has no command {name[:40]!r}. {suggest(name, ENTRIES)}")
    command = load(name)
    try:
        command.make_context(name, list(words[length:]), help_option_names=[]).close()
    except typer.TyperException as error:
        raise InvalidInput(f"`swarmctl {name}`: {error.format_message()}") from None
    return {option for parameter in command.params for option in parameter.opts}


def _function(entry: CatalogEntry) -> Callable[..., None]:
    module, _, name = entry.target.partition(":")
    function: Callable[..., None] = getattr(importlib.import_module(f"swarmctl.cli.commands.{module}"), name)
    return function


def _write_examples(examples: str | None, formatter: HelpFormatter) -> None:
    """Unwrapped, so that they can be pasted."""
    if examples:
        with formatter.section("Examples"):
            formatter.write(textwrap.indent(examples, "  ") + "\n")
