"""This host's RDMA cards, and what keeps UCX from using them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import resource
from importlib.util import find_spec
from pathlib import Path

from pdtransfer.errors import ConfigError

CARDS = Path("/sys/class/infiniband")
DEVICES = Path("/dev/infiniband")
PROCESS = Path("/proc/self")
# UCX_TLS has these names for transports that need a card.
TRANSPORTS = frozenset("ib rc rc_v rc_x rc_verbs rc_mlx5 dc dc_x dc_mlx5 srd".split())

_VERBS = "libibverbs.so.1"
# The libibverbs in NIXL's wheel has the driver for these cards built in, and finds no other.
_BUNDLED_DRIVER = "mlx5_core"
_CAP_IPC_LOCK = 14
# UCX pins at least so much for its own queues, and hangs if it may not.
_UCX_PINS = 40 << 20


def active_ports() -> list[Path]:
    return sorted(port for port in CARDS.glob("*/ports/*") if "ACTIVE" in _read(port / "state"))


def name_of(port: Path) -> str:
    """Name a port as UCX_NET_DEVICES does."""
    return f"{port.parents[1].name}:{port.name}"


def sent_bytes() -> dict[str, int]:
    """Return how many bytes each port has sent. One that counts only packets gives a bound."""
    counts = {}
    for port in active_ports():
        if words := _read(port / "counters" / "port_xmit_data"):
            counts[name_of(port)] = 4 * int(words)
        elif nbytes := _read(port / "hw_counters" / "tx_bytes"):
            counts[name_of(port)] = int(nbytes)
        elif packets := _read(port / "hw_counters" / "sent_pkts"):
            counts[name_of(port)] = 4096 * int(packets)
    return counts


def has_usable_card() -> bool:
    """A container may see the host's cards in /sys, and have none of their devices."""
    devices = DEVICES.glob("uverbs*")
    return bool(active_ports()) and any(os.access(each, os.R_OK | os.W_OK) for each in devices)


@functools.cache
def use_hosts_drivers() -> None:
    """Have UCX call the host's libibverbs in place of its own. It must precede the first agent."""
    if _has_bundled_driver():  # UCX drives these cards through a library that must match its own.
        return
    nixl = find_spec("nixl")
    wheels = Path(nixl.origin).parents[1] if nixl and nixl.origin else Path()
    with contextlib.suppress(OSError):
        # Each libibverbs must bind its own libnl first, or the process crashes as it exits.
        ctypes.CDLL(_VERBS)
        for library in wheels.glob("nixl_cu*.libs/libnl-route-*"):
            ctypes.CDLL(str(library))
        ctypes.CDLL(_VERBS, os.RTLD_GLOBAL)


def check_pinning(pool_bytes: int) -> None:
    """Refuse a pool in host memory that a card could not register. One on a GPU counts as 0."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    status = _read(PROCESS / "status")
    capabilities = re.search(r"^CapEff:\s*(\w+)", status, re.MULTILINE)
    may_exceed = capabilities and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1
    needed = pool_bytes + _UCX_PINS
    if limit != resource.RLIM_INFINITY and limit < needed and not may_exceed:
        raise ConfigError(
            f"RDMA must pin {needed >> 10} KiB, but `ulimit -l` is {limit >> 10}. Make that "
            "unlimited, or give the container IPC_LOCK. To use TCP instead, set UCX_TLS=^ib."
        )


def why_unused() -> str | None:
    """Say why this process, in which UCX has started, has opened none of the host's cards."""
    ports = ", ".join(map(name_of, active_ports()))
    if not ports or has_opened_card():
        return None
    if not has_usable_card():
        cause = f"this process may open no {DEVICES}/uverbs*. Give the container that device"
    elif devices := os.environ.get("UCX_NET_DEVICES"):
        cause = f"UCX_NET_DEVICES={devices} may leave it out"
    else:
        cause = "libibverbs has no driver for it. Install ibverbs-providers, and run ibv_devinfo"
    return f"KV goes to other hosts over TCP, and not over the RDMA card {ports}: {cause}"


def _has_bundled_driver() -> bool:
    drivers = (port.parents[1] / "device" / "driver" for port in active_ports())
    return any(driver.resolve().name == _BUNDLED_DRIVER for driver in drivers)


def has_opened_card() -> bool:
    for descriptor in (PROCESS / "fd").iterdir():
        with contextlib.suppress(OSError):  # Another thread may have closed it.
            if descriptor.readlink().parent == DEVICES:
                return True
    return False


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
