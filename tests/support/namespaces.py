"""Machines of a test's own: network namespaces that reach nothing but each other."""

import subprocess
from contextlib import ExitStack, contextmanager

import pytest


def _enter(pid):
    return ["nsenter", "--target", str(pid), "--user", "--net", "--preserve-credentials"]


@contextmanager
def _held_open(command):
    shell = ["sh", "-c", "ip link set lo up && echo up && exec cat"]
    try:
        holder = subprocess.Popen([*command, *shell], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    except FileNotFoundError:
        pytest.skip("needs unshare and nsenter")
    with holder:
        if not holder.stdout.readline():
            pytest.skip("needs network namespaces, and `ip`")
        yield holder.pid


@contextmanager
def one_machine():
    """Yields the command that runs another on it."""
    with _held_open(["unshare", "--map-root-user", "--net"]) as pid:
        yield _enter(pid)


@contextmanager
def two_machines():
    """They are 10.9.0.1 and 10.9.0.2, each on an interface `wire`."""
    with ExitStack() as held:
        first = held.enter_context(one_machine())
        pid = held.enter_context(_held_open([*first, "unshare", "--net"]))
        wire = f"link add name wire type veth peer name wire netns {pid}"
        if subprocess.run([*first, "ip", *wire.split()]).returncode:
            pytest.skip("needs veth interfaces")
        for number, machine in enumerate((first, _enter(pid)), 1):
            ip(machine, f"address add 10.9.0.{number}/24 dev wire")
            ip(machine, "link set wire up")
        yield first, _enter(pid)


def ip(machine, arguments):
    subprocess.run([*machine, "ip", *arguments.split()], check=True)
