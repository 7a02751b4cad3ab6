"""Two hosts on one machine: network namespaces joined by a veth link. Needs root and iproute2."""

import contextlib
import ctypes
import os
import subprocess
from typing import NamedTuple

_NEW_NET, _NEW_MOUNTS, _RECURSIVE_SLAVE = 0x40000000, 0x20000, 0x84000


class Host(NamedTuple):
    namespace: str
    device: str
    address: str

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
        yield hosts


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
