"""Chooses between this machine and SSH."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from swarmctl.fleet.hosts.home import pinned_keys
from swarmctl.fleet.hosts.site import Site, Trust
from swarmctl.fleet.inventory.records import Inventory
from swarmctl.fleet.local.site import LocalSite


@asynccontextmanager
async def open_site(inventory: Inventory, trust: Trust | None = None) -> AsyncIterator[Site]:
    site: Site
    if inventory.is_local:
        site = LocalSite(inventory)
    else:
        from swarmctl.fleet.remote.site import RemoteSite

        site = RemoteSite(inventory, trust)
    try:
        yield site
    finally:
        await site.close()


def shared_connections(inventory: Inventory) -> AbstractAsyncContextManager[Mapping[str, str]]:
    """Commands that are started with these variables share one connection to each server."""
    if inventory.is_local:
        return nullcontext({})
    from swarmctl.fleet.remote.connection.sharing import lending

    return lending(pinned_keys())
