"""One client request, from the choice of a decoder to the last byte."""

from __future__ import annotations

import asyncio
import logging
from time import monotonic

from aiohttp import web

from pdtransfer.proxy.fleet.engine import Complaint, Engine, EngineFailed
from pdtransfer.proxy.http import apis
from pdtransfer.proxy.http.headers import RANK
from pdtransfer.proxy.http.json_fields import Node
from pdtransfer.proxy.request.completion import Body, Completion
from pdtransfer.proxy.request.context import ATTEMPTS, Context
from pdtransfer.proxy.request.forwarded import Forwarded
from pdtransfer.proxy.request.prefill import Prefill
from pdtransfer.proxy.request.relay import Relay

logger = logging.getLogger(__name__)


class Exchange:
    """Without a `completion`, the request is only relayed."""

    def __init__(
        self,
        context: Context,
        forwarded: Forwarded,
        relay: Relay,
        body: Body | bytes | None,
        completion: Completion | None,
    ) -> None:
        self._context = context
        self._forwarded = forwarded
        self._relay = relay
        self._body = body
        self._completion = completion
        self._timeline = forwarded.timeline
        self.prefill: Prefill | None = None  # the latest attempt's
        self._complaints: list[Complaint] = []
        if completion:
            relay.names_events = completion.api.names_events

    @property
    def _seconds_left(self) -> float:
        spent = monotonic() - self._timeline.arrived
        return max(0.0, self._context.options.request_timeout - spent)

    async def run(self) -> web.StreamResponse:
        fleet = self._context.fleet
        relay = self._relay
        if authorization := self._forwarded.headers.get("Authorization"):
            await fleet.unlock(authorization)
        blocks = self._completion.blocks if self._completion else []
        among = await self._bound_to()
        refused: list[Engine] = []
        broken: list[Engine] = []
        answer: web.StreamResponse | None = None
        for _ in range(ATTEMPTS):
            assignment = fleet.pick_decoder(blocks, refused + broken, among)
            if assignment is None and broken:
                # Perhaps only the connection broke, as when an idle one is closed under us.
                await fleet.settle([decoder for decoder in broken if not decoder.frozen])
                assignment = fleet.pick_decoder(blocks, refused, among)
            if assignment is None:
                break
            assignment.finish()  # A decoder's load is counted in requests, not in blocks.
            decoder = assignment.worker
            try:
                answer = await self._attempt(decoder)
            except EngineFailed as failure:
                if (last_word := await self._broke(decoder, failure)) is not None:
                    return last_word
                broken.append(decoder)
                continue
            if relay.failure is None:
                decoder.breaker.succeeded()
                return answer
            self._refused(decoder, relay.failure)
            refused.append(decoder)
        if answer is not None:
            return answer
        if broken:
            return await relay.fail(502, "the engine failed, and no other could take over; retry")
        return await relay.fail(503, "no decoder is ready; retry shortly")

    async def _bound_to(self) -> list[Engine]:
        """The decoders that alone can serve this request. Empty if any can."""
        forwarded = self._forwarded
        among = []
        previous = self._completion.previous_response if self._completion else None
        if stored := previous or forwarded.request.match_info.get("response_id"):
            among = await self._context.stored.holders(stored, forwarded.headers)
        if rank := forwarded.headers.get(RANK, "").strip():
            decoders = among or self._context.fleet.decoders
            return [decoder for decoder in decoders if str(decoder.dp_rank) == rank] or among
        return among

    async def _attempt(self, decoder: Engine) -> web.StreamResponse:
        self._timeline.begin_attempt(decoder.name)
        self._timeline.answered = None
        decoder.requests += 1
        self.prefill = prefill = None
        try:
            self.prefill = prefill = self._start_prefill(decoder)
            if prefill is not None and not prefill.streamed:
                await asyncio.wait([prefill.task], timeout=self._seconds_left)
            return await decoder.call(self._decode(decoder, prefill), self._seconds_left)
        finally:
            decoder.requests -= 1
            if prefill is not None:
                prefill.end()

    def _start_prefill(self, decoder: Engine) -> Prefill | None:
        context = self._context
        completion = self._completion
        if completion is None:
            return None
        api = completion.api
        features = {None, *decoder.description.features}
        is_skipped = (
            completion.needs_local_prefill
            or completion.tokens < context.options.min_prefill_tokens
            # LMCache would report every prompt under the one id.
            or (completion.prompts > 1 and decoder.role is None)
            or api.needs not in features
            or (decoder.dp_rank is not None and api.ranks_need not in features)
        )
        choice = completion.blocks, decoder, (), api.needs
        if not is_skipped and (first := context.fleet.pick_prefiller(*choice)):
            return Prefill(
                context=context,
                forwarded=self._forwarded,
                completion=completion,
                decoder=decoder,
                first=first,
            )
        self._timeline.outcome = "skipped" if is_skipped else "unavailable"
        context.metrics.prefills.labels(self._timeline.outcome).inc()
        return None

    async def _decode(self, decoder: Engine, prefill: Prefill | None) -> web.StreamResponse:
        body = self._body
        completion = self._completion
        if completion and prefill and prefill.streamed:
            body = completion.for_decoder(prefill.req_id)
        elif completion and decoder.ranks and not decoder.role:
            # LMCache looks for every prompt's KV, whether or not any was sent for it.
            body = completion.body.encode(completion.lmcache_tag(decoder.description.model))
        elif isinstance(body, Body):
            # This API ignores X-Request-Id, so the decoder's log would not show it otherwise.
            is_unnamed = completion and completion.api is apis.RESPONSES and decoder.role
            body = body.encode({"pd_request_id": self._timeline.safe_id} if is_unnamed else None)
        async with self._forwarded.to(decoder, body) as upstream:
            return await self._relay.run(upstream, decoder, prefill, self._served)

    def _served(self, start: Node, decoder: Engine) -> None:
        """A decoder has accepted the request, so the engines that failed it were at fault."""
        for complaint in self._complaints:
            self._context.fleet.uphold(complaint)
        if self.prefill:
            self.prefill.served()
        if self._completion and self._completion.api is apis.RESPONSES:
            self._context.stored.note(start, decoder)

    async def _broke(self, decoder: Engine, failure: EngineFailed) -> web.StreamResponse | None:
        """Returns the client's answer, if it is too late for another attempt."""
        context = self._context
        relay = self._relay
        self._count(decoder, failure.cause, str(failure))
        if failure.cause == "timeout":
            limit = context.options.request_timeout
            return await relay.fail(504, f"the request took over {limit:g} seconds")
        context.fleet.suspect(decoder)
        self._complaints.append(context.fleet.complain(decoder, failure.cause))
        if relay.stream is not None:
            context.fleet.uphold(self._complaints[-1])  # The decoder had accepted the request.
            return await relay.fail(502, "the engine failed in mid-answer; retry")
        return None

    def _refused(self, decoder: Engine, status: int) -> None:
        self._count(decoder, "status", f"it answers {status}: {self._relay.failure_text}")
        if status != 429:
            self._complaints.append(self._context.fleet.complain(decoder, status))

    def _count(self, decoder: Engine, cause: str, detail: str) -> None:
        self._context.metrics.failed(decoder.name, "decode", cause)
        names = self._timeline.safe_id, decoder.name
        logger.warning("request %s: decode at %s failed: %s", *names, detail)
