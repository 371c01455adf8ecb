"""The files with which a Prometheus server scrapes the replicas, and alerts on them."""

from pathlib import Path

import yaml

from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput
from swarmctl.model.swarm.config import SwarmConfig
from swarmctl.ops.new_file import new_file
from swarmctl.ops.targets import roll_call
from swarmctl.protocol.wire.handshake import http_token
from swarmctl.replica.metrics import SCRAPER

BUNDLED = Path(__file__).parent


@frozen
class PrometheusFiles:
    files: list[Path]
    targets: int


async def write_prometheus_files(swarm: SwarmAccess, folder: Path) -> PrometheusFiles:
    """Those that follow the swarm are written anew. Those that a user may edit are kept."""
    secret = (await swarm.endpoint(next(iter((await roll_call(swarm)).answers)))).secret
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidInput(f"Can't make the folder {folder}: {error.strerror}.") from None
    texts = {path.name: path.read_text() for path in sorted(BUNDLED.glob("*.yml")) if not (folder / path.name).exists()}
    texts |= {"swarmctl-targets.yml": _targets(swarm.config), "swarmctl-token": http_token(secret, SCRAPER)}
    for name, text in texts.items():
        with new_file(folder / name, overwrite=True) as file:
            file.write(text.encode())
        if name.endswith(".yml"):
            (folder / name).chmod(0o644)
    return PrometheusFiles([folder / name for name in texts], len(swarm.config.members))


def _targets(config: SwarmConfig) -> str:
    targets = [
        {"targets": [each.address], "labels": {"swarm": config.name, "server": each.server, "replica": each.name}}
        for each in config.members
    ]
    return yaml.safe_dump(targets, sort_keys=False)
