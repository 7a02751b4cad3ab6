"""A running cache client: its state machine, on a loop."""

from __future__ import annotations

import uuid
from concurrent.futures import Future
from time import monotonic
from typing import Any, TypeVar

from pdtransfer.cache.client.session import ClientMachine, Operation
from pdtransfer.cache.format import messages as wire
from pdtransfer.config import PDConfig
from pdtransfer.core.spec import check_id, check_port
from pdtransfer.errors import ConfigError, PDError
from pdtransfer.runtime.loop import Loop, limits_of

T = TypeVar("T")


def parse_address(address: str) -> tuple[str, int]:
    text = address.strip().removeprefix("tcp://")
    host, colon, port = text.rpartition(":")
    is_bare_ipv6 = ":" in host and not host.endswith("]")
    if not colon or is_bare_ipv6:
        host = text
        port = str(wire.DEFAULT_PORT)
    try:
        return check_id("its host", host.strip("[]")), check_port("its port", port)
    except PDError as error:
        raise ConfigError(f"pd_cache_address: {error}; write host:port") from None


class Connection:
    """A subclass starts the loop."""

    def __init__(self, config: PDConfig, address: str) -> None:
        self.machine = ClientMachine(
            name=uuid.uuid4().hex,
            server=parse_address(address),
            limits=limits_of(config),
            now=monotonic(),
        )
        self.loop = Loop("cache client", config, wire.decode)

    def run(self, operation: Operation[T], *futures: Future[Any]) -> Future[T]:
        """Start an operation, from any thread. Return the first of its futures."""
        futures = tuple(map(self.loop.track, futures or [Future()]))
        self.loop.call(self.machine.run, operation, futures)
        return futures[0]

    def close(self) -> None:
        self.loop.close()
