"""Asking whether to trust a server's SSH host key."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from swarmctl.cli.terminal import output
from swarmctl.fleet.hosts.site import Trust

AcceptHostKeysOption = Annotated[
    bool, typer.Option("--accept-host-keys", help="Pin unknown SSH host keys without asking.")
]


def asking_for_trust(accept: bool, make_room: Callable[[], None] = lambda: None) -> Trust:
    """With nobody to ask, the key is refused, and the error that follows shows it."""

    def trust(host_key: str) -> bool:
        if not accept and not sys.stdin.isatty():
            return False
        make_room()
        output.note(f"{'Pinning' if accept else 'Unknown'} host key of {host_key}")
        output.confirm("Trust it from now on?", accept)
        return True

    return trust
