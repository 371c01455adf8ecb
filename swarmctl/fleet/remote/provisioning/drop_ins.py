"""What a swarm adds to the configuration of a server's other software."""

from swarmctl.fleet.remote.helper.layout import Layout

_HEADER = "# Written by swarmctl, which undoes edits.\n"

_MESH = """\
# As packaged, this unit stays active when its interface is gone, as it is once wireguard-go dies.
[Unit]
StartLimitIntervalSec=0

[Service]
Type=notify
NotifyAccess=all
RemainAfterExit=no
ExecStart=
ExecStart=/bin/sh -ec 'wg-quick up %i; systemd-notify --ready; \
while ip link show dev %i >/dev/null; do sleep 2; done'
Restart=always
RestartSec=1
"""

_NEEDRESTART = """\
# After an upgrade it would restart every replica and agent at once. `swarmctl restart` goes a server at a time.
$nrconf{{override_rc}}{{qr(^(swarmctl-{layout.swarm}[-.\\@]|wg-quick\\@{layout.interface}\\.))}} = 0;
"""


def render_drop_ins(layout: Layout) -> dict[str, str]:
    return {
        str(layout.mesh_drop_in): _HEADER + _MESH,
        str(layout.needrestart_rule): _HEADER + _NEEDRESTART.format(layout=layout),
    }
