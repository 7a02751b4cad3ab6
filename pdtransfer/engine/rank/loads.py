"""One rank's loads, from their orders to their ends."""

from __future__ import annotations

import functools
import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future

from pdtransfer.cache.client.client import LoadFuture
from pdtransfer.engine.orders import LoadOrder
from pdtransfer.engine.rank.base import Access
from pdtransfer.errors import PDError, Preempted
from pdtransfer.model.sharding import layer_groups_done

log = logging.getLogger("pdtransfer.engine")


class RankLoads:
    """No load's error reaches the engine, which would stop. It costs its request a recompute."""

    def __init__(
        self, accesses: Mapping[str, Access], layer_names: Sequence[str], wake: Callable[[], None]
    ) -> None:
        """`wake` is called, on any thread, when an asynchronous load has ended."""
        self._accesses = accesses
        self._wake = wake
        self._layer_names = layer_names
        # These are the requests whose load's end is not yet reported.
        self._unreported: set[str] = set()
        self._outdated: set[str] = set()
        # The stores' threads append each load that has ended, with its error if it has one.
        self._ended: deque[tuple[str, LoadOrder, object]] = deque()
        # A load by layer lasts one step.
        self._by_layer: list[tuple[str, LoadOrder, LoadFuture]] = []
        self._layers_loaded = 0
        self._failed: set[str] = set()
        self._preempted: set[str] = set()
        self._invalid_blocks: set[int] = set()

    def begin_step(self, orders: Mapping[str, LoadOrder]) -> None:
        self._layers_loaded = 0
        for request_id, order in orders.items():
            self._start(request_id, order)

    def await_layer(self, name: str) -> None:
        """Wait until the loads by layer have brought this one. Each has a deadline."""
        index = self._layers_loaded
        layers = len(self._layer_names)
        if not self._by_layer or index >= layers or name != self._layer_names[index]:
            return
        self._layers_loaded += 1
        for _, _, future in self._by_layer:
            groups = future.layer_groups
            groups[layer_groups_done(index, layers, len(groups))].exception()

    def end_step(self) -> set[str]:
        """Return the requests whose asynchronous loads have ended, well or not."""
        self._end_loads_by_layer()
        ended = set()
        while self._ended:
            request_id, order, error = self._ended.popleft()
            self._unreported.discard(request_id)
            if request_id in self._outdated:
                self._outdated.remove(request_id)
                if not isinstance(error, Preempted):
                    error = "a reset or new weights came before its end"
            if not order.by_layer_blocks:
                ended.add(request_id)
            if isinstance(error, Preempted):
                self._preempted.add(request_id)
            elif error:
                message = "request %r: its load from the %s failed: %s"
                log.warning(message, request_id, order.store, error)
                self._failed.add(request_id)
                self._invalid_blocks.update(order.by_layer_blocks)
        return ended

    def take_failed(self) -> set[str]:
        failed = self._failed
        self._failed = set()
        return failed

    def take_preempted(self) -> set[str]:
        preempted = self._preempted
        self._preempted = set()
        return preempted

    def take_invalid_blocks(self) -> set[int]:
        """Return the blocks of failed loads by layer, from which the step has computed."""
        blocks = self._invalid_blocks
        self._invalid_blocks = set()
        return blocks

    def reset(self) -> None:
        """Fail each load that is under way, when it ends."""
        self._outdated.update(self._unreported)

    def _start(self, request_id: str, order: LoadOrder) -> None:
        self._unreported.add(request_id)
        try:
            future = self._accesses[order.store].load(order)
        except PDError as error:
            self._ended.append((request_id, order, error))
            return
        if order.by_layer_blocks:
            assert isinstance(future, LoadFuture)
            self._by_layer.append((request_id, order, future))
        else:
            future.add_done_callback(functools.partial(self._has_ended, request_id, order))

    def _has_ended(self, request_id: str, order: LoadOrder, future: Future[int]) -> None:
        error: object = future.exception()
        if not error and future.result() < len(order.prompt.tokens):
            error = f"only {future.result()} tokens had arrived"
        self._ended.append((request_id, order, error))
        self._wake()

    def _end_loads_by_layer(self) -> None:
        for request_id, order, future in self._by_layer:
            error: object = future.exception()
            if not error and self._layers_loaded < len(self._layer_names):
                error = "the model did not wait for each of its layers"
            self._ended.append((request_id, order, error))
        self._by_layer = []
