"""PDTransferConnector, which here notes each event on a request's way. See marks.py."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from benchmarks.marks import after, before, mark, saying
from pdtransfer import Receiver
from pdtransfer.cache.client.client import CacheClient
from pdtransfer.cache.client.index import CacheIndex
from pdtransfer.core.receive.machine import ReceiverMachine
from pdtransfer.core.send.machine import SenderMachine
from pdtransfer.integrations.vllm import connector
from pdtransfer.memory.stream import Stream
from pdtransfer.runtime.agent import Agent
from pdtransfer.runtime.mover import Mover

_ON_THE_WAY = "AllocRequest", "AllocResponse", "CommitRequest", "PullRequest"
_SIDES = {"kv_producer": "prefiller", "kv_consumer": "decoder", "kv_both": "engine"}


class _GpuClock:
    """Puts CUDA events on the host's clock."""

    def __init__(self) -> None:
        self._stream, self._first = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True)
        self._first.record(self._stream)
        self._first_at = float("inf")

    def mark(self, who: str, what: str) -> None:
        """When the current stream gets here."""
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        mark(who, what, functools.partial(self._time_of, event))

    def _time_of(self, event: torch.cuda.Event) -> float:
        now = torch.cuda.Event(enable_timing=True)
        event.synchronize()
        now.record(self._stream)
        now.synchronize()
        # The host hears of an event only late, so the earliest estimate is the best.
        self._first_at = min(self._first_at, time.monotonic() - self._first.elapsed_time(now) / 1e3)
        return self._first_at + self._first.elapsed_time(event) / 1e3


class PDTransferConnector(connector.PDTransferConnector):
    _computes = False  # in the worker's present step

    @functools.cached_property
    def _side(self) -> str:
        return _SIDES[self._kv_transfer_config.kv_role]

    @functools.cached_property
    def _gpu(self) -> _GpuClock | None:
        return _GpuClock() if connector.current_platform.is_cuda() else None

    def on_new_request(self, request: Any) -> None:
        mark(f"{self._side}'s scheduler", "gets the request")
        super().on_new_request(request)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        orders = super().build_connector_meta(scheduler_output)
        orders.computes = scheduler_output.total_num_scheduled_tokens > 0
        if orders.loads:
            mark(f"{self._side}'s scheduler", "orders the load")
        if orders.computes:
            mark(f"{self._side}'s scheduler", "has scheduled the last step")
        return orders

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.finished_recving:
            mark(f"{self._side}'s scheduler", "hears of the load")
        super().update_connector_output(connector_output)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> Any:
        mark(f"{self._side}'s scheduler", "has the token")
        return super().request_finished_all_groups(request, block_ids)

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        self._computes = connector_metadata.computes
        if connector_metadata.loads:
            mark(f"{self._side}'s worker", "begins the load")
        self._mark_step("begins the last step", "begins the last step")
        super().bind_connector_metadata(connector_metadata)

    def wait_for_save(self) -> None:
        self._mark_step("has launched it", "ends it")
        super().wait_for_save()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        if results.finished_recving:
            mark(f"{self._side}'s worker", "reports the load")
        return results

    def _mark_step(self, of_worker: str, of_gpu: str) -> None:
        if self._computes:
            mark(f"{self._side}'s worker", of_worker)
            if self._gpu:
                self._gpu.mark(f"{self._side}'s GPU", of_gpu)


def _note_message(who: str, message: object) -> None:
    if (name := type(message).__name__) in _ON_THE_WAY:
        mark(who, f"gets the last {name}")


def _on_its_loop(what: str) -> Callable[..., None]:
    """A loop's thread has the name of its role."""
    return lambda *_: mark(threading.current_thread().name.removeprefix("pd-"), what)


def _at_its_end(who: str, what: str) -> Callable[[object, Future[Any]], None]:
    return lambda _, future: future.add_done_callback(saying(who, what))


before(SenderMachine, "on_request", lambda _, caller, x, now: _note_message("sender", x))
before(SenderMachine, "on_reply", lambda _, host, port, x, now: _note_message("sender", x))
before(ReceiverMachine, "on_request", lambda _, caller, x, now: _note_message("receiver", x))
after(Stream, "pack", _on_its_loop("has launched the last pack"))
before(Agent, "post", _on_its_loop("posts the last write"))
before(Mover, "_unpack", _on_its_loop("begins to launch the last unpack"))
after(Stream, "unpack", _on_its_loop("has launched the last unpack"))
before(CacheIndex, "lookup", saying("engine's scheduler", "asks the cache"))
after(CacheIndex, "lookup", _at_its_end("cache client", "has the answer"))
after(Receiver, "load", _at_its_end("receiver", "has verified all"))
after(CacheClient, "load", _at_its_end("cache client", "has verified all"))
