"""Free ports and child servers for the scripts in this folder.

It needs only the standard library, since each script runs in the environment of its peer.
"""

from __future__ import annotations

import contextlib
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

HOST = "127.0.0.1"
WAIT_S = 900
BIN = Path(sys.executable).parent
_given_ports: set[int] = set()


def free_port() -> int:
    """Below the ephemeral range, from which engines take theirs as they start. None is given
    twice, and another namespace's are taken to be free."""
    while True:
        port = random.SystemRandom().randrange(15_000, 30_000)
        if port not in _given_ports:
            with contextlib.suppress(OSError), socket.create_server((HOST, port)):
                _given_ports.add(port)
                return port


class Server:
    """A child in a process group of its own, which serves /health and /metrics."""

    def __init__(
        self,
        command: Sequence[str],
        host: str,
        port: int,
        log: Path,
        environment: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        self.url, self.log, self._command, self._cwd = f"http://{host}:{port}", log, command, cwd
        self._environment = {
            "OMP_NUM_THREADS": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "GLOO_SOCKET_IFNAME": "lo",
            **({"UCX_NET_DEVICES": "lo"} if host.startswith("127.") else {}),
            **os.environ,
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "LMCACHE_TRACK_USAGE": "false",
            "VLLM_HOST_IP": HOST,
            **(environment or {}),
        }
        self.start()

    def start(self) -> None:
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                self._command,
                cwd=self._cwd,
                env=self._environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def close(self) -> None:
        self.signal(signal.SIGCONT)
        self.signal(signal.SIGTERM)  # so that vLLM removes its shared memory
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self.signal(signal.SIGKILL)
        self._process.wait()

    def pin(self, core: int) -> None:
        """Move every thread of the group to that core, including those that chose their own."""
        for thread in Path("/proc").glob("[0-9]*/task/*"):
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(int(thread.name)) == self._process.pid:
                    os.sched_setaffinity(int(thread.name), {core})

    def wait(self, condition: Callable[[], object], what: str, limit_s: float = WAIT_S) -> None:
        deadline = time.monotonic() + limit_s
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if condition():
                    return
            time.sleep(0.2)
        raise SystemExit(f"{self.log.stem}: no {what}\n{self.log.read_text()[-4000:]}")

    def wait_until_ready(self) -> None:
        self.wait(lambda: self._get("/health", timeout_s=5) is not None, "start")

    def samples(self, metric: str) -> list[str]:
        return [x for x in self._get("/metrics", WAIT_S).splitlines() if x.startswith(metric)]

    def metric(self, name: str, label: str = "") -> float:
        return sum(float(x.split()[-1]) for x in self.samples(name) if label in x)

    def labels(self, metric: str) -> dict[str, str]:
        return dict(re.findall(r'(\w+)="([^"]*)"', self.samples(metric)[0]))

    def _get(self, path: str, timeout_s: float) -> str:
        with urllib.request.urlopen(self.url + path, timeout=timeout_s) as response:
            return response.read().decode()
