"""Other hosts and firewalls on one machine, from network namespaces. Needs root and iproute2."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from typing import NamedTuple

from tests.kit import until

_NEW_NET, _NEW_MOUNTS, _RECURSIVE_SLAVE = 0x40000000, 0x20000, 0x84000

ARE_AVAILABLE = os.geteuid() == 0 and shutil.which("ip") is not None


class Host(NamedTuple):
    namespace: str
    device: str
    address: str

    def add_interface(self, name, address):
        """Add an interface that leads nowhere."""
        ip = "ip", "-n", self.namespace
        _run(*ip, "link", "add", name, "type", "veth", "peer", "name", f"{name}-end")
        _run(*ip, "addr", "add", f"{address}/24", "dev", name)
        for device in (name, f"{name}-end"):
            _run(*ip, "link", "set", device, "up")
        self.await_carrier(name)

    def await_carrier(self, device):
        """UCX passes over an interface that has none, and the kernel can be late to note it."""
        command = "ip", "-n", self.namespace, "link", "show", device
        until(lambda: b"state UP" in subprocess.check_output(command, timeout=30))

    @contextlib.contextmanager
    def visit(self):
        """Sockets that this thread opens meanwhile are on this host. Open no NIXL agent, since
        UCX remembers its first namespace for the whole process."""
        libc = ctypes.CDLL(None)
        with open("/proc/thread-self/ns/net") as usual, open(f"/run/netns/{self.namespace}") as own:
            assert libc.setns(own.fileno(), _NEW_NET) == 0
            try:
                yield
            finally:
                assert libc.setns(usual.fileno(), _NEW_NET) == 0

    def shape(self, *qdisc):
        """Set how this host's outgoing packets are queued. With no argument, leave them be."""
        verb = "replace" if qdisc else "del"
        _run("tc", "-n", self.namespace, "qdisc", verb, "dev", self.device, "root", *qdisc)


@contextlib.contextmanager
def two_hosts():
    names = [f"pd{os.getpid()}{side}" for side in "ab"]
    hosts = [Host(name, name, f"10.77.0.{n}") for n, name in enumerate(names, 1)]
    with contextlib.ExitStack() as stack:
        for name in names:
            _run("ip", "netns", "add", name)
            stack.callback(_run, "ip", "netns", "del", name)
        peer = "peer", "name", names[1], "netns", names[1]
        _run("ip", "link", "add", names[0], "netns", names[0], "type", "veth", *peer)
        for namespace, device, address in hosts:
            _run("ip", "-n", namespace, "addr", "add", f"{address}/24", "dev", device)
            _run("ip", "-n", namespace, "link", "set", device, "up")
            _run("ip", "-n", namespace, "link", "set", "lo", "up")
        for host in hosts:
            host.await_carrier(host.device)
        yield hosts


@contextlib.contextmanager
def own_network():
    """This thread, and what it starts, gets a loopback of its own, which `firewall` can cut."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as usual:
        assert libc.unshare(_NEW_NET) == 0
        try:
            _run("ip", "link", "set", "lo", "up")
            # Local routes come before every other rule, unless they are moved.
            _run("ip", "rule", "add", "pref", "100", "lookup", "local")
            _run("ip", "rule", "del", "pref", "0")
            yield
        finally:
            assert libc.setns(usual.fileno(), _NEW_NET) == 0


@contextlib.contextmanager
def firewall(ports):
    """Within `own_network`. Whatever these ports send is dropped, so their peers hear nothing."""
    _run("ip", "rule", "add", "pref", "10", "sport", ports, "blackhole")
    try:
        yield
    finally:
        _run("ip", "rule", "del", "pref", "10")


def enter_namespace(name):
    """Move this thread, and those it starts, to that host. UCX finds its devices in /sys."""
    libc = ctypes.CDLL(None)
    with open(f"/run/netns/{name}") as namespace:
        assert libc.setns(namespace.fileno(), _NEW_NET) == 0
    assert libc.unshare(_NEW_MOUNTS) == 0
    assert libc.mount(b"", b"/", None, _RECURSIVE_SLAVE, None) == 0
    assert libc.mount(b"sysfs", b"/sys", b"sysfs", 0, None) == 0


def _run(*command):
    subprocess.run(command, check=True, timeout=30)
