"""One client request, from the choice of a decoder to the last byte."""

from __future__ import annotations

import asyncio
import logging
import time

from aiohttp import web

from pdtransfer.proxy.completion import Completion
from pdtransfer.proxy.context import ATTEMPTS, Context
from pdtransfer.proxy.engine import Engine, EngineFailed
from pdtransfer.proxy.prefill import Prefill
from pdtransfer.proxy.relay import Relay, end_to_end

logger = logging.getLogger(__name__)


class Exchange:
    """`completion` is None for a plain GET, which any decoder can answer."""

    def __init__(
        self, context: Context, request: web.Request, relay: Relay, completion: Completion | None
    ) -> None:
        self._context = context
        self._route = request.path
        self._relay = relay
        self._completion = completion
        self._headers = end_to_end(request.headers)
        if completion is not None:
            self._headers["Content-Type"] = "application/json"
        if context.options.lend_api_key and context.options.api_key:
            self._headers.setdefault("Authorization", f"Bearer {context.options.api_key}")

    @property
    def _seconds_left(self) -> float:
        spent = time.monotonic() - self._relay.arrived
        return max(0.0, self._context.options.request_timeout - spent)

    async def run(self) -> web.StreamResponse:
        context, fleet, relay = self._context, self._context.fleet, self._relay
        if authorization := self._headers.get("Authorization"):
            await fleet.unlock(authorization)
        blocks = self._completion.blocks if self._completion else []
        refused: list[Engine] = []
        broken: list[Engine] = []
        answer: web.StreamResponse | None = None
        for _ in range(ATTEMPTS):
            assignment = fleet.pick_decoder(blocks, refused + broken)
            if assignment is None and broken:
                # Perhaps only the connection broke, as when an idle one is closed under us.
                await fleet.settle(broken)
                assignment = fleet.pick_decoder(blocks, refused)
            if assignment is None:
                break
            decoder = assignment.worker
            assignment.finish()  # A decoder's load is counted in requests, not in queued blocks.
            try:
                answer = await self._attempt(decoder)
            except EngineFailed as failure:
                self._failed(decoder, failure.cause, str(failure))
                if failure.cause == "timeout":
                    limit = context.options.request_timeout
                    return await relay.fail(504, f"the request took over {limit:g} seconds")
                fleet.suspect(decoder)
                if relay.stream is not None:
                    return await relay.fail(502, "the engine failed in mid-answer; retry")
                broken.append(decoder)
                continue
            if not relay.worth_retrying:
                return answer
            self._failed(decoder, "status", f"it answered {answer.status} with an error")
            refused.append(decoder)
        if answer is not None:
            return answer
        if broken:
            return await relay.fail(502, "the engine failed, and no other could take over; retry")
        return await relay.fail(503, "no decoder is ready; retry shortly")

    async def _attempt(self, decoder: Engine) -> web.StreamResponse:
        decoder.requests += 1
        prefill, served = None, False
        try:
            prefill = self._start_prefill(decoder)
            if prefill is not None and not prefill.streamed:
                await asyncio.wait([prefill.task], timeout=self._seconds_left)
            answer = await decoder.call(self._decode(decoder, prefill), self._seconds_left)
            served = answer.status == 200 and not self._relay.worth_retrying
            return answer
        finally:
            decoder.requests -= 1
            if prefill is not None:
                prefill.end(served)

    def _start_prefill(self, decoder: Engine) -> Prefill | None:
        context, completion = self._context, self._completion
        if completion is None:
            return None
        if (
            completion.needs_local_prefill
            or completion.tokens < context.options.min_prefill_tokens
            # LMCache would report every prompt under the one id.
            or (completion.prompts > 1 and decoder.role is None)
        ):
            context.metrics.prefills.labels("skipped").inc()
            return None
        first = context.fleet.pick_prefiller(completion.blocks, decoder, ())
        if first is None:
            context.metrics.prefills.labels("unavailable").inc()
            return None
        return Prefill(context, completion, self._route, self._headers, decoder, first)

    async def _decode(self, decoder: Engine, prefill: Prefill | None) -> web.StreamResponse:
        method, body = "GET", None
        if self._completion is not None:
            req_id = prefill.req_id if prefill is not None and prefill.streamed else None
            method, body = "POST", self._completion.for_decoder(req_id)
        url = decoder.url + self._route
        # Leaving this block early closes the connection, which is how an engine learns to abort.
        async with self._context.session.request(
            method, url, data=body, headers=self._headers, allow_redirects=False
        ) as upstream:
            return await self._relay.run(upstream, prefill)

    def _failed(self, decoder: Engine, cause: str, detail: str) -> None:
        self._context.metrics.failures.labels("decode", cause).inc()
        logger.warning("decode at %s failed: %s", decoder.url, detail)
