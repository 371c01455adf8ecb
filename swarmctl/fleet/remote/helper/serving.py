"""The helper's loop: a thread for each call, until the operator hangs up.

It runs whatever function it is asked to. That grants nothing: the caller has just sent its code, and is root here.
"""

import contextlib
import json
import os
import signal
import sys
import threading
from collections.abc import Generator
from importlib import import_module
from operator import attrgetter

from swarmctl.fleet.machine.calls import CallFailed, bind
from swarmctl.fleet.machine.disk import full_disk
from swarmctl.fleet.remote.helper import lock, sockets, streams
from swarmctl.fleet.remote.helper.machine import SystemdMachine
from swarmctl.fleet.remote.helper.system import PATH
from swarmctl.fleet.remote.helper.wire import LENGTHS, HelperCall, HelperReply, frame, types_of
from swarmctl.model.encoding.records import decode_as

HEARTBEAT_SECONDS = 15

_writing = threading.Lock()


def serve(swarm: str) -> None:
    os.environ.update(PATH=PATH, LC_ALL="C.UTF-8")
    os.umask(0o022)
    os.chdir("/")
    signal.signal(signal.SIGHUP, lambda *_: None)
    machine, source, ended = SystemdMachine(swarm), sys.stdin.buffer, threading.Event()
    threading.Thread(target=_beat, args=[ended]).start()
    try:
        while len(lengths := source.read(LENGTHS.size)) == LENGTHS.size:
            text_length, data_length = LENGTHS.unpack(lengths)
            text, data = source.read(text_length), source.read(data_length)
            if len(text) + len(data) < text_length + data_length:
                break
            threading.Thread(target=_answer, args=[machine, decode_as(HelperCall, json.loads(text)), data]).start()
    finally:
        # Python now waits for the calls under way, so an interrupted `up` never leaves dpkg half done.
        ended.set()
        lock.announce_leaving()
        sockets.close_all(machine)
        streams.close_all(machine)


def _answer(machine: SystemdMachine, call: HelperCall, data: bytes) -> None:
    try:
        result = _perform(machine, call, data)
        answer = frame(HelperReply(call.id), result) if type(result) is bytes else frame(HelperReply(call.id, result))
    except CallFailed as error:
        answer = frame(HelperReply(call.id, error=str(error)))
    except OSError as error:
        full = full_disk(error, (machine.releases, machine.config, machine.data, machine.runtime))
        answer = frame(HelperReply(call.id, error=full or str(error)))
    except Exception as error:
        answer = frame(HelperReply(call.id, error=f"{call.function} failed with {error!r}"))
    _send(answer)


def _perform(machine: SystemdMachine, call: HelperCall, data: bytes) -> object:
    function = attrgetter(call.function)(import_module(call.module))
    types = types_of(function)
    arguments = {
        name: data if types[name] is bytes else decode_as(types[name], raw) for name, raw in call.arguments.items()
    }
    result = bind(function, machine)(**arguments)
    return streams.add(result) if isinstance(result, Generator) else result


def _beat(ended: threading.Event) -> None:
    """Unanswered traffic is how sshd learns that the operator's machine is gone, and so frees the lock."""
    while not ended.wait(HEARTBEAT_SECONDS):
        _send(frame(HelperReply(None)))


def _send(message: bytes) -> None:
    with _writing, contextlib.suppress(OSError):
        rest = memoryview(message)
        while rest:
            rest = rest[os.write(1, rest) :]
