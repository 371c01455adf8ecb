"""What systemd is told of an agent. All that confines it is here.

A unit outlasts a release, and runs whichever is active. So the hooks' module names and arguments, and the fields of a
`ProcessSpec`, must stay readable by the release that a rollout may go back to.
"""

from swarmctl.fleet.remote.helper.layout import RUN_MODULE, Layout
from swarmctl.fleet.supervisor.launch import AgentLaunch, Launch
from swarmctl.model.swarm.removal import REMOVED_MARK

_HOOKS = "swarmctl.fleet.supervisor.confined"
_CHOSEN, _MOUNTED = "current", "build"
SHORTEST_GRACE = 5.0
"""The same timeout applies to the hook that records an agent's end."""

SLICE = """\
# Written by swarmctl, which undoes edits. Put your own settings in a drop-in: systemctl edit {layout.agents_slice}
[Unit]
Description=swarmctl agents of {layout.swarm}, together

[Slice]
# What is left is the replicas' and the system's.
MemoryMax=90%
TasksMax=75%
CPUWeight=50
IOWeight=50
"""

# Agents are the user's programs, and may need devices, the network, a JIT and a browser's own sandbox.
_CONFINEMENT = """\
User={user}
Slice={layout.agents_slice}
WorkingDirectory={layout.current}
Environment=LANG=C.UTF-8
LimitNOFILE=65536
LimitCORE=0
OOMScoreAdjust=500
# All of it goes at once. Told to stop for a child that was killed, it might exit with 0, and pass for finished.
OOMPolicy=kill
NoNewPrivileges=yes
CapabilityBoundingSet=
RestrictSUIDSGID=yes
RestrictRealtime=yes
ProtectSystem=strict
ReadOnlyPaths=/run
# Through the bus, any user can have a service manager started for it, outside this unit.
InaccessiblePaths=-/run/dbus
ProtectHome=read-only
ProtectProc=invisible
ProtectControlGroups=yes
ProtectKernelTunables=yes
PrivateIPC=yes
TemporaryFileSystem={layout.data.parent}:ro /dev/shm:mode=1777
BindPaths=-{folder}/tmp:/tmp -{folder}/tmp:/var/tmp
# GPUs and network cards need memory to be pinned.
LimitMEMLOCK=infinity
# With this or fallocate, a program could take a whole disk between two looks of the disk guard.
SystemCallFilter=~io_uring_setup
SystemCallErrorNumber=EOPNOTSUPP
"""

_AGENT = """\
# Written by swarmctl, which undoes edits. Put your own settings in {drop_ins}.d/
[Unit]
Description=swarmctl agent {agent.name} of {layout.swarm}
ConditionPathExists=!{layout.data}/{removed}
# Or the boot would not be over while an agent waits for its replica.
DefaultDependencies=no
Wants=network-online.target {layout.gpus_unit}
After=basic.target network-online.target {layout.gpus_unit} {layout.agents_unit} {replica_unit}
Conflicts=shutdown.target
Before=shutdown.target
StartLimitIntervalSec=0

[Install]
WantedBy=multi-user.target

[Service]
Type=notify
StandardInput=file:{spec}
StandardOutput=journal
StandardError=journal
SyslogIdentifier={agent.name}
# Far above our own limit, which keeps the end of a flood.
LogRateLimitIntervalSec=30
LogRateLimitBurst=200000
Environment=SWARMCTL_SOCKET={socket}
EnvironmentFile=-{history}/environment
ExecStart={python} {hooks}.start {builds}/{chosen} {folder}/work
ExecStartPost=+/bin/sh -c 'mkdir -p {history} && echo $$MAINPID > {history}/pid'
# A release that is gone back to may lack this hook.
ExecStop=-+{python} {hooks}.stop {spec} {agent.group.drain:g}
ExecStopPost=+{python} {hooks}.history {history} %n {spec} {grace:g}
# The hooks ask for more time than the grace.
NotifyAccess=exec
Restart=always
RestartPreventExitStatus=0
RestartSec=200ms
TimeoutStartSec=infinity
TimeoutStopSec={grace:g}
IgnoreSIGPIPE=no
UMask=0077
# If one is missing, the hooks must still run, to say so.
BindReadOnlyPaths=-{folder}/builds:{builds} -{folder}/builds/{chosen}:{layout.folders.agents}/{mounted}
BindPaths=-{folder}/work -{folder}/home
# While a replica restarts, its port is free.
SocketBindDeny=tcp:{ports}
{confinement}
"""


def render_agent_units(layout: Layout, launch: Launch) -> dict[str, str]:
    """By agent. Names of swarms, servers, groups and builds hold nothing that needs quoting."""
    ports = sorted(binding.port for binding in launch.bindings.values())
    units = {}
    for name, agent in launch.agents.items():
        units[name] = _AGENT.format(
            layout=layout,
            agent=agent,
            drop_ins=layout.agent_unit(""),
            removed=REMOVED_MARK,
            replica_unit=layout.replica_unit(launch.bindings[name].replica),
            socket=layout.folders.socket(launch.bindings[name].replica),
            python=" ".join(RUN_MODULE),
            hooks=_HOOKS,
            spec=layout.folders.specs / name,
            builds=layout.folders.builds,
            chosen=_CHOSEN,
            mounted=_MOUNTED,
            folder=layout.folders.private_folders / name,
            history=layout.folders.histories / name,
            grace=max(agent.group.grace, SHORTEST_GRACE),
            ports=f"{ports[0]}-{ports[-1]}",
            confinement="\n".join(confinement(layout, agent)),
        )
    return units


def build_links(layout: Layout, agent: AgentLaunch) -> dict[str, str]:
    """What the agent has in place of the folder of all builds. With these, a new build changes no unit.

    On the server, the first leads to its build, which the unit mounts at a fixed place. For the agent, the second leads
    there from the build's own path, which `setup` may have written into its files.
    """
    return {_CHOSEN: str(layout.folders.builds / agent.group.build), agent.group.build: f"../{_MOUNTED}"}


def confinement(layout: Layout, agent: AgentLaunch) -> list[str]:
    """Also of `exec` and of `setup`. `limits` are for agents, not for compilers."""
    folder, limits = layout.folders.private_folders / agent.name, agent.group.limits
    lines = _CONFINEMENT.format(layout=layout, user=layout.agent_user(agent.name), folder=folder).splitlines()
    if agent.binding:
        lines += [f"MemoryMax={limits.memory}", "MemorySwapMax=0"] if limits.memory else []
        lines += [f"CPUQuota={round(limits.cpu * 100)}%"] if limits.cpu else []
        lines += [f"TasksMax={limits.tasks}"] if limits.tasks else []
    else:  # an agent brings a finer filter, which NCCL can live with
        lines.append("SystemCallFilter=~fallocate")
    return lines
