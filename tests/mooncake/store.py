"""A real Mooncake Store. Its clients listen on all interfaces, so it gets a network of its own."""

import contextlib
import os
import socket
import subprocess
import sys
from importlib import util
from pathlib import Path

import pytest
import requests

from tests.kit import HOST, free_port, until
from tests.namespaces import own_network

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace needs root")


def _program(name, **flags):
    folder = Path(util.find_spec("mooncake").origin).parent
    command = [folder / name, *(f"--{flag}={value}" for flag, value in flags.items())]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


class Store:
    def __init__(self, node_bytes, **master_flags):
        self._port, self._metrics_port = free_port(), free_port()
        self.address, self._node_bytes, self._flags = (
            f"{HOST}:{self._port}",
            node_bytes,
            master_flags,
        )
        self.url, self.master, self.nodes = f"http://{HOST}:{self._metrics_port}", None, []

    def start_master(self):
        ports = {"rpc_port": self._port, "metrics_port": self._metrics_port}
        flags = {"rpc_address": HOST, "rpc_thread_num": 2, **ports, **self._flags}
        self.master = _program("mooncake_master", **flags)

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex((HOST, self._port)) == 0

        until(listens, "the master's port")

    def start_node(self):
        flags = {"master_server_address": self.address, "metadata_server": "P2PHANDSHAKE"}
        flags |= {"host": HOST, "port": free_port(), "global_segment_size": self._node_bytes}
        self.nodes.append(_program("mooncake_client", **flags))

    def has_nodes(self, count):
        wanted = count * self._node_bytes
        until(lambda: self.metric("master_total_capacity_bytes") == wanted, f"{count} nodes")

    def metric(self, name):
        with contextlib.suppress(requests.ConnectionError):
            page = requests.get(f"{self.url}/metrics", timeout=30).text
            return sum(float(x.split()[1]) for x in page.splitlines() if x.startswith(f"{name} "))

    def listed_keys(self):
        return requests.get(f"{self.url}/get_all_keys", timeout=30).text.split()

    def restart(self):
        """Lose every value and record."""
        count = len(self.nodes)
        self.close()
        self.nodes.clear()
        self.start_master()
        for _ in range(count):
            self.start_node()
        self.has_nodes(count)

    def as_another_client(self, program):
        """Run statements that have a client of the store as `store`."""
        start = f"""from mooncake.store import MooncakeDistributedStore
store = MooncakeDistributedStore()
store.setup("{HOST}", "P2PHANDSHAKE", 0, 1 << 24, "tcp", "", "{self.address}")
"""
        command = [sys.executable, "-c", start + program]
        subprocess.run(command, check=True, capture_output=True, timeout=60)

    def close(self):
        for process in filter(None, (self.master, *self.nodes)):
            kill(process)


def kill(process):
    process.kill()
    process.wait(30)


@contextlib.contextmanager
def running(node_bytes=32 << 20, nodes=2, **master_flags):
    with own_network(), contextlib.closing(Store(node_bytes, **master_flags)) as store:
        store.start_master()
        for _ in range(nodes):
            store.start_node()
        store.has_nodes(nodes)
        yield store
