"""A scheduler's thread and sockets for first tokens. It only dials, and opens no port."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import msgspec
from prometheus_client.core import CounterMetricFamily, Metric

from pdtransfer.config import PDConfig
from pdtransfer.contract import RankPorts
from pdtransfer.core.courier import CourierMachine, Pigeonhole
from pdtransfer.core.messages import FirstToken
from pdtransfer.core.spec import TransferSpec
from pdtransfer.engine.rank.peers import RECEIVERS
from pdtransfer.runtime.loop import Loop, limits_of
from pdtransfer.runtime.network.access import Dialling


class Collection(NamedTuple):
    # The Future's callbacks run on another thread.
    token: Future[FirstToken]
    stop: Callable[[], None]


class FirstTokenFigures(msgspec.Struct):
    """What became of the first tokens of the requests that awaited a transfer."""

    outcomes: dict[str, int] = {}
    # vLLM counts a prompt at its first token, so it takes these for transferred.
    recomputed_tokens: int = 0

    def count(self, outcome: str) -> None:
        self.outcomes[outcome] = self.outcomes.get(outcome, 0) + 1

    def families(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "pdtransfer_first_tokens",
            "Requests that took their prefiller's token, or why they did not.",
            labels=["outcome"],
        )
        for outcome, count in self.outcomes.items():
            requests.add_metric([outcome], count)
        yield requests
        yield CounterMetricFamily(
            "pdtransfer_recomputed_tokens",
            "Tokens of prompts that were computed after their prefiller's token had gone out.",
            value=self.recomputed_tokens,
        )


class Courier:
    def __init__(self, config: PDConfig) -> None:
        self._config = config
        self._dialling = Dialling(config)
        self._machine = CourierMachine(limits_of(config))
        self._loop = Loop("courier", config)
        self._loop.start(self._machine)

    def post(self, spec: TransferSpec, token: FirstToken) -> None:
        """Send a token to a transfer's decoder. The ranks report one that may not be dialled."""
        address = spec.addresses[0]
        if not self._dialling.receiver_refusal(address):
            place = Pigeonhole(host=address.host, port=address.alloc_port, req_id=spec.req_id)
            self._loop.send_at_once(self._machine.post, place, token)

    def collect(self, first_rank: RankPorts, req_id: str) -> Collection:
        """Await a token at this engine's own first rank."""
        if receiver := RECEIVERS.get(first_rank):
            stop = functools.partial(receiver.stop_waiting_for_token, req_id)
            return Collection(token=receiver.wait_for_token(req_id), stop=stop)
        host, _, alloc_port = first_rank
        if self._config.pd_advertised_host:
            host = self._config.pd_peer_host  # The advertised one may lead here only from outside.
        place = Pigeonhole(host=host, port=alloc_port, req_id=req_id)
        future: Future[FirstToken] = self._loop.track(Future())
        self._loop.call(self._machine.collect, place, future)
        stop = functools.partial(self._loop.call, self._machine.stop_collecting, place)
        return Collection(token=future, stop=stop)

    def close(self) -> None:
        self._loop.close()
