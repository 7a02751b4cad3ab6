"""PDTransferConnector, which here notes each event on a request's way. See marks.py."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from vllm.v1.request import Request

from benchmarks.marks import after, before, mark, saying
from pdtransfer import Receiver
from pdtransfer.cache.client.client import CacheClient, CacheTransfer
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
    _request: Request | None = None  # The scheduler has one request at a time.
    _step = ""  # This names the worker's present step, if that is to be noted.

    @functools.cached_property
    def _side(self) -> str:
        return _SIDES[self._kv_transfer_config.kv_role]

    @functools.cached_property
    def _gpu(self) -> _GpuClock | None:
        return _GpuClock() if connector.current_platform.is_cuda() else None

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        def note(request: Request, _: None) -> None:
            mark(f"{self._side}'s scheduler", f"has token {request.num_output_tokens}")

        after(Request, "append_output_token_ids", note)
        super().bind_kv_cache_manager(kv_cache_manager)

    def on_new_request(self, request: Request) -> None:
        mark(f"{self._side}'s scheduler", "gets the request")
        self._request = request
        super().on_new_request(request)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        orders = super().build_connector_meta(scheduler_output)
        orders.marked_step = _step_name(self._request, scheduler_output.total_num_scheduled_tokens)
        if orders.loads:
            mark(f"{self._side}'s scheduler", "orders the load")
        if orders.marked_step:
            mark(f"{self._side}'s scheduler", f"has scheduled {orders.marked_step}")
        return orders

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.finished_recving:
            mark(f"{self._side}'s scheduler", "hears of the load")
        super().update_connector_output(connector_output)

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        self._step = connector_metadata.marked_step
        if connector_metadata.loads:
            mark(f"{self._side}'s worker", "begins the load")
        self._mark_step("begins", "begins")
        super().bind_connector_metadata(connector_metadata)

    def wait_for_save(self) -> None:
        self._mark_step("has launched", "ends")
        super().wait_for_save()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        if results.finished_recving:
            mark(f"{self._side}'s worker", "reports the load")
        return results

    def _mark_step(self, of_worker: str, of_gpu: str) -> None:
        if self._step:
            mark(f"{self._side}'s worker", f"{of_worker} {self._step}")
            if self._gpu:
                self._gpu.mark(f"{self._side}'s GPU", f"{of_gpu} {self._step}")


def _step_name(request: Request | None, scheduled: int) -> str:
    """A decoder that takes the prefiller's token has no step for the first token."""
    if request is None or not scheduled:
        return ""
    left = request.num_prompt_tokens - request.num_computed_tokens
    if left <= 0:
        return "the second token's step"
    if left <= scheduled:
        return "the first token's step"
    return "" if request.num_computed_tokens else "the prompt's first step"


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
before(CacheTransfer, "extend", saying("engine's worker", "orders the last save"))
after(CacheTransfer, "extend", _at_its_end("cache client", "has saved all"))
after(Receiver, "load", _at_its_end("receiver", "has verified all"))
after(CacheClient, "load", _at_its_end("cache client", "has verified all"))
