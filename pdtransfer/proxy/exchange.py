"""One client request, from the choice of a decoder to the last byte."""

from __future__ import annotations

import asyncio
import logging
from time import monotonic

from aiohttp import web

from pdtransfer.proxy import apis
from pdtransfer.proxy.completion import Body, Completion
from pdtransfer.proxy.context import ATTEMPTS, Context
from pdtransfer.proxy.engine import Engine, EngineFailed
from pdtransfer.proxy.forwarded import Forwarded
from pdtransfer.proxy.headers import RANK
from pdtransfer.proxy.prefill import Prefill
from pdtransfer.proxy.relay import Relay

logger = logging.getLogger(__name__)

_VERDICT_S = 0.5  # A decoder's error can overtake the report of the transfer that caused it.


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
        self._context, self._forwarded, self._relay = context, forwarded, relay
        self._body, self._completion, self._timeline = body, completion, forwarded.timeline
        self.prefill: Prefill | None = None  # the latest attempt's
        if completion:
            relay.names_events = completion.api.names_events
            if completion.api is apis.RESPONSES:
                relay.on_answer = context.stored.note

    @property
    def _seconds_left(self) -> float:
        spent = monotonic() - self._timeline.arrived
        return max(0.0, self._context.options.request_timeout - spent)

    async def run(self) -> web.StreamResponse:
        fleet, relay = self._context.fleet, self._relay
        if authorization := self._forwarded.headers.get("Authorization"):
            await fleet.unlock(authorization)
        blocks, among = self._completion.blocks if self._completion else [], await self._bound_to()
        refused: list[Engine] = []
        broken: list[Engine] = []
        answer: web.StreamResponse | None = None
        again: Engine | None = None  # one to try once more, with no transfer
        for _ in range(ATTEMPTS):
            assignment = None if again else fleet.pick_decoder(blocks, refused + broken, among)
            if assignment is None and broken and not again:
                # Perhaps only the connection broke, as when an idle one is closed under us.
                await fleet.settle([decoder for decoder in broken if not decoder.frozen])
                assignment = fleet.pick_decoder(blocks, refused, among)
            if assignment:
                assignment.finish()  # A decoder's load is counted in requests, not in blocks.
            if (decoder := assignment.worker if assignment else again) is None:
                break
            try:
                answer, again = await self._attempt(decoder, may_transfer=not again), None
            except EngineFailed as failure:
                if (last_word := await self._broke(decoder, failure)) is not None:
                    return last_word
                broken.append(decoder)
                again = None
                continue
            if relay.failure is None:
                decoder.breaker.succeeded()
                return answer
            if relay.failure == 500 and self.prefill and self.prefill.streamed:
                # Under vLLM's default policy, a transfer that fails takes its request with it.
                others = any(
                    x.ready for x in among or fleet.decoders if x not in (decoder, *refused)
                )
                again = decoder if self.prefill.has_failed or not others else None
            if not (again and self.prefill and self.prefill.has_failed):
                self._refused(decoder)
            refused.append(decoder)
        if answer is not None:
            return answer
        if broken:
            return await relay.fail(502, "the engine failed, and no other could take over; retry")
        return await relay.fail(503, "no decoder is ready; retry shortly")

    async def _bound_to(self) -> list[Engine]:
        """The decoders that alone can serve this request. Empty if any can."""
        forwarded, among = self._forwarded, []
        previous = self._completion.previous_response if self._completion else None
        if stored := previous or forwarded.request.match_info.get("response_id"):
            among = await self._context.stored.holders(stored, forwarded.headers)
        if rank := forwarded.headers.get(RANK, "").strip():
            decoders = among or self._context.fleet.decoders
            return [decoder for decoder in decoders if str(decoder.dp_rank) == rank] or among
        return among

    async def _attempt(self, decoder: Engine, may_transfer: bool) -> web.StreamResponse:
        if may_transfer:  # or the time of the transfer that failed stays on record
            self._timeline.begin_attempt(decoder.name)
        self._timeline.answered = None
        decoder.requests += 1
        self.prefill = prefill = None
        try:
            self.prefill = prefill = self._start_prefill(decoder) if may_transfer else None
            if prefill is not None and not prefill.streamed:
                await asyncio.wait([prefill.task], timeout=self._seconds_left)
            answer = await decoder.call(self._decode(decoder, prefill), self._seconds_left)
            if prefill is not None and self._relay.failure == 500:
                await asyncio.wait([prefill.task], timeout=_VERDICT_S)
            return answer
        finally:
            decoder.requests -= 1
            if prefill is not None:
                prefill.end()

    def _start_prefill(self, decoder: Engine) -> Prefill | None:
        context, completion = self._context, self._completion
        if completion is None:
            return None
        api, features = completion.api, {None, *decoder.description.features}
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
            return Prefill(context, self._forwarded, completion, decoder, first)
        self._timeline.outcome = "skipped" if is_skipped else "unavailable"
        context.metrics.prefills.labels(self._timeline.outcome).inc()
        return None

    async def _decode(self, decoder: Engine, prefill: Prefill | None) -> web.StreamResponse:
        body, completion = self._body, self._completion
        if completion and prefill and prefill.streamed:
            body = completion.for_decoder(prefill.req_id)
        elif isinstance(body, Body):
            # This API ignores X-Request-Id, so the decoder's log would not show it otherwise.
            is_unnamed = completion and completion.api is apis.RESPONSES and decoder.role
            body = body.encode({"pd_request_id": self._timeline.safe_id} if is_unnamed else None)
        async with self._forwarded.to(decoder, body) as upstream:
            return await self._relay.run(upstream, decoder, prefill)

    async def _broke(self, decoder: Engine, failure: EngineFailed) -> web.StreamResponse | None:
        """Returns the client's answer, if it is too late for another attempt."""
        context, relay = self._context, self._relay
        self._count(decoder, failure.cause, str(failure))
        if failure.cause == "timeout":
            limit = context.options.request_timeout
            return await relay.fail(504, f"the request took over {limit:g} seconds")
        context.fleet.suspect(decoder)
        context.fleet.failed(decoder, str(failure))
        if relay.stream is not None:
            return await relay.fail(502, "the engine failed in mid-answer; retry")
        return None

    def _refused(self, decoder: Engine) -> None:
        detail = f"it answers {self._relay.failure}: {self._relay.complaint}"
        self._count(decoder, "status", detail)
        if self._relay.failure != 429:
            self._context.fleet.failed(decoder, detail)

    def _count(self, decoder: Engine, cause: str, detail: str) -> None:
        self._context.metrics.failed(decoder.name, "decode", cause)
        names = self._timeline.safe_id, decoder.name
        logger.warning("request %s: decode at %s failed: %s", *names, detail)
