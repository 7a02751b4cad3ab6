"""One client request, from its place in the queue to the last byte."""

from __future__ import annotations

import logging
import math
from time import monotonic

from aiohttp import web

from pdtransfer.proxy.fleet.engine import Complaint, Engine, EngineFailed
from pdtransfer.proxy.http import apis, descriptors
from pdtransfer.proxy.http.errors import Refusal, error_response
from pdtransfer.proxy.http.headers import RANK
from pdtransfer.proxy.http.json_fields import Node, Pieces
from pdtransfer.proxy.models.targets import Model, draw_version, find_model
from pdtransfer.proxy.queue.ticket import State, Ticket
from pdtransfer.proxy.request.completion import Completion
from pdtransfer.proxy.request.context import ATTEMPTS, Context
from pdtransfer.proxy.request.flows import Flow, flow_to
from pdtransfer.proxy.request.forwarded import Forwarded
from pdtransfer.proxy.request.needs import Needs, Transfer
from pdtransfer.proxy.request.prefill import Prefill
from pdtransfer.proxy.request.relay import Relay
from pdtransfer.proxy.request.resume.resumer import Resumer
from pdtransfer.proxy.request.resume.transcript import Inexact, obstacle

logger = logging.getLogger(__name__)

_NOT_VLLM = "its decoder shows no token ids"


class Exchange:
    """Tries decoders until one answers. Each attempt at a completion has a prefill of its own."""

    def __init__(
        self,
        context: Context,
        forwarded: Forwarded,
        *,
        completion: Completion | None = None,
        relayed_body: bytes | Pieces | None = None,
        model: object = None,
    ) -> None:
        """A request that is no `completion` goes to a decoder as it is, with `relayed_body`.

        `model` is what the request has in that field.
        """
        self._context = context
        self._forwarded = forwarded
        # Once an answer goes on from another decoder, this is the request for its rest.
        self._completion = completion
        self._relayed_body = relayed_body
        self._asked_model = model
        names_events = completion is not None and completion.api.names_events
        self._relay = Relay(
            forwarded, names_events=names_events, is_stopping=context.fleet.is_stopping
        )
        self._model: Model
        # The decoder should have this version of the model. It must, once the answer has begun.
        self._version: str | None = None
        # The stream cannot go on from another decoder, for this reason.
        self._obstacle: str | None = None
        # These belong to the attempt under way, which may have no prefill.
        self._needs: Needs
        self._ticket: Ticket[Engine]
        self._prefill: Prefill | None = None
        # These are against the decoders that have failed the request.
        self._complaints: list[Complaint] = []

    async def run(self) -> web.StreamResponse:
        if authorization := self._forwarded.headers.get("Authorization"):
            await self._context.fleet.unlock(authorization)
        self._find_model()
        try:
            return await self._try_decoders(await self._bound_to())
        except Inexact as reason:
            return await self._cannot_go_on(str(reason))
        finally:
            if self._relay.resumer and self._relay.has_begun:
                self._forwarded.timeline.output_tokens = len(self._relay.resumer.transcript)

    async def _try_decoders(self, among: list[Engine]) -> web.StreamResponse:
        relay = self._relay
        # The first kind of decoder has answered with an error, and the second not at all.
        refused: list[Engine] = []
        broken: list[Engine] = []
        answer: web.StreamResponse | None = None
        for _ in range(ATTEMPTS):
            ticket = await self._new_ticket(among, refused, broken)
            output_tokens = 0
            try:
                await self._wait_for_turn(ticket)
                if ticket.state is State.UNSERVED or (relay.has_begun and not ticket.decoder):
                    break
                if ticket.decoder is None:
                    return self._not_started(ticket)
                decoder = ticket.decoder
                answer = await self._attempt(decoder)
                output_tokens = relay.output_tokens
            except EngineFailed as failure:
                last_word = await self._on_broken(decoder, failure)
                if last_word is not None:
                    return last_word
                broken.append(decoder)
                continue
            finally:
                self._context.dispatcher.end(ticket, output_tokens)
            if relay.refusal is None and (answer.prepared or not relay.has_begun):
                decoder.breaker.succeeded()
                return answer
            if relay.refusal is not None:
                self._on_refused(decoder, relay.refusal)
            refused.append(decoder)
        if relay.has_begun:
            return await self._cannot_go_on("no other decoder took it")
        if answer is not None:
            return answer
        if broken:
            return await relay.fail(502, "the engine failed, and no other could take over; retry")
        return await relay.fail(503, "no decoder is ready; retry shortly")

    def _find_model(self) -> None:
        fleet = self._context.fleet
        self._model = find_model(self._asked_model, fleet.roster.decoders)
        if self._completion is None:
            return
        self._forwarded.timeline.pool = self._model.pool
        if any(decoder.address.weight is not None for decoder in fleet.roster.decoders):
            usable = fleet.chooser.usable_decoders(self._model.name)
            self._version = draw_version(usable, self._completion.outline.opening)

    # ---- The queue

    async def _bound_to(self) -> list[Engine]:
        """Return the decoders that alone can serve this request, or none if any can."""
        forwarded = self._forwarded
        holders = []
        response_id = forwarded.request.match_info.get("response_id")
        if self._completion is not None:
            response_id = self._completion.previous_response
        if response_id:
            holders = await self._context.stored.holders(response_id, forwarded.headers)
        if rank := forwarded.headers.get(RANK, "").strip():
            decoders = holders or self._context.fleet.roster.decoders
            return [decoder for decoder in decoders if str(decoder.dp_rank) == rank] or holders
        return holders

    async def _new_ticket(
        self, among: list[Engine], refused: list[Engine], broken: list[Engine]
    ) -> Ticket[Engine]:
        fleet = self._context.fleet
        needs = Needs(
            chooser=fleet.chooser,
            model=self._model.name,
            version=self._version,
            has_begun=self._relay.has_begun,
            tried=frozenset(refused + broken),
            among=tuple(among),
        )
        if broken and not needs.decoders():
            # Perhaps only the connection broke, as when an idle one is closed under us.
            await fleet.settle([engine for engine in broken if not engine.is_frozen])
            needs = needs._replace(tried=frozenset(refused))
        if self._relay.has_begun and self._relay.resumer:
            self._completion = await self._relay.resumer.go_on(needs.decoders())
        self._needs = needs._replace(transfer=self._transfer())
        ticket = Ticket(
            needs=self._needs,
            arrived=self._forwarded.timeline.arrived,
            priority=self._forwarded.standing.priority,
            tenant=self._forwarded.standing.tenant,
            pool=self._model.pool,
            prompts=0,
            is_retry=bool(refused or broken),
        )
        if completion := self._completion:
            is_left_to_us = self._context.options.min_prefill_tokens is None
            ticket.prompt = completion.outline
            ticket.prompts = max(1, completion.prompts)
            ticket.samples = completion.samples
            ticket.may_take_shortcut = is_left_to_us and not completion.has_media
        self._ticket = ticket
        return ticket

    def _transfer(self) -> Transfer | None:
        """Return what a transfer would need, or None if the request is not worth one."""
        completion = self._completion
        if completion is None or completion.needs_local_prefill:
            return None
        if completion.outline.tokens < (self._context.options.min_prefill_tokens or 0):
            return None
        return Transfer(
            needed_feature=completion.api.needed_feature,
            needed_rank_feature=completion.api.needed_rank_feature,
            has_several_prompts=completion.prompts > 1,
        )

    async def _wait_for_turn(self, ticket: Ticket[Engine]) -> None:
        began = monotonic()
        try:
            await self._context.dispatcher.wait_for_turn(ticket, self._seconds_left())
        finally:
            self._forwarded.timeline.waited_s += monotonic() - began

    def _not_started(self, ticket: Ticket[Engine]) -> web.Response:
        """Answer a request that the queue has turned away, or whose time ran out there."""
        options = self._context.options
        self._forwarded.timeline.outcome = "refused"
        if ticket.state is State.WAITING:
            self._context.metrics.refusals("timeout").inc()
            return error_response(504, f"the request took over {options.request_timeout:g} seconds")
        if ticket.state is State.LATE:
            self._context.metrics.refusals("late").inc()
            reason = f"the first token would take over {options.first_token_target:g} seconds"
        else:
            self._context.metrics.refusals("full").inc()
            reason = "the proxy is full, and another request had a better claim"
        seconds = max(1, math.ceil(ticket.retry_after_s))
        response = error_response(429, f"the fleet is busy: {reason}; retry in {seconds} s")
        response.headers["Retry-After"] = str(seconds)
        return response

    # ---- One attempt

    async def _attempt(self, decoder: Engine) -> web.StreamResponse:
        timeline = self._forwarded.timeline
        if self._relay.has_begun:
            timeline.decoder = decoder.name
            await self._relay.end_event()
        else:
            timeline.begin_attempt(decoder.name)
            self._follow_stream(decoder)
        self._forwarded.prefilling = None
        self._prefill = None
        try:
            if self._completion is None:
                body = self._relayed_body
            else:
                body = await self._disaggregate(self._completion, decoder)
            return await decoder.call(self._decode(decoder, body), self._seconds_left())
        finally:
            if self._prefill is not None:
                self._prefill.end()

    def _follow_stream(self, decoder: Engine) -> None:
        """Have the relay keep a stream's tokens, if it could go on from another decoder."""
        completion = self._completion
        self._relay.resumer = None
        if completion is None or not completion.is_stream:
            return
        self._obstacle = obstacle(completion) if decoder.description.is_vllm else _NOT_VLLM
        if self._obstacle is None:
            self._relay.resumer = Resumer(completion, self._context.session)

    async def _disaggregate(self, completion: Completion, decoder: Engine) -> bytes | Pieces:
        """Start a prefill if one is called for. Return the decoder's body, once it may be sent."""
        flow = flow_to(decoder)
        req_id = None
        self._prefill = self._start_prefill(completion, decoder, flow)
        if self._prefill is not None:
            self._forwarded.prefilling = self._prefill.task
            decoder.awaited_transfers += 1
            try:
                await flow.wait_before_decode(self._prefill.task, self._seconds_left())
            finally:
                decoder.awaited_transfers -= 1
            req_id = self._prefill.req_id
        request_id = self._forwarded.timeline.safe_id
        params = flow.decoder_params(
            completion,
            decoder,
            req_id=req_id,
            request_id=request_id,
            origin=self._origin_at(decoder),
        )
        return completion.for_decoder(params, with_token_ids=self._relay.resumer is not None)

    def _start_prefill(self, completion: Completion, decoder: Engine, flow: Flow) -> Prefill | None:
        if self._ticket.prefiller is None:
            self._count_no_prefill(self._why_no_prefill(decoder))
            return None
        return Prefill(
            context=self._context,
            forwarded=self._forwarded,
            completion=completion,
            flow=flow,
            ticket=self._ticket,
            origin_at=self._origin_at,
        )

    def _origin_at(self, engine: Engine) -> str | None:
        """A background request outlasts its ticket, so engines must count it as another's."""
        if self._completion and self._completion.is_background:
            return None
        return self._context.dispatcher.origin_at(engine)

    def _why_no_prefill(self, decoder: Engine) -> str:
        if self._ticket.shortcut:
            return self._ticket.shortcut.value
        return "unavailable" if self._needs.wants_transfer_to(decoder) else "skipped"

    def _count_no_prefill(self, outcome: str) -> None:
        self._forwarded.timeline.outcome = outcome
        self._context.metrics.prefills_by_outcome(outcome).inc()

    async def _decode(self, decoder: Engine, body: bytes | Pieces | None) -> web.StreamResponse:
        async with self._forwarded.to(decoder, body) as upstream:
            answer = await self._relay.run(upstream, decoder, self._prefill, self._on_accepted)
        if answer.status == 404 and self._model.name in decoder.adapters:
            await self._context.fleet.read_adapters([decoder])
            if not decoder.may_serve(self._model.name):  # It has restarted unseen.
                self._relay.refusal = Refusal(404, "it has lost the adapter")
        return answer

    def _seconds_left(self) -> float:
        spent = monotonic() - self._forwarded.timeline.arrived
        return max(0.0, self._context.options.request_timeout - spent)

    # ---- How an attempt turns out

    def _on_accepted(self, start: Node, decoder: Engine) -> None:
        """Blame the engines that failed the request, now that a decoder has accepted it."""
        forwarded = self._forwarded
        self._version = decoder.description.version
        if self._relay.has_begun:
            forwarded.timeline.resumes += 1
            self._context.metrics.resumes.labels("resumed").inc()
        if forwarded.timeline.is_stream:
            self._context.dispatcher.first_token(self._ticket)
        self._context.tenants.accepted(forwarded.headers, forwarded.request.path, decoder)
        for complaint in self._complaints:
            complaint.uphold()
        if self._prefill is not None:
            self._prefill.on_accepted()
        if self._completion is not None and self._completion.api is apis.RESPONSES:
            self._context.stored.note(start, decoder)

    def _on_refused(self, decoder: Engine, refusal: Refusal) -> None:
        self._count_failure(decoder, "status", f"it answers {refusal.status}: {refusal.text}")
        if refusal.status >= 500 and not refusal.is_only_full:
            self._complaints.append(self._context.fleet.complain(decoder, refusal.status))

    async def _on_broken(self, decoder: Engine, failure: EngineFailed) -> web.StreamResponse | None:
        """Count the failure. Return the client's answer, if it is too late for another attempt."""
        fleet = self._context.fleet
        if failure.cause == descriptors.SHORTAGE:
            self._context.metrics.refusals("full").inc()
            return await self._relay.fail(429, f"{failure}; retry shortly")
        self._count_failure(decoder, failure.cause, str(failure))
        if failure.cause == "timeout":
            limit = self._context.options.request_timeout
            return await self._relay.fail(504, f"the request took over {limit:g} seconds")
        fleet.suspect(decoder)
        complaint = fleet.complain(decoder, failure.cause)
        if not self._relay.has_begun:
            self._complaints.append(complaint)
            return None
        complaint.uphold()  # The decoder had accepted the request.
        if self._relay.resumer is None:
            return await self._cannot_go_on(self._obstacle or "it generates nothing")
        ending = self._relay.resumer.ending()
        return None if ending is None else await self._relay.finish(ending)

    async def _cannot_go_on(self, reason: str) -> web.StreamResponse:
        self._context.metrics.resumes.labels("failed").inc()
        message = f"the engine failed in mid-answer, which cannot go on, since {reason}"
        logger.warning("request %s: %s", self._forwarded.timeline.safe_id, message)
        return await self._relay.fail(502, f"{message}; retry")

    def _count_failure(self, decoder: Engine, cause: str, detail: str) -> None:
        self._context.metrics.count_failure(decoder.name, "decode", cause)
        request_id = self._forwarded.timeline.safe_id
        logger.warning("request %s: decode at %s failed: %s", request_id, decoder.name, detail)
