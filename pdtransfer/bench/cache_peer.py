"""LMCache as the cache's peer. It runs in a process of its own, under any Python that has it."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import select
import subprocess
import sys
import tempfile
from importlib import util
from pathlib import Path
from typing import Any

from pdtransfer.errors import ConfigError, DeadlineExceeded, PDError

log = logging.getLogger("pdtransfer")

SCRIPT = Path(__file__).with_name("cache_peer_script.py")
PATIENCE_S = 300
ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # LMCache's keys come from Python's own hash.
    "LMCACHE_TRACK_USAGE": "false",
    "DO_NOT_TRACK": "1",
    # LMCache logs errors about having several engines in a process.
    "LMCACHE_LOG_LEVEL": "CRITICAL",
}


class LMCachePeer:
    """With no `python` it uses this one's LMCache, and measures nothing if that fails."""

    def __init__(self, python: str | None, device: str, folder: Path) -> None:
        self._is_required = bool(python)
        self._open = contextlib.ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        if not python and util.find_spec("lmcache") is None:
            return
        store = self._open.enter_context(tempfile.TemporaryDirectory(dir=folder))
        try:
            self._process = subprocess.Popen(
                [python or sys.executable, SCRIPT, device, store],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=ENVIRONMENT | os.environ,
            )
        except OSError as error:
            self.close()
            raise ConfigError(f"--lmcache-python: cannot run {python}: {error.strerror}") from None
        self._open.enter_context(self._process)
        self._open.callback(self._process.kill)  # LMCache's back ends never finish closing.

    def wait_until_ready(self) -> None:
        self._ask("version")

    def measure(self, case: str, tokens: int, repeats: int) -> list[float]:
        """The seconds that each run took."""
        return self._ask(case, tokens, repeats) or []

    def close(self) -> None:
        self._process = None
        self._open.close()

    def _ask(self, *question: object) -> Any:
        try:
            return self._process and _exchange(self._process, question)
        except PDError as error:
            self.close()
            if self._is_required:
                raise
            log.warning("LMCache is left out: %s", error)
            return None


def _exchange(process: subprocess.Popen[bytes], question: object) -> Any:
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(json.dumps(question).encode() + b"\n")
    if not select.select([process.stdout], [], [], PATIENCE_S)[0]:
        raise DeadlineExceeded(f"LMCache's process said nothing for {PATIENCE_S} s")
    try:
        return json.loads(process.stdout.readline())
    except ValueError:
        raise PDError("LMCache's process failed; its output is above") from None
