"""The helper's loop: a thread for each call, until the operator hangs up."""

import contextlib
import json
import os
import signal
import sys
import threading
import time

from swarmctl.fleet.machine.disk import full_disk
from swarmctl.fleet.remote.helper import (
    account,
    agents,
    calls,
    lock,
    packages,
    probes,
    releases,
    removal,
    services,
    streams,
    survey,
    wireguard,
)
from swarmctl.fleet.remote.helper.calls import LENGTHS, Reply, Request, frame
from swarmctl.fleet.remote.helper.layout import Layout
from swarmctl.fleet.remote.helper.system import PATH, CallFailed
from swarmctl.model.records import decode_as

HEARTBEAT_SECONDS = 15

_writing = threading.Lock()


def serve(swarm: str) -> None:
    os.environ.update(PATH=PATH, LC_ALL="C.UTF-8")
    os.umask(0o022)
    os.chdir("/")
    signal.signal(signal.SIGHUP, lambda *_: None)
    layout, source, ended = Layout(swarm), sys.stdin.buffer, threading.Event()
    threading.Thread(target=_beat, args=[ended]).start()
    try:
        while len(lengths := source.read(LENGTHS.size)) == LENGTHS.size:
            text_length, data_length = LENGTHS.unpack(lengths)
            text, data = source.read(text_length), source.read(data_length)
            if len(text) + len(data) < text_length + data_length:
                break
            threading.Thread(target=_answer, args=[layout, decode_as(Request, json.loads(text)), data]).start()
    finally:
        # Python now waits for the calls under way, so an interrupted `up` never leaves dpkg half done.
        ended.set()
        lock.announce_leaving()
        streams.close_all()


def _answer(layout: Layout, request: Request, data: bytes) -> None:
    try:
        result = _perform(layout, decode_as(getattr(calls, request.kind), {**request.fields, "data": data}))
        answer = frame(Reply(request.id), result) if type(result) is bytes else frame(Reply(request.id, result))
    except CallFailed as error:
        answer = frame(Reply(request.id, error=str(error)))
    except OSError as error:
        full = full_disk(error, (layout.releases, layout.config, layout.data, layout.runtime))
        answer = frame(Reply(request.id, error=full or str(error)))
    except Exception as error:
        answer = frame(Reply(request.id, error=f"{request.kind} failed with {error!r}"))
    _send(answer)


def _perform(layout: Layout, call: object) -> object:
    match call:
        case calls.TakeLock(who, token):
            return lock.take(layout, who, token)
        case calls.Observe(endpoint):
            return survey.observe(layout, endpoint)
        case calls.ReadClock():
            return time.time()
        case calls.ReadFiles():
            return account.read_files(layout)
        case calls.WriteFiles(files):
            account.write_files(layout, files)
        case calls.InstallPackages(names):
            packages.install(names)
        case calls.FindMissingPackages(names):
            return packages.missing_of(names)
        case calls.EstablishAccount():
            account.establish(layout)
        case calls.InstallUnits(units):
            services.install(layout, units)
        case calls.InstallRelease(release, data):
            releases.install(layout, release, data)
        case calls.ActivateRelease(release):
            releases.activate(layout, release)
        case calls.PruneReleases(keep):
            releases.prune(layout, keep)
        case calls.CanImport(module):
            return releases.loads(layout, module)
        case calls.StartReplicas(names):
            services.start_replicas(layout, names)
        case calls.EraseReplicas(names):
            services.erase_replicas(layout, names)
        case calls.StartUnits(units):
            services.start(units)
        case calls.StopUnits(units):
            services.stop(units)
        case calls.ApplyAgents(agent_units):
            agents.apply(layout, agent_units)
        case calls.CheckAgents(agent_units):
            return agents.amiss(layout, agent_units)
        case calls.ReadAgentReport():
            return agents.report(layout)
        case calls.StopAgents():
            agents.stop(layout)
        case calls.RemoveAgents(keep):
            agents.remove_all_but(layout, keep)
        case calls.PrepareSetup(name):
            agents.prepare_setup(layout, name)
        case calls.Purge(server):
            removal.purge(layout, server)
        case calls.KeepKey(config):
            return wireguard.keep_key(layout, config)
        case calls.ConfigureMesh(config, restart, fresh_key):
            return wireguard.configure(layout, config, restart, fresh_key)
        case calls.TryTcp(address, port, seconds):
            return probes.carries_tcp(address, port, seconds)
        case calls.TryPackets(address, mtu):
            return probes.largest_packet(address, mtu)
        case calls.TryDatagrams(port, greeting, peers, seconds):
            return probes.exchange_datagrams(port, greeting, peers, seconds)
        case calls.Dial(host, port):
            return streams.dial(host, port)
        case calls.Listen(host, port):
            return streams.listen(host, port)
        case calls.RunProgram(command):
            return streams.run_program(command)
        case calls.RunCommand(arguments, data, as_root):
            return streams.run_command(layout, arguments, data, as_root)
        case calls.RunModule(release, module, arguments):
            return streams.run_module(layout, layout.releases / release, module, arguments)
        case calls.Receive(stream):
            return streams.receive(stream)
        case calls.Send(stream, data):
            streams.send(stream, data)
        case calls.Close(stream):
            streams.close(stream)
        case _:
            raise NotImplementedError
    return None


def _beat(ended: threading.Event) -> None:
    """Unanswered traffic is how sshd learns that the operator's machine is gone, and so frees the lock."""
    while not ended.wait(HEARTBEAT_SECONDS):
        _send(frame(Reply(None)))


def _send(message: bytes) -> None:
    with _writing, contextlib.suppress(OSError):
        rest = memoryview(message)
        while rest:
            rest = rest[os.write(1, rest) :]
