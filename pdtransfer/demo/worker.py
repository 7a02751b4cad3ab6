"""One demo engine as a process: `python -m pdtransfer.demo.worker ROLE MODEL DEVICE`."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import signal
import sys
from collections.abc import Callable

import transformers
from aiohttp import web

from pdtransfer.demo.api import DemoApi
from pdtransfer.demo.engine import Engine
from pdtransfer.demo.model import PagedModel
from pdtransfer.errors import PDError


def serve(role: str, name: str, device: str, announce: Callable[[str], None]) -> None:
    """Serve on a free loopback port until SIGTERM, and pass its URL to `announce`."""
    logging.basicConfig(format="%(levelname)s %(message)s")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with contextlib.closing(Engine(PagedModel(name, device), name, role)) as engine:
        asyncio.run(_serve(DemoApi(engine, name).app, announce))


async def _serve(app: web.Application, announce: Callable[[str], None]) -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.5)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    announce(f"http://127.0.0.1:{runner.addresses[0][1]}")
    await stop.wait()
    await runner.cleanup()


if __name__ == "__main__":
    role, name, device = sys.argv[1:]
    try:
        serve(role, name, device, lambda url: print(f"serving on {url}", flush=True))
    except PDError as error:
        sys.exit(f"error: {error}")
