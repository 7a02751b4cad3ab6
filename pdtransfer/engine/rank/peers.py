"""A rank's access to other engines."""

from __future__ import annotations

import functools
import logging
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace

from pdtransfer.config import PDConfig
from pdtransfer.contract import AwaitedTransfer, RankPorts
from pdtransfer.core.actions import Tables
from pdtransfer.core.base import SendFuture
from pdtransfer.core.receive.inbound import Begun, Claim
from pdtransfer.core.spec import TransferSpec
from pdtransfer.engine import roles
from pdtransfer.engine.orders import (
    ClaimOrder,
    LoadOrder,
    Orders,
    Ports,
    RequestPrompt,
    SaveOrder,
    StoredAs,
)
from pdtransfer.engine.rank.base import Access, Handle, RankTensors, RankWeights
from pdtransfer.engine.staged_flag import flag_writer
from pdtransfer.errors import PDError
from pdtransfer.receiver import Receiver
from pdtransfer.sender import Sender
from pdtransfer.stats import Stats

log = logging.getLogger("pdtransfer.engine")

# These are this process's receivers. An engine with one rank has its scheduler here too.
RECEIVERS: dict[RankPorts, Receiver] = {}


class PeerAccess(Access):
    """A Sender, a Receiver, both or neither. The scheduler orders only what they can do."""

    def __init__(
        self,
        config: PDConfig,
        tensors: RankTensors,
        weights: RankWeights,
        *,
        fingerprint: Mapping[str, str],
        reuse: bool,
    ) -> None:
        self._tensors = tensors
        self._weights = weights
        self.layer_groups = config.pd_layer_groups if config.use_layerwise else 1
        self.ports = Ports()
        self.ends: dict[str, Sender | Receiver] = {}
        # The key is the request's id.
        self._claims: dict[str, Claim] = {}
        # The receiver's thread appends each claim's answer, after its request's id.
        self._begun: deque[tuple[str, Begun | None]] = deque()
        config = replace(config, chunk_size=tensors.chunk_size(config.chunk_size))
        with ExitStack() as stack:
            if roles.sends(config):
                sender = Sender(
                    config,
                    tensors.groups,
                    tensors.model,
                    ranks=tensors.ranks,
                    total_layers=tensors.total_layers,
                    fingerprint=fingerprint,
                )
                self._sender = stack.enter_context(sender)
                self.ends["sender"] = sender
                self.ports.sender = sender.listen()
            if roles.receives(config):
                receiver = Receiver(
                    config,
                    tensors.groups,
                    tensors.model,
                    ranks=tensors.ranks,
                    fingerprint=fingerprint,
                    reuse=reuse,
                )
                self._receiver = stack.enter_context(receiver)
                self.ends["receiver"] = receiver
                receiver.leave_room_for_streams()
                self.ports.receiver = (receiver.host, receiver.init_port, receiver.alloc_port)
                RECEIVERS[self.ports.receiver] = receiver
                stack.callback(RECEIVERS.pop, self.ports.receiver)
            self._open = stack.pop_all()

    def begin_step(self, orders: Orders) -> None:
        for end in self.ends.values():
            end.note_step(orders.has_work, orders.room, computes=orders.computes)
        # Each transfer comes to every rank, so the first can speak for all.
        if orders.staged_flag and self._tensors.ranks.rank == 0:
            writer = flag_writer(orders.staged_flag)
            if writer:
                self._receiver.watch_staged(writer)
        try:
            for spec in orders.promises:
                self._sender.promise(spec)
            for spec in orders.withdrawals:
                self._sender.withdraw(spec)
        except PDError as error:
            log.warning("decoders cannot be told of the queue: %s", error)
        for request_id, order in orders.claims.items():
            self._claim(request_id, order)

    def take_begun(self) -> dict[str, list[Begun | None]]:
        begun = {}
        while self._begun:
            request_id, answer = self._begun.popleft()
            begun[request_id] = [answer]
        return begun

    def give_up(self, orders: Orders) -> None:
        """Let go of the KV that no request needs. The step's loads must have pinned theirs."""
        try:
            for prompt, awaited in orders.declines:
                # A load of nothing unpins the chunks, and tells the sender to skip the rest.
                count = len(prompt.tokens)
                self._load(prompt, awaited, count, self._tensors.no_tables(count))
            for awaited in orders.releases:
                self._receiver.release(awaited.req_id, sources=awaited.sources)
        except PDError as error:
            log.warning("KV that no request needs stays until its lease ends: %s", error)
        for request_id in orders.dropped_claims:
            if claim := self._claims.pop(request_id, None):
                self._receiver.drop_claim(claim)

    def look_up(self, request_id: str, prompt: RequestPrompt) -> int:
        """Return how many of a prompt's leading tokens lie in the receiver's pool."""
        prompt = self._weights.as_loaded(prompt)
        try:
            return self._receiver.lookup(prompt.tokens, extras=prompt.extras)
        except PDError as error:
            log.warning("request %r: a lookup failed: %s", request_id, error)
            return 0

    def load(self, order: LoadOrder) -> Future[int]:
        assert not isinstance(order.source, StoredAs)
        tables = self._tensors.tables(order.blocks)
        return self._load(order.prompt, order.source, order.start, tables)

    def open(self, order: SaveOrder) -> Handle:
        assert isinstance(order.target, TransferSpec)
        return self._sender.open(order.target, extras=self._weights.as_loaded(order.fresh).extras)

    def extend(self, handle: Handle, order: SaveOrder, layers_done: int | None) -> SendFuture:
        tables = self._tensors.tables(order.blocks)
        return handle.extend(order.fresh.tokens, tables, layers_done=layers_done)

    def reset(self, fingerprint: Mapping[str, str] | None) -> None:
        """Forget all KV and fail its transfers. With a `fingerprint`, pair under that one."""
        for end in self.ends.values():
            end.reset(fingerprint)

    def stats(self) -> dict[str, Stats]:
        return {role: end.stats() for role, end in self.ends.items()}

    def close(self) -> None:
        self._open.close()

    def _claim(self, request_id: str, order: ClaimOrder) -> None:
        begun = None
        try:
            if isinstance(order, RequestPrompt):
                extras = self._weights.as_loaded(order).extras
                claim = self._receiver.claim_staged(order.tokens, extras=extras)
            else:
                claim, begun = self._receiver.claim(order.req_id, sources=order.sources)
        except PDError as error:
            log.warning("request %r cannot claim its KV: %s", request_id, error)
            self._begun.append((request_id, None))
            return
        self._claims[request_id] = claim
        if begun:
            begun.add_done_callback(functools.partial(self._has_begun, request_id, claim))

    def _has_begun(self, request_id: str, claim: Claim, begun: Future[Begun]) -> None:
        if self._claims.get(request_id) is claim:
            self._begun.append((request_id, None if begun.exception() else begun.result()))

    def _load(
        self, prompt: RequestPrompt, awaited: AwaitedTransfer | None, start: int, tables: Tables
    ) -> Future[int]:
        prompt = self._weights.as_loaded(prompt)
        return self._receiver.load(
            prompt.tokens,
            tables,
            req_id=awaited.req_id if awaited else None,
            start=start,
            extras=prompt.extras,
            sources=awaited.sources if awaited else (),
        )
