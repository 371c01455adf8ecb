"""The entry point: turns whatever ends a command into a message and an exit status."""

import atexit
import gc
import os
import signal
import sys
from typing import Annotated

import typer

from swarmctl.cli.terminal import interrupts
from swarmctl.cli.terminal.exits import BAD_INPUT, FAILED
from swarmctl.cli.tree import HELP_SETTINGS, CommandGroup
from swarmctl.model.errors import InvalidInput, SwarmError
from swarmctl.model.release import VERSION

EXAMPLES = """\
swarmctl up                    # with no inventory: 6 agents on this machine
swarmctl incr tasks/done
swarmctl inspect key tasks/done
swarmctl status -i prod.yaml --json"""

app = typer.Typer(name="swarmctl", cls=CommandGroup, rich_markup_mode=None, context_settings=HELP_SETTINGS)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"swarmctl {VERSION}")
        raise typer.Exit


@app.callback(invoke_without_command=True, epilog=EXAMPLES)
def swarmctl(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Leaderless shared state for a swarm of agents.

    Every command takes -i INVENTORY and --json after its name. Exit status: 0 fine; 1 failed; 2 bad usage or input;
    3 done, but something is pending, stuck or unreachable.
    """
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> None:
    # Imports make no garbage, yet the collector would scan them again and again, and once more on the way out.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    interrupts.install()
    for stream in (sys.stdout, sys.stderr):
        # Only a terminal shows text in the locale's encoding, which may lack a key's characters. Files are UTF-8.
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    try:
        try:
            typer.main.get_command(app).main(prog_name="swarmctl")
        finally:
            sys.stdout.flush()
    except (interrupts.Interrupted, BrokenPipeError) as stop:
        # If the reader has gone, Python would complain again when it flushes stdout on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + (stop.signal_number if isinstance(stop, interrupts.Interrupted) else signal.SIGPIPE))
    except (SwarmError, OSError) as error:
        from swarmctl.cli.terminal import output

        output.error(str(error))
        sys.exit(BAD_INPUT if isinstance(error, InvalidInput) else FAILED)
