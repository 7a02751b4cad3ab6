"""This host's network interfaces: their addresses, and how many bytes each has sent."""

from __future__ import annotations

import contextlib
import ctypes
import ipaddress
import os
import socket
from pathlib import Path

from pdtransfer.runtime.network import rdma

IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

# A sockaddr of each family has its address at this offset, and with this size.
_ADDRESS_BYTES: dict[int, tuple[int, int]] = {socket.AF_INET: (4, 4), socket.AF_INET6: (8, 16)}


class _Entry(ctypes.Structure):
    """The start of libc's `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("sockaddr", ctypes.c_void_p),
    )


def addresses() -> dict[str, set[IPAddress]]:
    """List the IP addresses of each interface that has any."""
    libc = ctypes.CDLL(None, use_errno=True)
    first = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), "the network interfaces cannot be listed")
    found: dict[str, set[IPAddress]] = {}
    at = first.value
    while at:
        entry = _Entry.from_address(at)
        family = ctypes.c_ushort.from_address(entry.sockaddr).value if entry.sockaddr else None
        if family in _ADDRESS_BYTES:
            offset, size = _ADDRESS_BYTES[family]
            address = ipaddress.ip_address(ctypes.string_at(entry.sockaddr + offset, size))
            # A name such as eth0:1 is a label of eth0.
            name = os.fsdecode(entry.name).partition(":")[0]
            found.setdefault(name, set()).add(address)
        at = entry.next
    libc.freeifaddrs(first)
    return found


def others_than(address: IPAddress) -> list[str]:
    """List the interfaces, loopback aside, by which a listener at this address is not meant to be
    reached. A wildcard, or an address that is only routed here, may be reached by any."""
    outer = {name: own for name, own in addresses().items() if name != "lo"}
    others = [name for name, own in outer.items() if address not in own]
    is_on_an_interface = address.is_loopback or len(others) < len(outer)
    return others if is_on_an_interface else []


def sent_bytes() -> dict[str, int]:
    """Return how many bytes each interface and each RDMA port has sent."""
    counts = {}
    with contextlib.suppress(OSError, ValueError, IndexError):
        for line in Path("/proc/self/net/dev").read_text().splitlines()[2:]:
            name, _, figures = line.partition(":")
            counts[f"TCP over {name.strip()}"] = int(figures.split()[8])
    return counts | {f"RDMA over {port}": nbytes for port, nbytes in rdma.sent_bytes().items()}
