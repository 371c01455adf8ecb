"""The swarm's WireGuard interface. This is the only code that sees the private key, and it returns it to nobody."""

import json
import re

from swarmctl.fleet.machine.calls import CallFailed
from swarmctl.fleet.machine.facts import Interface, Peer, WireGuard
from swarmctl.fleet.remote.helper.layout import MESH_HEADER, Layout
from swarmctl.fleet.remote.helper.services import enable, is_enabled, show, why_failed
from swarmctl.fleet.remote.helper.system import read, run, write

_SECRET_LINE = re.compile(r"^.*(privatekey|presharedkey).*\n?", re.IGNORECASE | re.MULTILINE)
_KEY = re.compile(r"^\s*PrivateKey\s*=\s*([A-Za-z0-9+/]{43}=)", re.IGNORECASE | re.MULTILINE)
_WG_QUICK_LINE = re.compile(r"^(Address|MTU) = .*\n", re.MULTILINE)


def observe(layout: Layout) -> WireGuard:
    config, key = read(layout.mesh_config), _stored_key(layout)
    interface = _interface(layout)
    return WireGuard(
        config=None if config is None else _SECRET_LINE.sub("", config),
        key_is_kept=key is not None and not layout.mesh_config.stat().st_mode & 0o077,
        public_key=(key and run("wg", "pubkey", stdin=key, check=False).strip())
        or (interface.public_key if interface else None),
        enabled=is_enabled(layout.mesh_unit),
        interface=interface,
    )


def owner(layout: Layout) -> str | None:
    """The name under which this machine joined the swarm."""
    first_line = (read(layout.mesh_config) or "").partition("\n")[0]
    return first_line.removeprefix(MESH_HEADER) if first_line.startswith(MESH_HEADER) else None


def keep_key(layout: Layout, config: str, fresh: bool = False) -> str:
    """Write the config with this server's key, making one if need be or if `fresh`. Returns the public key."""
    live = run("wg", "show", layout.interface, "private-key", check=False).strip().removeprefix("(none)")
    key = (not fresh and (_stored_key(layout) or live)) or run("wg", "genkey").strip()
    layout.mesh_config.parent.mkdir(mode=0o700, exist_ok=True)
    # In the config itself: a key that is only set by PostUp is erased by `systemctl reload`.
    keyed = config.replace("[Interface]\n", f"[Interface]\nPrivateKey = {key}\n", 1)
    write(layout.mesh_config, keyed.encode(), (0, 0, 0o600))
    return run("wg", "pubkey", stdin=key).strip()


def configure(layout: Layout, config: str, restart: bool = False, fresh_key: bool = False) -> str:
    """Without `restart`, sessions with unchanged peers go on, but addresses, routes and the MTU stay as they are."""
    public_key = keep_key(layout, config, fresh_key)
    enable(layout.mesh_unit)
    if restart:
        stop(layout)
        try:
            run("systemctl", "start", layout.mesh_unit)
        except CallFailed:
            cause = why_failed(show(layout.mesh_unit)[layout.mesh_unit])
            raise CallFailed(f"WireGuard did not start: {cause}") from None
    else:
        settings = _WG_QUICK_LINE.sub("", read(layout.mesh_config) or "")
        run("wg", "syncconf", layout.interface, "/dev/stdin", stdin=settings)
    return public_key


def stop(layout: Layout) -> None:
    run("systemctl", "stop", layout.mesh_unit, check=False)
    run("ip", "link", "delete", "dev", layout.interface, check=False)  # if it was brought up by hand
    run("systemctl", "reset-failed", layout.mesh_unit, check=False)


def _stored_key(layout: Layout) -> str | None:
    found = _KEY.search(read(layout.mesh_config) or "")
    return found[1] if found else None


def _interface(layout: Layout) -> Interface | None:
    """As the kernel has it, whatever the unit says."""
    rows = [line.split("\t") for line in run("wg", "show", layout.interface, "dump", check=False).splitlines()]
    links = rows and json.loads(run("ip", "-json", "address", "show", "dev", layout.interface, check=False) or "[]")
    if not links:
        return None
    (_, public_key, port, *_), *peers = rows
    addresses = (address for address in links[0]["addr_info"] if address["family"] == "inet")
    return Interface(
        public_key=None if public_key == "(none)" else public_key,
        port=int(port),
        mtu=links[0]["mtu"],
        up="UP" in links[0]["flags"],
        addresses=[f"{address['local']}/{address['prefixlen']}" for address in addresses],
        peers=[
            Peer(
                public_key=key,
                has_preshared_key=preshared != "(none)",
                endpoint=None if endpoint == "(none)" else endpoint,
                allowed=allowed,
                handshake=int(handshake) or None,
                received_bytes=int(received),
                sent_bytes=int(sent),
                keepalive=0 if keepalive == "off" else int(keepalive),
            )
            for key, preshared, endpoint, allowed, handshake, received, sent, keepalive in peers
        ],
    )
