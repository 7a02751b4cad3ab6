"""The demo's child processes. None outlives the launcher, however that ends."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import functools
import os
import re
import signal
import sys
from collections import deque

from pdtransfer.errors import DeadlineExceeded, PeerLost

_START_TIMEOUT_S = 1800.0  # It may include the model's download.
_STOP_TIMEOUT_S = 5.0
_PR_SET_PDEATHSIG = 1


def _die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # It died before the request was made.
        os._exit(1)


class Child:
    """A Python module that prints "serving on URL" once it is ready."""

    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        self.name = name
        self.url = ""
        self._process = process
        self._tail: deque[str] = deque(maxlen=20)
        self._started = asyncio.Event()
        self.ended = asyncio.create_task(self._read())

    @classmethod
    async def start(cls, name: str, *module_and_args: str) -> Child:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", *module_and_args),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            limit=1 << 24,
            start_new_session=True,  # Ctrl-C reaches only the launcher, which ends them in order.
            preexec_fn=functools.partial(_die_with, os.getpid()),
        )
        return cls(name, process)

    async def _read(self) -> None:
        assert self._process.stdout is not None
        async for raw in self._process.stdout:
            line = raw.decode(errors="replace").rstrip()
            self._tail.append(line)
            if self.url and re.search(r"\b(WARNING|ERROR)\b", line):
                print(f"{self.name}: {line}", file=sys.stderr)
            elif found := re.search(r"serving on (http://[\d.:]+)", line):
                self.url = found[1]
                self._started.set()
        await self._process.wait()
        self._started.set()

    async def ready(self) -> None:
        try:
            await asyncio.wait_for(self._started.wait(), _START_TIMEOUT_S)
        except asyncio.TimeoutError:
            raise DeadlineExceeded(f"the {self.name} did not start:\n{self.output}") from None
        if not self.url:
            raise self.failure()

    @property
    def output(self) -> str:
        return "\n".join(self._tail)

    def failure(self) -> PeerLost:
        for line in self._tail:
            if line.startswith("error: "):
                return PeerLost(line.removeprefix("error: "))
        status = self._process.returncode
        return PeerLost(f"the {self.name} ended with status {status}:\n{self.output}")

    async def stop(self) -> None:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                self._process.send_signal(number)
            if (await asyncio.wait([self.ended], timeout=_STOP_TIMEOUT_S))[0]:
                return
