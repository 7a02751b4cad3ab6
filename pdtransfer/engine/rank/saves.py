"""One rank's saves, from their orders to the word that their blocks have been read."""

from __future__ import annotations

import functools
import logging
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from pdtransfer.core.base import SendFuture
from pdtransfer.engine.orders import PEERS, Orders, SaveOrder
from pdtransfer.engine.rank.base import Access, Handle, RankTensors
from pdtransfer.errors import Cancelled, PDError, TokenRefused
from pdtransfer.model.sharding import layer_groups_done
from pdtransfer.sender import Transfer

log = logging.getLogger("pdtransfer.engine")


class RankSaves:
    """No save's error reaches the engine, which would stop. Each order is answered all the same."""

    def __init__(
        self, accesses: Mapping[str, Access], tensors: RankTensors, on_news: Callable[[], None]
    ) -> None:
        """`on_news` is called, on any thread, when a save's figures have changed."""
        self._accesses = accesses
        self._tensors = tensors
        self._on_news = on_news
        # These hold the open saves by number. One has no handle until its first tokens are passed.
        self._handles: dict[int, Handle | None] = {}
        self._failed: set[int] = set()
        # These orders wait for this step's layers. A save has two if the step leaves two states.
        self._waiting: list[SaveOrder] = []
        self._layers_done = 0
        # The stores' threads append the numbers of the orders whose blocks they have read.
        self._answers: deque[int] = deque()
        self._is_token_refused = False

    def cancel(self, orders: Orders) -> None:
        """Call saves off. On return, work on the engine's stream may overwrite their blocks."""
        for number in orders.cancels:
            handle = self._forget(number)
            if isinstance(handle, Transfer) and number in orders.preemptions:
                handle.preempt()
            elif handle:
                handle.cancel()
            self._on_news()

    def begin_step(self, orders: Orders) -> None:
        self._waiting = []
        self._layers_done = 0
        for order in orders.saves:
            handle = self._handles.setdefault(order.number, None)
            if order.is_computed:
                self._finish(order)
            elif order.store == PEERS and handle is None:
                # With no layer done, the sender only asks for pages. A short prefill ends as soon
                # as it is launched, so it would leave no time for that afterwards.
                self._waiting.append(self._pass_layers(order, 0))
            else:
                self._waiting.append(order)
        for number in orders.closes:
            self._forget(number)

    def layer_done(self, name: str) -> None:
        """Note a layer's end. Layers that come out of order, or never, wait for the step's end."""
        names = self._tensors.layer_names
        done = self._layers_done
        if not self._waiting or done >= self._tensors.target_layers or name != names[done]:
            return
        self._layers_done += 1
        for index, order in enumerate(self._waiting):
            groups = min(self._accesses[order.store].layer_groups, len(names))
            groups_before = layer_groups_done(done, len(names), groups)
            groups_now = layer_groups_done(done + 1, len(names), groups)
            if groups_before < groups_now < groups:
                self._waiting[index] = self._pass_layers(order, done + 1)

    def end_step(self) -> None:
        for order in self._waiting:
            self._finish(order)
        self._waiting = []

    def take_answers(self) -> list[int]:
        answers = []
        while self._answers:
            answers.append(self._answers.popleft())
        return answers

    def take_token_refused(self) -> bool:
        if not self._is_token_refused:
            return False
        self._is_token_refused = False
        return True

    def reset(self) -> None:
        """Fail each open save, whose earlier KV may be of other weights than its later."""
        self._failed.update(self._handles)

    def _forget(self, number: int) -> Handle | None:
        self._failed.discard(number)
        return self._handles.pop(number, None)

    def _pass_layers(self, order: SaveOrder, layers_done: int) -> SaveOrder:
        """Pass some of a step's layers, with its tokens. Return the order without those tokens."""
        self._extend(order, layers_done)
        return order._replace(fresh=order.fresh._replace(tokens=[]))

    def _finish(self, order: SaveOrder) -> None:
        """Pass the rest of a step. Only this last call is answered, for the earlier ones too."""
        future = self._extend(order, None)
        if future is None:
            self._answers.append(order.number)
            return
        future.blocks_free.add_done_callback(functools.partial(self._has_been_read, order.number))
        future.add_done_callback(functools.partial(self._has_ended, order))

    def _extend(self, order: SaveOrder, layers_done: int | None) -> SendFuture | None:
        """Return None if the save has failed. Nothing reads its blocks any more then."""
        access = self._accesses[order.store]
        handle = self._handles.get(order.number)
        if order.number in self._handles and order.number not in self._failed:
            try:
                if handle is None:
                    handle = access.open(order)
                    self._handles[order.number] = handle
                return access.extend(handle, order, layers_done)
            except PDError as error:
                level = logging.DEBUG if isinstance(error, Cancelled) else logging.WARNING
                message = "request %r cannot go to the %s: %s"
                log.log(level, message, order.request_id, order.store, error)
                self._failed.add(order.number)
        if handle:
            handle.cancel()
        return None

    def _has_been_read(self, number: int, _: object) -> None:
        self._on_news()
        self._answers.append(number)

    def _has_ended(self, order: SaveOrder, future: Future[object]) -> None:
        error = future.exception()
        if isinstance(error, TokenRefused):
            self._is_token_refused = True
        self._on_news()
        # A sender logs its own failures, and the cache's client logs a server that is away.
        if order.store == PEERS or isinstance(error, Cancelled):
            return
        if isinstance(error, PDError) and not error.retryable:
            message = "request %r was not saved to the %s: %s"
            log.warning(message, order.request_id, order.store, error)
