"""The options that mean the same on every command."""

from pathlib import Path
from typing import Annotated

import typer

from swarmctl.cli.terminal.completion import complete_agents_and_servers
from swarmctl.model.encoding.text import unspelt


def as_key(typed: str | None) -> str | None:
    """The callback for whatever takes a key, so that one can be given as it was printed."""
    return typed and unspelt(typed)


KeyArgument = Annotated[str, typer.Argument(metavar="KEY", callback=as_key, help="The key.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace FILE, once the new one is complete.")]
InventoryOption = Annotated[
    Path | None,
    typer.Option(
        "--inventory",
        "-i",
        metavar="FILE",
        help="The inventory. Default: $SWARMCTL_INVENTORY, ./swarm.yaml, or the built-in local swarm.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object, for scripts.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Go ahead without asking.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Show what would be done, and change nothing.")]
AgentOption = Annotated[
    str | None,
    typer.Option(
        "--agent",
        metavar="NAME",
        autocompletion=complete_agents_and_servers,
        help="Act as this agent, or as the first on this server. Default: the first that answers.",
    ),
]
