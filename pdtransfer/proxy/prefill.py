"""Get one request's KV to one decoder. Whatever goes wrong here costs only a recompute."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Mapping
from typing import Any

from pdtransfer.proxy import usage
from pdtransfer.proxy.completion import Completion
from pdtransfer.proxy.context import ATTEMPTS, Context
from pdtransfer.proxy.engine import Engine, EngineFailed
from pdtransfer.proxy.reports import Arrival
from pdtransfer.proxy.routing import Assignment

logger = logging.getLogger(__name__)

_LINGER_S = 2.0  # A fast decoder can finish before the prefiller's own reply arrives.


class Prefill:
    def __init__(
        self,
        context: Context,
        completion: Completion,
        route: str,
        headers: Mapping[str, str],
        decoder: Engine,
        first: Assignment[Engine],
    ) -> None:
        self._context = context
        self._completion = completion
        self._route = route
        self._headers = headers
        self._decoder = decoder
        self._ranks = decoder.ranks
        self.streamed = decoder.role is not None
        self.req_id = os.urandom(16).hex()
        self._cached_tokens: int | None = None
        self._answered = asyncio.Event()
        self._dropped = False
        self.task = asyncio.create_task(self._run(first))
        context.prefills.add(self.task)
        self.task.add_done_callback(context.prefills.discard)
        self.task.add_done_callback(lambda _: first.finish())  # Even if it never got to run.

    async def cached_tokens(self) -> int | None:
        """The prefiller's own cache hits, or None if the decoder did the work."""
        try:
            await asyncio.wait_for(self._answered.wait(), _LINGER_S)
        except asyncio.TimeoutError:
            return None
        return None if self._dropped else self._cached_tokens

    def end(self, served: bool) -> None:
        """The decoder's call is over. Free whatever either engine still holds for it."""
        if not served:
            self.task.cancel()
            self._drop()
        elif not self.task.done():
            timer = asyncio.get_running_loop().call_later(_LINGER_S, self.end, False)
            self.task.add_done_callback(lambda task: None if task.cancelled() else timer.cancel())

    @property
    def _ids(self) -> list[str]:
        return [self.req_id] + [f"{self.req_id}#{i}" for i in range(1, self._completion.prompts)]

    def _drop(self) -> None:
        # Never to LMCache, whose ports stop for good at a message that they do not know.
        if self.streamed and not self._dropped:
            for req_id in self._ids:
                for rank in self._ranks:
                    self._context.link.cancel(rank.host, rank.alloc_port, req_id)
        self._dropped = True

    async def _run(self, first: Assignment[Engine]) -> None:
        context = self._context
        tried: list[Engine] = []
        assignment: Assignment[Engine] | None = first
        try:
            while assignment is not None:
                tried.append(assignment.worker)
                with context.reports.expect(self._ids, len(self._ranks)) as arrival:
                    verdict = await self._attempt(assignment, arrival)
                if verdict == "arrived":
                    context.metrics.prefills.labels("streamed" if self.streamed else "staged").inc()
                    return
                if verdict == "give up" or len(tried) == ATTEMPTS:
                    break
                if not self.streamed:  # Late reports of the last attempt must not count.
                    self.req_id = os.urandom(16).hex()
                blocks = self._completion.blocks
                assignment = context.fleet.pick_prefiller(blocks, self._decoder, tried)
            context.metrics.prefills.labels("failed").inc()
            self._drop()
        finally:
            self._answered.set()

    async def _attempt(self, assignment: Assignment[Engine], arrival: Arrival) -> str:
        """Returns "arrived", "retry" or "give up"."""
        context, prefiller = self._context, assignment.worker
        # In the streamed flow the id is spent once a prefiller may have begun to send under it.
        after_start = "give up" if self.streamed else "retry"
        try:
            status = await prefiller.call(self._post(prefiller), context.options.prefill_timeout)
        except EngineFailed as failure:
            context.fleet.suspect(prefiller)
            if arrival.complete:
                return "arrived"
            self._failed("prefill", prefiller, failure.cause, str(failure))
            return "retry" if failure.cause == "unreachable" else after_start
        finally:
            assignment.finish()
        if status != 200 and not arrival.complete:
            if status < 500 and status != 429:
                return "give up"  # The request is at fault, and the decoder will say how.
            self._failed("prefill", prefiller, "status", f"it answered {status}")
            return "retry" if status in (429, 503) else after_start
        self._answered.set()

        try:
            if not arrival.complete:
                timeout = context.options.transfer_timeout
                await prefiller.call(arrival.wait(), timeout, watched=True)
        except EngineFailed as failure:
            hint = "" if self.streamed else f"; is its pd_proxy_port {context.link.port}?"
            detail = f"no report for decoder ranks {arrival.missing_ranks()}: {failure}{hint}"
            self._failed("transfer", prefiller, failure.cause, detail)
        else:
            if arrival.failure is None:
                return "arrived"
            self._failed("transfer", prefiller, arrival.failure.code, arrival.failure.message)
        context.fleet.doubt(self._decoder)
        return "give up"

    async def _post(self, prefiller: Engine) -> int:
        body = self._completion.for_prefiller(self._spec(prefiller))
        url = prefiller.url + self._route
        async with self._context.session.post(
            url, data=body, headers=self._headers, allow_redirects=False
        ) as response:
            self._cached_tokens = usage.cached_tokens(await response.read())
            return response.status

    def _spec(self, prefiller: Engine) -> dict[str, Any]:
        hosts = [rank.host for rank in self._ranks]
        spec = {
            "req_id": self.req_id,
            "receiver_host": hosts[0] if len(set(hosts)) == 1 else hosts,
            "receiver_init_port": [rank.init_port for rank in self._ranks],
            "receiver_alloc_port": [rank.alloc_port for rank in self._ranks],
            "proxy_host": prefiller.facing_host,
            "proxy_port": self._context.link.port,
            "report_failures": True,
        }
        return spec | {"flow": "streamed"} if self.streamed else spec

    def _failed(self, stage: str, prefiller: Engine, cause: str, detail: str) -> None:
        self._context.metrics.failures.labels(stage, cause).inc()
        logger.warning(
            "request %s: %s from %s to %s failed: %s",
            *(self.req_id, stage, prefiller.url, self._decoder.url, detail),
        )
