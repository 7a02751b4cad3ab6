"""Gets one request's KV to one decoder. Whatever goes wrong here costs only a recompute."""

from __future__ import annotations

import asyncio
import logging
import os
from enum import Enum, auto
from time import monotonic
from typing import Any

from pdtransfer.proxy.fleet.description import excerpt
from pdtransfer.proxy.fleet.engine import Complaint, Engine, EngineFailed
from pdtransfer.proxy.fleet.reports import Arrival, disagg_spec
from pdtransfer.proxy.http.json_fields import Node
from pdtransfer.proxy.request import usage
from pdtransfer.proxy.request.completion import PARAMS, Completion
from pdtransfer.proxy.request.context import ATTEMPTS, Context
from pdtransfer.proxy.request.forwarded import Forwarded
from pdtransfer.proxy.routing.policies import Assignment

logger = logging.getLogger(__name__)

_LINGER_S = 2.0  # A fast decoder can finish before the prefiller's own reply arrives.
# Failures that say something of the pair. Those of the first kind will not pass by themselves.
_LASTING = ("incompatible", "not_allowed")
_OF_THE_PAIR = ("peer_lost", "transfer", "protocol")


class _Verdict(Enum):
    ARRIVED = auto()
    RETRY = auto()
    GIVE_UP = auto()


class Prefill:
    def __init__(
        self,
        context: Context,
        forwarded: Forwarded,
        completion: Completion,
        decoder: Engine,
        first: Assignment[Engine],
    ) -> None:
        self._context = context
        self._forwarded = forwarded
        self._completion = completion
        self._decoder = decoder
        self._ranks = decoder.ranks
        self._timeline = forwarded.timeline
        self.streamed = decoder.role is not None
        self.req_id = self._new_id()
        self.has_arrived = self.has_failed = False
        self._cache_use: usage.CacheUse | None = None
        self._answered = asyncio.Event()
        self._dropped = self._is_served = False
        # Answers that may be the request's fault. They count once the decoder has served it.
        self._refusals: list[tuple[Engine, int, str]] = []
        self._complaints: list[Complaint] = []
        self._timeline.prefiller = first.worker.name
        self._timeline.outcome = "pending"
        self.task = asyncio.create_task(self._run(first))
        context.prefills.add(self.task)
        self.task.add_done_callback(context.prefills.discard)
        self.task.add_done_callback(lambda _: first.finish())  # Even if it never got to run.

    async def corrected(self, answer: bytes, *, is_stream: bool) -> bytes:
        """With the prefiller's use of its cache, unless the decoder did the work."""
        if not (hits := usage.hits_in(self._completion.api, answer, is_stream=is_stream)):
            return answer
        try:
            await asyncio.wait_for(self._answered.wait(), _LINGER_S)
        except asyncio.TimeoutError:
            return answer
        if self._dropped or self._cache_use is None:
            return answer
        return usage.as_the_prefillers(answer, hits, self._cache_use)

    def served(self) -> None:
        """The decoder has accepted the request, so a prefiller that refused it is at fault."""
        self._is_served = True
        while self._refusals:
            prefiller, status, text = self._refusals.pop(0)
            self._failed("prefill", prefiller, "status", f"it answered {status}: {text}")
        for complaint in self._complaints:
            self._context.fleet.uphold(complaint)

    def end(self) -> None:
        """The decoder's call is over. Free whatever either engine still holds for it."""
        if not self._is_served:
            self._abandon()
        elif not self.task.done() and not self._completion.is_background:
            timer = asyncio.get_running_loop().call_later(_LINGER_S, self._abandon)
            self.task.add_done_callback(lambda _: timer.cancel())

    def _new_id(self) -> str:
        """It begins with the request's, so that both engines' logs show that."""
        return f"{self._timeline.safe_id}.{os.urandom(16).hex()}"

    @property
    def _ids(self) -> list[str]:
        return [self.req_id] + [f"{self.req_id}#{i}" for i in range(1, self._completion.prompts)]

    def _abandon(self) -> None:
        self.task.cancel()
        self._drop()

    def _drop(self) -> None:
        # Never to LMCache, whose ports stop for good at a message that they do not know.
        if self.streamed and not self._dropped:
            for req_id in self._ids:
                for rank in self._ranks:
                    self._context.link.cancel(rank.host, rank.alloc_port, req_id)
        self._dropped = True

    async def _run(self, first: Assignment[Engine]) -> None:
        context = self._context
        completion = self._completion
        tried: list[Engine] = []
        assignment: Assignment[Engine] | None = first
        try:
            while assignment is not None:
                tried.append(assignment.worker)
                self._timeline.prefiller = assignment.worker.name
                with context.reports.expect(self._ids, len(self._ranks)) as arrival:
                    verdict = await self._attempt(assignment, arrival)
                if verdict is _Verdict.ARRIVED:
                    self.has_arrived = True
                    assignment.worker.breaker.succeeded()
                    context.fleet.pairing.succeeded((assignment.worker, self._decoder))
                    return self._conclude("streamed" if self.streamed else "staged", arrival)
                if verdict is _Verdict.GIVE_UP or len(tried) == ATTEMPTS:
                    break
                if not self.streamed:  # Late reports of the last attempt must not count.
                    self.req_id = self._new_id()
                choice = completion.blocks, self._decoder, tried, completion.api.needs
                assignment = context.fleet.pick_prefiller(*choice)
            self.has_failed = True
            self._conclude("failed", arrival)
            self._drop()
        finally:
            self._answered.set()
            if self._is_served:
                self.served()

    def _conclude(self, outcome: str, arrival: Arrival) -> None:
        self._context.metrics.prefills.labels(outcome).inc()
        self._timeline.outcome = outcome
        self._timeline.transferred = arrival.ended_at or monotonic()

    async def _attempt(self, assignment: Assignment[Engine], arrival: Arrival) -> _Verdict:
        fleet = self._context.fleet
        prefiller = assignment.worker
        # In the streamed flow the id is spent once a prefiller may have begun to send under it.
        after_start = _Verdict.GIVE_UP if self.streamed else _Verdict.RETRY
        try:
            timeout = self._context.options.prefill_timeout
            status, reply = await prefiller.call(self._post(prefiller), timeout)
        except EngineFailed as failure:
            fleet.suspect(prefiller)
            if arrival.complete:
                return _Verdict.ARRIVED
            self._failed("prefill", prefiller, failure.cause, str(failure))
            self._complaints.append(fleet.complain(prefiller, failure.cause))
            return _Verdict.RETRY if failure.cause == "unreachable" else after_start
        finally:
            assignment.finish()
        if status != 200 and not arrival.complete:
            self._refusals.append((prefiller, status, excerpt(reply)))
            if status >= 500:
                self._complaints.append(fleet.complain(prefiller, status))
            if status in (429, 503):
                return _Verdict.RETRY
            return _Verdict.GIVE_UP if status < 500 else after_start
        self._timeline.prefilled = prefiller.answered_at = monotonic()
        answer = Node(reply)
        self._cache_use = usage.Counts(self._completion.api, answer["usage"]).use
        if type(queue_ms := answer[PARAMS]["pd_queue_ms"].value) in (int, float):
            self._timeline.engine_queue_s = queue_ms / 1e3
        self._answered.set()
        return await self._await_transfer(prefiller, arrival)

    async def _await_transfer(self, prefiller: Engine, arrival: Arrival) -> _Verdict:
        context = self._context
        pair = (prefiller, self._decoder)
        try:
            if not arrival.complete:
                timeout = context.options.transfer_timeout
                await prefiller.call(arrival.wait(), timeout, watched=True)
        except EngineFailed as failure:
            hint = "" if self.streamed else f"; is its pd_proxy_port {context.link.port}?"
            detail = f"no report for decoder ranks {arrival.missing_ranks()}: {failure}{hint}"
            self._failed("transfer", prefiller, failure.cause, detail)
            if failure.cause == "timeout":
                context.fleet.pairing.failed(pair, detail, at_once=True)
        else:
            if (report := arrival.failure) is None:
                return _Verdict.ARRIVED
            self._failed("transfer", prefiller, report.code, report.message)
            if report.code in _LASTING + _OF_THE_PAIR:
                reason = f"transfers fail ({report.code})"  # The message may name the request.
                context.fleet.pairing.failed(pair, reason, at_once=report.code in _LASTING)
        context.fleet.doubt(self._decoder)
        return _Verdict.GIVE_UP

    async def _post(self, prefiller: Engine) -> tuple[int, bytes]:
        spec = disagg_spec(self.req_id, self._ranks, prefiller.facing_host, self._context.link.port)
        params: dict[str, Any] = {"disagg_spec": spec}
        if self.streamed:
            params = {"disagg_spec": spec | {"flow": "streamed"}, "pd_timing": True}
        else:
            params |= self._completion.lmcache_tag(self._decoder.description.model)
        body = self._completion.for_prefiller(params)
        async with self._forwarded.to(prefiller, body, is_prefill=True) as response:
            return response.status, await response.read()

    def _failed(self, stage: str, prefiller: Engine, cause: str, detail: str) -> None:
        self._context.metrics.failed(prefiller.name, stage, cause)
        names = self._timeline.safe_id, stage, prefiller.name, self._decoder.name
        logger.warning("request %s: %s from %s to %s failed: %s", *names, detail)
