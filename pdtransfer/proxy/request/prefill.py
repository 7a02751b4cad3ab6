"""Gets one request's KV to one decoder. Whatever goes wrong here costs only a recompute."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from time import monotonic

from pdtransfer import contract
from pdtransfer.core.messages import ProxyFailure
from pdtransfer.proxy.fleet.engine import Complaint, Engine, EngineFailed
from pdtransfer.proxy.fleet.pairing import Pair
from pdtransfer.proxy.fleet.reports import Arrival
from pdtransfer.proxy.http import descriptors
from pdtransfer.proxy.http.errors import Refusal, excerpt
from pdtransfer.proxy.http.json_fields import Node, split_reply
from pdtransfer.proxy.queue.ticket import Ticket
from pdtransfer.proxy.request import usage
from pdtransfer.proxy.request.completion import Completion
from pdtransfer.proxy.request.context import ATTEMPTS, Context
from pdtransfer.proxy.request.flows import Flow, Verdict, new_transfer_id
from pdtransfer.proxy.request.forwarded import Forwarded

logger = logging.getLogger(__name__)

_LINGER_S = 2.0  # A fast decoder can finish before the prefiller's own reply arrives.
# A report of one of these failures counts against the pair. The first kind will not pass by itself.
_LASTING_CODES = ("incompatible", "not_allowed")
_PASSING_CODES = ("peer_lost", "transfer", "protocol")


class Prefill:
    """Tries prefillers, in a task of its own, until the KV has arrived or is given up."""

    def __init__(
        self,
        *,
        context: Context,
        forwarded: Forwarded,
        completion: Completion,
        flow: Flow,
        ticket: Ticket[Engine],
        origin_at: Callable[[Engine], str | None],
    ) -> None:
        """The queue has chosen the `ticket`'s decoder, and its first prefiller."""
        assert ticket.decoder is not None and ticket.prefiller is not None
        self._context = context
        self._forwarded = forwarded
        self._completion = completion
        self._flow = flow
        self._ticket = ticket
        self._origin_at = origin_at
        self._decoder = ticket.decoder
        # A cancel must go where the KV went, even if the decoder has other ports by then.
        self._ranks = ticket.decoder.ranks
        self.req_id = new_transfer_id(forwarded.timeline.safe_id)
        self.has_arrived = False
        # The decoder's answer begins with the prefiller's token, perhaps before the KV is there.
        self._hands_over = False
        self._is_dropped = False
        # The decoder has accepted the request.
        self._is_accepted = False
        # The event is set once a prefiller has replied with its `usage`, or once none will.
        self._answered = asyncio.Event()
        self._usage_json: bytes | None = None
        # These may be the request's own fault, so they count only once the decoder accepts it.
        self._refusals: list[tuple[Engine, Refusal]] = []
        self._complaints: list[Complaint] = []

        forwarded.timeline.prefiller = ticket.prefiller.name
        forwarded.timeline.outcome = "pending"
        self.task = asyncio.create_task(self._run(ticket.prefiller))
        context.prefills.add(self.task)
        self.task.add_done_callback(context.prefills.discard)

    # ---- What the decoder's side calls

    def on_accepted(self) -> None:
        """Note that the decoder has accepted the request, which shows that it was a sound one."""
        self._is_accepted = True
        timeline = self._forwarded.timeline
        if self._hands_over and timeline.outcome == "pending":
            timeline.outcome = self._flow.name  # The answer's headers cannot wait for the KV.
        self._blame_prefillers()

    async def correct_usage(self, answer: bytes, *, is_stream: bool) -> bytes:
        """Put the prefiller's use of its cache in an answer, unless the decoder did the work."""
        api = self._completion.api
        hits = usage.hits_in(api, answer, is_stream=is_stream)
        if not hits:
            return answer
        try:
            await asyncio.wait_for(self._answered.wait(), _LINGER_S)
        except asyncio.TimeoutError:
            return answer
        if self._is_dropped or self._usage_json is None:
            # A decoder counts the whole prompt as cached when it takes the prefiller's token. That
            # is before it can know that the transfer fails.
            hits = [counts for counts in hits if self._hands_over and counts.is_all_cached]
        prefillers_use = usage.Counts(api, Node(self._usage_json or b"{}")).use
        return usage.as_the_prefillers(answer, hits, prefillers_use)

    def end(self) -> None:
        """Free whatever either engine still holds, now that the decoder's call is over."""
        if not self._is_accepted:
            self._abandon()
        elif not self.task.done() and not self._completion.is_background:
            timer = asyncio.get_running_loop().call_later(_LINGER_S, self._abandon)
            self.task.add_done_callback(lambda _: timer.cancel())

    # ---- The attempts

    async def _run(self, first: Engine) -> None:
        tried: list[Engine] = []
        prefiller: Engine | None = first
        try:
            while prefiller is not None:
                tried.append(prefiller)
                self._forwarded.timeline.prefiller = prefiller.name
                with self._context.reports.expect(self._ids(), len(self._ranks)) as arrival:
                    verdict = await self._attempt(prefiller, arrival)
                if verdict is Verdict.ARRIVED:
                    self._on_arrived(prefiller, arrival)
                    return
                if verdict is Verdict.GIVE_UP or len(tried) == ATTEMPTS:
                    break
                prefiller = self._prepare_retry(tried)
            self._conclude("failed", arrival)
            self._drop()
        finally:
            self._answered.set()
            if self._is_accepted:
                self._blame_prefillers()

    def _prepare_retry(self, tried: list[Engine]) -> Engine | None:
        self.req_id = self._flow.id_for_retry(self.req_id, self._forwarded.timeline.safe_id)
        return self._context.dispatcher.change_prefiller(self._ticket, tried)

    async def _attempt(self, prefiller: Engine, arrival: Arrival) -> Verdict:
        timeout = self._context.options.prefill_timeout
        try:
            status, reply = await prefiller.call(self._post(prefiller), timeout)
        except EngineFailed as failure:
            return self._on_broken(prefiller, failure, arrival)
        finally:
            self._context.dispatcher.prefilled(self._ticket)
        if status != 200 and not arrival.is_complete:
            return self._on_refused(prefiller, Refusal(status, excerpt(reply)))
        self._on_reply(prefiller, reply)
        if await self._await_transfer(prefiller, arrival):
            return Verdict.ARRIVED
        self._context.fleet.doubt(self._decoder)
        return Verdict.GIVE_UP

    async def _post(self, prefiller: Engine) -> tuple[int, bytes]:
        params = self._flow.prefiller_params(
            self._completion,
            prefiller,
            self._decoder,
            req_id=self.req_id,
            ranks=self._ranks,
            proxy=(prefiller.facing_host, self._context.link.port),
            origin=self._origin_at(prefiller),
        )
        self._hands_over = params.pd_hand_over
        body = self._completion.for_prefiller(params)
        async with self._forwarded.to(prefiller, body, is_prefill=True) as response:
            return response.status, await response.read()

    async def _await_transfer(self, prefiller: Engine, arrival: Arrival) -> bool:
        """Wait for the reports of a prefiller that has answered. Return whether the KV arrived."""
        timeout = self._context.options.transfer_timeout
        seconds_left = timeout
        while not arrival.ended_at:
            try:
                await prefiller.call(arrival.wait(), seconds_left, has_connection=False)
            except EngineFailed as failure:
                # The time is counted from when the decoder was last too busy to load.
                busy_at = self._context.dispatcher.rooms.busy_at(self._decoder)
                seconds_left = busy_at + timeout - monotonic()
                if failure.cause != "timeout" or seconds_left <= 0:
                    self._on_no_report(prefiller, failure, arrival)
                    return False
        if arrival.failure is not None:
            self._on_failure_report(prefiller, arrival.failure)
            return False
        return True

    # ---- How an attempt turns out

    def _on_reply(self, prefiller: Engine, reply: bytes) -> None:
        timeline = self._forwarded.timeline
        timeline.prefilled = monotonic()
        prefiller.answered_at = timeline.prefilled
        fields = split_reply(reply)
        params = contract.ReplyParams.read_json(bytes(fields.get(contract.FIELD, b"{}")))
        if params.pd_queue_ms is not None:
            timeline.engine_queue_s = params.pd_queue_ms / 1e3
        self._usage_json = bytes(fields.get("usage", b""))
        self._answered.set()

    def _on_arrived(self, prefiller: Engine, arrival: Arrival) -> None:
        self.has_arrived = True
        if not self._completion.is_stream:  # Its first token follows at once, but is never seen.
            self._context.dispatcher.first_token(self._ticket)
        prefiller.breaker.succeeded()
        self._context.fleet.pairing.succeeded(Pair(prefiller, self._decoder))
        self._conclude(self._flow.name, arrival)

    def _on_broken(self, prefiller: Engine, failure: EngineFailed, arrival: Arrival) -> Verdict:
        fleet = self._context.fleet
        if failure.cause == descriptors.SHORTAGE:
            return Verdict.GIVE_UP
        fleet.suspect(prefiller)
        if arrival.is_complete:
            return Verdict.ARRIVED
        self._count_failure("prefill", prefiller, failure.cause, str(failure))
        self._complaints.append(fleet.complain(prefiller, failure.cause))
        if failure.cause == "unreachable":
            return Verdict.RETRY
        return self._flow.after_broken_prefill

    def _on_refused(self, prefiller: Engine, refusal: Refusal) -> Verdict:
        self._refusals.append((prefiller, refusal))
        if refusal.is_only_full:  # The prefiller has not begun.
            return Verdict.RETRY
        if refusal.status < 500:  # Another prefiller would refuse the request too.
            return Verdict.GIVE_UP
        self._complaints.append(self._context.fleet.complain(prefiller, refusal.status))
        return self._flow.after_broken_prefill

    def _on_no_report(self, prefiller: Engine, failure: EngineFailed, arrival: Arrival) -> None:
        hint = self._flow.hint_at_missing_reports(self._context.link.port)
        detail = f"no report for decoder ranks {arrival.missing_ranks()}: {failure}{hint}"
        self._count_failure("transfer", prefiller, failure.cause, detail)
        if failure.cause == "timeout":
            self._context.fleet.pairing.failed(Pair(prefiller, self._decoder), detail, at_once=True)

    def _on_failure_report(self, prefiller: Engine, report: ProxyFailure) -> None:
        self._count_failure("transfer", prefiller, report.code, report.message)
        is_lasting = report.code in _LASTING_CODES
        if is_lasting or report.code in _PASSING_CODES:
            pair = Pair(prefiller, self._decoder)
            reason = f"transfers fail ({report.code})"  # The message may name the request.
            self._context.fleet.pairing.failed(pair, reason, at_once=is_lasting)

    def _blame_prefillers(self) -> None:
        for prefiller, refusal in self._refusals:
            detail = f"it answered {refusal.status}: {refusal.text}"
            self._count_failure("prefill", prefiller, "status", detail)
        self._refusals.clear()
        for complaint in self._complaints:
            complaint.uphold()

    def _count_failure(self, stage: str, prefiller: Engine, cause: str, detail: str) -> None:
        self._context.metrics.count_failure(prefiller.name, stage, cause)
        logger.warning(
            "request %s: %s from %s to %s failed: %s",
            self._forwarded.timeline.safe_id,
            stage,
            prefiller.name,
            self._decoder.name,
            detail,
        )

    # ---- The end

    def _conclude(self, outcome: str, arrival: Arrival) -> None:
        self._context.metrics.prefills_by_outcome(outcome).inc()
        timeline = self._forwarded.timeline
        timeline.outcome = outcome
        timeline.transferred = arrival.ended_at or monotonic()

    def _abandon(self) -> None:
        if self._is_accepted and not self.task.done():
            self._forwarded.timeline.outcome = "pending"  # No report has borne the headers out.
        self.task.cancel()
        self._drop()

    def _drop(self) -> None:
        if not self._is_dropped:
            self._is_dropped = True
            self._flow.cancel(self._context.link, self._ranks, self._ids())

    def _ids(self) -> list[str]:
        """Return the id of each prompt's transfer."""
        prompts = range(self._completion.prompts)
        return [contract.transfer_id(self.req_id, prompt) for prompt in prompts]
