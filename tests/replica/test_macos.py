"""The branches that macOS takes, with its calls played by stand-ins. None of this has run on a Mac."""

import errno
import fcntl
import os
import subprocess
import sys

import pytest

from swarmctl.replica.fsync import full_fsync
from swarmctl.replica.storage.witness import Mark, WitnessFile


@pytest.fixture(autouse=True)
def darwin(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)


def test_a_restart_is_told_from_a_reboot(tmp_path, monkeypatch):
    def start_in(boot):
        monkeypatch.setattr(subprocess, "check_output", lambda command: {"kern.bootsessionuuid": boot}[command[-1]])
        witness = WitnessFile(tmp_path / "witness")
        found = witness.last()
        witness.record(Mark(bytes(16), 7))
        witness.close()
        return found and found.commits

    assert [start_in(boot) for boot in (b"monday", b"monday", b"tuesday")] == [None, 7, None]


def test_a_flush_goes_past_the_drives_cache_where_the_file_system_can(monkeypatch):
    calls = []

    def control(descriptor, command):
        if descriptor == "on a share":
            raise OSError(errno.ENOTSUP, "not supported")
        calls.append((descriptor, command))

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "fcntl", control)
        patch.setattr(os, "fsync", lambda descriptor: calls.append((descriptor, "fsync")))
        full_fsync("on a disk")
        full_fsync("on a share")
    assert calls == [("on a disk", 51), ("on a share", "fsync")]
