"""Runs `python -m` or `python -c` in a fork of an interpreter that has loaded swarmctl's commands.

Loading them is most of what a short command costs, and the tests run thousands. The fork is a process like any other:
it has its own arguments, environment, folder and pipes, and ends as Python does. Each command's first run is in a new
interpreter, since a fork would hide an import that works only after another.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress

LOADING = """
import importlib, pkgutil, rich.console, rich.live, rich.table
import swarmctl.cli.commands as commands, swarmctl.cli.main, swarmctl.cli.terminal.tables, swarmctl.client.blocking
import swarmctl.fleet.inventory.reader, swarmctl.fleet.local.site, swarmctl.ops.inspect.contention
for module in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}."):
    importlib.import_module(module.name)
"""
_READ_AT_START = ("PYTHON", "MSGPACK", "LANG", "LC_", "TZ", "LD_")
_PARENTS = 3
"""They take turns. Each has a hash seed of its own, so a command that depends on the order of a set still shows it."""
_MOST_BYTES = 1 << 20
_COMMAND_LINE_BYTES = 2048
_begun = set()


class Forks:
    def __init__(self, loading=LOADING, python=(sys.executable,)):
        """`loading` is the program that runs once, before any fork, and `python` the command that starts Python."""
        self._python, self._loading = python, loading
        self._env = dict(os.environ)
        self._idle, self._lock = [], threading.Lock()
        atexit.register(self.close)

    def run(self, arguments, *, env, cwd, input=None, timeout):
        """As `subprocess.run` of Python with these arguments, with its output captured as text."""
        arguments = list(map(os.fsdecode, arguments))
        if _settings(env) != _settings(self._env) or self._is_first(arguments):
            stdin = {"stdin": subprocess.DEVNULL} if input is None else {"input": input}
            command = [*self._python, *arguments]
            return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=timeout, **stdin)
        with self._lock:
            parent = self._idle.pop(0) if len(self._idle) >= _PARENTS else None
        parent = parent or _Parent(self._python, self._loading, self._env)
        try:
            done = parent.run(arguments, env, os.fsdecode(cwd), input, timeout)
        except BaseException:
            parent.close()
            raise
        self._idle.append(parent)
        return done

    def _is_first(self, arguments):
        command = self._loading, *arguments[: 3 if arguments[0] == "-m" else 2]
        is_first = command not in _begun
        _begun.add(command)
        return is_first

    def close(self):
        while self._idle:
            self._idle.pop().close()


def _settings(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


class _Parent:
    """It has one fork at a time, and ends when its line is closed."""

    def __init__(self, python, loading, env):
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [*python, "-P", __file__, loading, " " * _COMMAND_LINE_BYTES]
            self._process = subprocess.Popen(command, env=env, stdin=theirs, stdout=theirs, stderr=theirs, cwd="/")

    def run(self, arguments, env, cwd, input, timeout):
        (out, stdout), (err, stderr) = os.pipe(), os.pipe()
        stdin, typed = (os.open(os.devnull, os.O_RDWR), None) if input is None else os.pipe()
        socket.send_fds(self._line, [json.dumps([arguments, env, cwd]).encode()], [stdin, stdout, stderr])
        for descriptor in (stdin, stdout, stderr):
            os.close(descriptor)
        pid, threads = self._number(), ThreadPoolExecutor(4)
        with ExitStack() as on_failure:
            on_failure.callback(_kill, pid)
            parts = [threads.submit(self._number), threads.submit(_read, out), threads.submit(_read, err)]
            writing = [] if typed is None else [threads.submit(_write, typed, input)]
            threads.shutdown(wait=False)
            if wait(parts + writing, timeout).not_done:
                raise subprocess.TimeoutExpired(arguments, timeout)
            on_failure.pop_all()
        return subprocess.CompletedProcess(arguments, *[part.result() for part in parts + writing][:3])

    def _number(self):
        return int(self._line.recv(_MOST_BYTES))

    def close(self):
        self._line.shutdown(socket.SHUT_RDWR)
        self._line.close()
        self._process.wait()


def _kill(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _read(descriptor):
    with open(descriptor) as pipe:
        return pipe.read()


def _write(descriptor, text):
    with suppress(BrokenPipeError), open(descriptor, "w") as pipe:
        pipe.write(text)


def _await_a_fork():
    """Returns only in a fork, with its orders."""
    with socket.socket(fileno=os.dup(0)) as line, suppress(ConnectionError):
        while True:
            orders, streams, _, _ = socket.recv_fds(line, _MOST_BYTES, 3)
            if not orders:
                break
            pid = os.fork()
            for number, descriptor in enumerate(streams):
                if not pid:
                    os.dup2(descriptor, number)
                os.close(descriptor)
            if not pid:
                return json.loads(orders)
            line.send(b"%d" % pid)
            line.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    sys.exit()


def _show_as(command):
    """Overwrites this process's command line, by which the tests find what a swarm has left running."""
    with open("/proc/self/stat") as stat, open("/proc/self/mem", "r+b", buffering=0) as memory:
        start, end = map(int, stat.read().rpartition(")")[2].split()[45:47])
        memory.seek(start)
        memory.write(os.fsencode("\0".join(command))[: end - start - 1].ljust(end - start, b"\0"))


def _serve():
    exec(sys.argv[1], {})
    gc.freeze()  # or a fork's collector would copy every page
    (option, program, *arguments), env, folder = _await_a_fork()
    _show_as([sys.executable, option, program, *arguments])
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.path.insert(0, folder)
    sys.argv = [option, *arguments]
    if option == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {"__name__": "__main__"})


if __name__ == "__main__":
    _serve()
