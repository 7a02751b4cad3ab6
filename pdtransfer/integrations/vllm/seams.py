"""The seams into vLLM's engine, for which it has no hook. Each is checked at start-up.

Unlike the events in hooks.py, none guards against wrong KV. So an engine whose vLLM lacks one
still starts, and says in its log what it does less well.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import logging
import threading
import time
import weakref
import zlib
from collections.abc import Container, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from pdtransfer.contract import ReplyParams
from pdtransfer.core.messages import FirstToken
from pdtransfer.errors import ConfigError
from pdtransfer.integrations.vllm import compat, hooks
from pdtransfer.integrations.vllm.compat import RequestStatus

log = logging.getLogger("pdtransfer.vllm")

_SEAMS = "pd_seams"  # It is an attribute of the scheduler's KV cache manager.
# vLLM keeps a loading request's reservation in the first. From 0.36 on it may be in the second.
_INFLIGHT = "_inflight_prefills"
_PARKED = "_parked_reserved_blocks"
_EVENTS = "kv_event_queue"  # The block pool keeps its unpublished events there.

# The hand-over uses these names of vLLM's. A method has the parameters that it begins with.
_HAND_OVER_USES = {
    "v1.engine.core EngineCoreProc._process_engine_step": "",
    "v1.engine.core EngineCoreProc._attach_weight_version": "outputs",
    "v1.core.sched.scheduler Scheduler.update_from_output": "scheduler_output model_runner_output",
    "v1.core.sched.scheduler Scheduler.finish_requests": "request_ids finished_status",
    "v1.core.sched.scheduler Scheduler._handle_blocked_waiting_request": "request",
    "v1.structured_output StructuredOutputManager.accept_tokens": "request new_token_ids",
    "v1.request Request.append_output_token_ids": "token_ids",
    "v1.metrics.stats PrefillStats.set": """num_prompt_tokens num_local_cached_tokens
        num_external_cached_tokens""",
    "v1.outputs LogprobsLists.slice_request": "req_idx",
    "v1.engine EngineCoreEvent.new_event": "",
    "v1.core.sched.utils check_stop": "max_model_len",
}
_OLD_RUNNER_USES = {"v1.worker.gpu_input_batch InputBatch.add_request": "request"}
# A first token needs no field of an output but these. A further one might have to come with it.
_OUTPUT_FIELDS = """request_id new_token_ids new_logprobs finish_reason stop_reason events
    kv_transfer_params trace_headers prefill_stats new_prompt_logprobs_tensors pooling_output
    ec_transfer_params routed_experts num_nans_in_logits mm_cache_miss_hashes new_sampling_mask
    spec_decode_metrics prompt_token_id_logprobs error watermarking aux_objects""".split()
# An engine whose step has computed nothing sleeps for so long.
_REST_S = 0.001
# A load's end takes one step to be reported, and under asynchronous scheduling one to be heard.
_RESTS_SKIPPED = 2


class End(NamedTuple):
    """How vLLM ends a request."""

    status: RequestStatus
    stop_reason: int | str | None


class Output:
    """One request's part of what a step passes on to its clients."""

    def __init__(self, batch: Any, index: int) -> None:
        self._batch = batch
        self._index = index
        self._theirs = batch.outputs[index]
        self.request_id: str = self._theirs.request_id
        self.has_tokens = bool(self._theirs.new_token_ids)
        self.is_last = self._theirs.finish_reason is not None
        self.reply: dict[str, Any] | None = self._theirs.kv_transfer_params

    def first_token(self, logprobs: int | None) -> FirstToken:
        """Return the first of the tokens, with so many `logprobs` besides its own."""
        token = self._theirs.new_token_ids[0]
        if logprobs is None:
            return FirstToken(token=token)
        if hasattr(self._theirs, "new_logprobs"):
            rows = self._theirs.new_logprobs
        else:  # vLLM 0.36 packs all of a step's together.
            rows = self._batch.packed_logprobs.slice_request(self._index, 1)
        return FirstToken(
            token=token,
            logprob_tokens=rows.logprob_token_ids[0, : logprobs + 1].tolist(),
            logprobs=rows.logprobs[0, : logprobs + 1].tolist(),
            rank=int(rows.sampled_token_ranks[0]),
        )


class StepWatcher(Protocol):
    """What takes part in an engine's steps, to hand first tokens over."""

    # vLLM must not run these requests, even if their KV has landed.
    held_back: Container[str]
    # The outputs of these requests are shown to `has_output`.
    watched: Container[str]

    def will_step(self) -> None: ...
    def has_output(self, output: Output) -> None: ...


class Seams:
    """One connector's view of its scheduler."""

    def __init__(self, manager: Any) -> None:
        """`manager` is the KV cache manager, by which a scheduler finds its own seams."""
        from vllm.v1.core.sched.scheduler import Scheduler
        from vllm.v1.engine.core import EngineCore, EngineCoreProc

        self.is_paused = False
        # The pause takes effect only when the requests that have blocks have ended.
        self.pause_drains = False
        # The pause ends in a reset, which needs all blocks free. Unless we see otherwise, it may.
        self.pause_clears = True
        # The scheduler is known from its first request on, if its reservations are as we expect.
        self.scheduler: Any = None
        # The engine is known from its first step on, if a watcher waits for it. An engine in its
        # client's process has no loop of its own, and stays unknown.
        self._core: Any = None
        self._watcher: StepWatcher | None = None
        setattr(manager, _SEAMS, [*getattr(manager, _SEAMS, ()), self])
        _watch_pause_state(Scheduler)
        _watch_pause_calls(EngineCore)
        _watch_pause_calls(EngineCoreProc)
        _find_reservations(Scheduler)
        _shorten_rests(inspect.getmodule(EngineCoreProc))

    @property
    def can_unreserve(self) -> bool:
        return self.scheduler is not None

    def unreserve(self, request: Any) -> None:
        """A request has given its blocks back, but vLLM goes on reserving its whole prompt.

        vLLM 0.36 reserves it anew when it hears of the load's end, so this must come after that.
        """
        getattr(self.scheduler, _INFLIGHT).discard(request)
        if hasattr(self.scheduler, _PARKED):
            self.scheduler._unreserve_parked(request)

    # ---- the hand-over of first tokens

    def watch_steps(self, watcher: StepWatcher) -> None:
        """Call this only if `hand_over_misfit` has found nothing."""
        from vllm.v1.engine.core import EngineCoreProc

        self._watcher = watcher
        _watch_steps(EngineCoreProc)

    @property
    def hands_over(self) -> bool:
        return self._core is not None

    @property
    def is_frozen(self) -> bool:
        """Tell whether a pause lets no request go on."""
        return self.is_paused and not self.pause_drains

    @property
    def running_requests(self) -> int:
        return len(self._core.scheduler.running)

    @property
    def has_one_connector(self) -> bool:
        return self.hands_over and hasattr(self._core.scheduler.connector, "planner")

    def emit(
        self,
        request: Any,
        token: FirstToken,
        *,
        own_tokens: int,
        end: End | None = None,
        reply: ReplyParams | None = None,
    ) -> None:
        """Pass a request's first token on to its client. This changes nothing in the scheduler, so
        any thread may call it. The prompt's other tokens than `own_tokens` count as transferred."""
        from vllm.v1 import engine
        from vllm.v1.metrics.stats import PrefillStats

        stats = PrefillStats()
        stats.set(request.num_prompt_tokens, own_tokens, request.num_prompt_tokens - own_tokens)
        # The request's time in the queue must not end after its first token.
        scheduled = engine.EngineCoreEvent.new_event(engine.EngineCoreEventType.SCHEDULED)
        output = engine.EngineCoreOutput(
            request_id=request.request_id,
            new_token_ids=[token.token],
            events=[*request.events, scheduled] if request.events else None,
            prefill_stats=stats,
            trace_headers=request.trace_headers,
        )
        if end:
            output.finish_reason = RequestStatus.get_finished_reason(end.status)
            output.stop_reason = end.stop_reason
            output.kv_transfer_params = (reply and reply.to_dict()) or None
        batch = engine.EngineCoreOutputs(outputs=[output])
        if token.logprobs:
            _add_logprobs(batch, token)
        self._core._attach_weight_version({request.client_index: batch})
        self._core.output_queue.put_nowait((request.client_index, batch))

    def append(self, request: Any, token: int) -> End | None:
        """Do to a waiting request what vLLM does with a sampled token, but for ending it."""
        from vllm.v1.core.sched.utils import check_stop

        scheduler = self._core.scheduler
        waiting = request.status
        request.append_output_token_ids(token)
        check_stop(request, scheduler.max_model_len)
        if not scheduler.structured_output_manager.accept_tokens(request, [token]):
            request.status = RequestStatus.FINISHED_ERROR
        end = End(request.status, request.stop_reason) if request.is_finished() else None
        # `finish_requests` goes by the status, to keep the blocks of a load that is under way.
        request.status = waiting
        if hasattr(scheduler, "_refresh_queued_workload"):
            scheduler._refresh_queued_workload(request)
        return end

    def finish(self, request: Any, end: End) -> None:
        self._core.scheduler.finish_requests(request.request_id, end.status)

    def _will_step(self, core: Any) -> None:
        if self._watcher is None:
            return
        if self._core is None:
            self._core = weakref.proxy(core)
            _watch_scheduler(core.scheduler, self._watcher)
        self._watcher.will_step()


def _seams_of(scheduler: Any) -> list[Seams]:
    return getattr(scheduler.kv_cache_manager, _SEAMS, [])


def _fits(owner: Any, name: str, first_parameters: str) -> bool:
    try:
        hooks.checked_method(owner, name, first_parameters)
    except ConfigError:
        return False
    return True


@functools.cache
def _watch_pause_state(scheduler_class: Any) -> None:
    def has_set(_: object, scheduler: Any, pause_state: Any) -> None:
        for seams in _seams_of(scheduler):
            seams.is_paused = pause_state.name != "UNPAUSED"
            seams.pause_drains = pause_state.name == "PAUSED_NEW"

    if _fits(scheduler_class, "set_pause_state", "pause_state"):
        hooks.wrap(scheduler_class, "set_pause_state", after=has_set)
    else:
        log.warning("this vLLM's pauses cannot be seen, so they wait for transfers, or end them")


@functools.cache
def _watch_pause_calls(core_class: Any) -> None:
    def will_pause(core: Any, mode: str = "", clear_cache: bool = True, *_: Any, **__: Any) -> None:
        for seams in _seams_of(core.scheduler):
            seams.pause_clears = clear_cache

    if "pause_scheduler" not in vars(core_class):
        return
    if _fits(core_class, "pause_scheduler", "mode clear_cache"):
        hooks.wrap(core_class, "pause_scheduler", before=will_pause)
    else:
        log.warning("this vLLM's pauses end waiting transfers, even without clear_cache")


@functools.cache
def _find_reservations(scheduler_class: Any) -> None:
    def will_add(scheduler: Any, request: Any) -> None:
        for seams in _seams_of(scheduler):
            seams.scheduler = weakref.proxy(scheduler)

    if _reserves_as_expected(scheduler_class) and _fits(scheduler_class, "add_request", "request"):
        hooks.wrap(scheduler_class, "add_request", before=will_add)
    else:
        log.warning(
            "this vLLM's scheduler cannot take a load's blocks back, so a decoder computes each "
            "prompt that its prefiller preempts"
        )


def _reserves_as_expected(scheduler_class: Any) -> bool:
    """Tell whether vLLM sums its reservations only from what `Seams.unreserve` empties."""
    summing = getattr(scheduler_class, "_inflight_prefill_reserved_blocks", None)
    if summing is None:
        return False
    read = {name for name in summing.__code__.co_names if name.startswith("_")}
    if _PARKED in read and _fits(scheduler_class, "_unreserve_parked", "request"):
        read.remove(_PARKED)
    return read == {_INFLIGHT}


# ---- the hand-over of first tokens


def hand_over_misfit(vllm: Any) -> str | None:
    """Say which of the hand-over's seams is missing or has changed, if any."""
    try:
        return next(_misfits(vllm), None)
    except (ImportError, AttributeError) as error:
        return f"a name is missing ({error})"


def _misfits(vllm: Any) -> Iterator[str]:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, core

    uses = _HAND_OVER_USES | (_OLD_RUNNER_USES if compat.has_old_runner(vllm) else {})
    for place, parameters in uses.items():
        module, name = place.split()
        *owners, method = name.split(".")
        owner = functools.reduce(getattr, owners, importlib.import_module(f"vllm.{module}"))
        if not _fits(owner, method, parameters):
            yield f"{name} is missing or has changed"
    fields = {*EngineCoreOutput.__struct_fields__}
    for name in sorted(fields.difference(_OUTPUT_FIELDS)):
        yield f"EngineCoreOutput.{name} is new"
    if not fields.union(EngineCoreOutputs.__struct_fields__) & {"new_logprobs", "packed_logprobs"}:
        yield "logprobs travel in a new way"
    if not _mentions(core.EngineCoreProc._process_engine_step, "output_queue"):
        yield "a step's outputs travel in a new way"
    if not _mentions(Scheduler.schedule, "_handle_blocked_waiting_request"):
        yield "a request cannot be held back"
    if not _mentions(Scheduler.schedule, "running"):
        yield "the running requests cannot be counted"


def _mentions(function: Any, name: str) -> bool:
    return name in inspect.unwrap(function).__code__.co_names


def _add_logprobs(batch: Any, token: FirstToken) -> None:
    from vllm.v1.outputs import LogprobsLists

    rows = LogprobsLists(
        logprob_token_ids=np.array([token.logprob_tokens], np.int32),
        logprobs=np.array([token.logprobs], np.float32),
        sampled_token_ranks=np.array([token.rank], np.int64),
    )
    (output,) = batch.outputs
    if hasattr(output, "new_logprobs"):
        output.new_logprobs = rows
    else:
        batch.packed_logprobs = rows._replace(cu_num_generated_tokens=[0])


@functools.cache
def _watch_steps(core_class: Any) -> None:
    def will_step(core: Any) -> None:
        for seams in _seams_of(core.scheduler):
            seams._will_step(core)

    hooks.wrap(core_class, "_process_engine_step", before=will_step)


def _watch_scheduler(scheduler: Any, watcher: StepWatcher) -> None:
    """The object's methods are wrapped, since its class may be a user's own."""
    may_go_on = scheduler._handle_blocked_waiting_request

    def unless_held_back(request: Any) -> Any:
        is_loading = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        return not (is_loading and request.request_id in watcher.held_back) and may_go_on(request)

    def has_updated(batches: Mapping[int, Any], *_: Any, **__: Any) -> None:
        for batch in batches.values() if watcher.watched else ():
            for index, output in enumerate(batch.outputs):
                if output.request_id in watcher.watched:
                    watcher.has_output(Output(batch, index))

    scheduler._handle_blocked_waiting_request = unless_held_back
    hooks.wrap(scheduler, "update_from_output", after=has_updated)


# ---- KV events


def can_describe_blocks(manager: Any) -> bool:
    pool = manager.block_pool
    parameters = "request num_cached_blocks block_size kv_cache_group_id"
    return _fits(type(pool), "emit_cached_block_events", parameters) and hasattr(pool, _EVENTS)


def event_of(manager: Any, request: Any, blocks: int, block_tokens: int, group: int) -> Any:
    """Return vLLM's own BlockStored for a request's first blocks, which it must not publish."""
    pool = manager.block_pool
    pending = getattr(pool, _EVENTS)
    setattr(pool, _EVENTS, [])
    try:
        pool.emit_cached_block_events(request, blocks, block_tokens, group)
        (event,) = manager.take_events()
    finally:
        setattr(pool, _EVENTS, pending)
    return event


# ---- the engine's rests


class _Bell:
    """Cuts short the rests that an engine takes between steps that compute nothing."""

    def __init__(self) -> None:
        self.rung = threading.Event()
        self._rests_to_skip = 0

    def sleep(self, seconds: float) -> None:
        if seconds > _REST_S:
            time.sleep(seconds)
        elif self.rung.wait(0 if self._rests_to_skip else seconds):
            self.rung.clear()
            self._rests_to_skip = _RESTS_SKIPPED
        elif self._rests_to_skip:
            self._rests_to_skip -= 1


_BELL = _Bell()


@functools.cache
def _shorten_rests(core_module: Any) -> None:
    if getattr(core_module, "time", None) is time:
        core_module.time = SimpleNamespace(**vars(time) | {"sleep": _BELL.sleep})
    else:
        log.warning("this vLLM's engine cannot be woken, so it may hear of a load 1 ms late")


def wake() -> None:
    """Have this process's engine take its next steps at once. Any thread may call this."""
    _BELL.rung.set()


# ---- vLLM's old model runner, which gives a new request no output tokens

_for_old_runner: dict[str, int] = {}


def tell_old_runner(first_tokens: Mapping[str, int]) -> None:
    """Call this in a worker, before its runner takes in the step's new requests."""
    if not first_tokens:
        return
    if not _watch_old_runner.cache_info().currsize:
        # Both engines start with one seed, so a second token could repeat its first one's draw.
        torch.manual_seed(zlib.crc32(ascii(min(first_tokens)).encode()))
    _watch_old_runner()
    _for_old_runner.update(first_tokens)


@functools.cache
def _watch_old_runner() -> None:
    from vllm.v1.worker.gpu_input_batch import InputBatch

    def will_add(batch: Any, request: Any) -> None:
        if request.req_id in _for_old_runner:
            request.output_token_ids.append(_for_old_runner.pop(request.req_id))

    hooks.wrap(InputBatch, "add_request", before=will_add)
