"""Where each load gets its chunks: from the request with its id, or from those in the pool.

A claim finds its request in the same two ways.
"""

from __future__ import annotations

from pdtransfer.core.limits import Limits
from pdtransfer.core.receive.inbound import Claim, Inbound, Load
from pdtransfer.core.receive.matching import agrees, arrived
from pdtransfer.core.receive.requests import Requests, remove_from
from pdtransfer.core.states import InboundState
from pdtransfer.errors import DeadlineExceeded, PDError, PromptMismatch
from pdtransfer.model.keys import Prompt
from pdtransfer.model.layout import Layout

_MISMATCH = "the sender's prompt is not this load's: give each request its own req_id"
_NOT_BEGUN = "no sender began it, or had it in its queue, for pd_progress_timeout_sec"


class Loads:
    def __init__(self, *, layout: Layout, limits: Limits, requests: Requests) -> None:
        self._layout = layout
        self._limits = limits
        self._requests = requests
        self._unpacks = requests.unpacks
        # These loads wait for a request with their id to begin. The oldest comes first.
        self.waiting: dict[str, list[Load]] = {}

    def lookup(self, prompt: Prompt, start: int) -> int:
        """Count the leading tokens that have arrived. Those before `start` count as there."""
        _, end = arrived(self._layout, self._requests.ledger, prompt, start)
        return end

    def begin(self, load: Load, now: float) -> None:
        load.started_at = now
        if load.req_id is None:
            self._load_arrived(load, now)
            return
        requests = self._requests
        claim = requests.claims.by_id.get(load.req_id)
        if claim and claim.error:
            self._unpacks.finish(load, claim.error, now)
        elif unloaded := self._without_load(load.req_id):
            self._choose_request(load, unloaded, now)
        elif error := requests.for_load.pop(load.req_id):
            self._unpacks.finish(load, error, now)
        else:
            requests.for_sender.pop(load.req_id)
            self.waiting.setdefault(load.req_id, []).append(load)

    def claim(self, claim: Claim, now: float) -> None:
        requests = self._requests
        claims = requests.claims
        claim.started_at = now
        if claim.req_id is None:
            self._claim_arrived(claim)
            return
        claims.add(claim.req_id, claim)
        if claim.error:
            return
        if unloaded := self._without_load(claim.req_id):
            claims.has_begun(unloaded[-1])
        elif error := requests.for_load.pop(claim.req_id):
            claims.fail(claim, error)
        else:
            requests.for_sender.pop(claim.req_id)

    def hear_promises(self, req_ids: list[str], now: float) -> None:
        """A sender whose engine advances has these requests in its queue."""
        for req_id in req_ids:
            if claim := self._requests.claims.by_id.get(req_id):
                claim.promised_at = now
            for load in self.waiting.get(req_id, ()):
                load.promised_at = now
            # A request that was called off must still be turned away when it comes.
            self._requests.for_sender.renew(req_id, now)
            self._requests.for_later_attempts.renew(req_id, now)

    def match_keys(self, inbound: Inbound, now: float) -> None:
        """Check a request's new keys against its load, or find it one."""
        if load := inbound.load:
            if agrees(self._layout, load, inbound, load.checked):
                load.checked = len(inbound.keys)
            else:
                self._requests.fail(inbound, PromptMismatch(_MISMATCH), now)
        elif loads := self.waiting.get(inbound.req_id):
            self._choose_load(inbound, loads, now)

    def unpack_ready(self) -> None:
        self._unpacks.launch(self._unpacked)

    def cancel_waiting(self, req_id: str, error: PDError, now: float) -> bool:
        """Fail the oldest load that waits for this id. Return whether there was one."""
        loads = self.waiting.get(req_id)
        if not loads:
            return False
        self._fail_waiting(loads[0], error, now)
        self._requests.for_sender.put(req_id, error, now)
        return True

    def abandon(self, load: Load, error: PDError, now: float) -> None:
        """Fail a load, if it still waits for its request to begin."""
        if load in self.waiting.get(load.req_id or "", ()):
            self._fail_waiting(load, error, now)

    def fail_overdue(self, now: float) -> None:
        for load in self._all_waiting():
            if self._is_overdue(load, now):
                self._fail_waiting(load, DeadlineExceeded(_NOT_BEGUN), now)
        claims = self._requests.claims
        for req_id, claim in claims.by_id.items():
            if claim.begun is not None and self._is_overdue(claim, now):
                error = DeadlineExceeded(_NOT_BEGUN)
                self._requests.note_failure(req_id, error)
                claims.fail(claim, error)

    def close(self, error: PDError, now: float) -> None:
        for load in self._all_waiting():
            self._fail_waiting(load, error, now)
        for claim in self._requests.claims.by_id.values():
            self._requests.claims.fail(claim, error)

    def _is_overdue(self, waiter: Load | Claim, now: float) -> bool:
        limits = self._limits
        return now >= limits.renewed(waiter.started_at, waiter.promised_at, limits.progress_s)

    def _without_load(self, req_id: str) -> list[Inbound]:
        return [inbound for inbound in self._requests.by_id.get(req_id, ()) if not inbound.load]

    def _choose_request(self, load: Load, unloaded: list[Inbound], now: float) -> None:
        """The load has come second. It takes the oldest request whose keys agree with it."""
        requests = self._requests
        for inbound in unloaded:
            if agrees(self._layout, load, inbound):
                requests.attach(inbound, load)
                if inbound.state is InboundState.COMPLETE:
                    requests.deliver(inbound, load, now)
                return
        self._unpacks.finish(load, PromptMismatch(_MISMATCH), now)
        if unloaded[0].streamed:
            requests.fail(unloaded[0], PromptMismatch(_MISMATCH), now, leave_tombstone=False)
        else:
            requests.stats.count_failure(PromptMismatch())

    def _choose_load(self, inbound: Inbound, loads: list[Load], now: float) -> None:
        """The request has come second. It takes the oldest load whose prompt agrees with it."""
        for load in loads:
            if agrees(self._layout, load, inbound):
                remove_from(self.waiting, inbound.req_id, load)
                self._requests.attach(inbound, load)
                return
        self._fail_waiting(loads[0], PromptMismatch(_MISMATCH), now)
        if inbound.streamed:
            self._requests.fail(inbound, PromptMismatch(_MISMATCH), now, leave_tombstone=False)

    def _load_arrived(self, load: Load, now: float) -> None:
        """Load what is in the pool, and end the oldest request that brought it."""
        chunks, tokens = arrived(self._layout, self._requests.ledger, load.prompt, load.start)
        load.total_tokens = tokens
        self._unpacks.add(load, chunks)
        # A request may end in a chunk before `start`, which the load itself has no use for.
        end = max(tokens, load.start)
        for key in self._last_keys(load.prompt, end, tokens):
            if self._requests.end_unread(key):
                break
        self._unpacks.finish(load, end, now)

    def _claim_arrived(self, claim: Claim) -> None:
        """Claim the oldest request that has brought the prompt, and that nobody else has."""
        assert claim.prompt is not None
        tokens = self.lookup(claim.prompt, 0)
        for key in self._last_keys(claim.prompt, tokens, tokens):
            for inbound in self._requests.unread(key):
                if not inbound.is_claimed:
                    self._requests.claims.add_staged(claim, inbound)
                    return

    def _last_keys(self, prompt: Prompt, end: int, total: int) -> list[str]:
        """List the keys in which a request for so much of a prompt may end, the longest first."""
        keys = prompt.keys(0, end, total) + prompt.state_keys(end, self._layout.state_chunks)
        # A request with no chunks has the empty key as its last.
        return keys[::-1] or [""]

    def _unpacked(self, load: Load, error: PDError | None, now: float) -> None:
        requests = self._requests
        inbound = load.inbound
        requests.note_read(now)
        if error and inbound and inbound.state is not InboundState.ENDED:
            requests.fail(inbound, error, now)
        elif error and not isinstance(load.outcome, PDError):
            self._fail(load, error, now)
        elif load.outcome is not None:
            self._unpacks.finish(load, load.outcome, now)
        elif inbound and inbound.state is InboundState.COMPLETE:
            requests.deliver(inbound, load, now)
        elif inbound:
            # The load has freed pages, so its request may be given more.
            requests.admission.offer(inbound)

    def _all_waiting(self) -> list[Load]:
        return [load for loads in self.waiting.values() for load in loads]

    def _fail_waiting(self, load: Load, error: PDError, now: float) -> None:
        remove_from(self.waiting, load.req_id or "", load)
        self._fail(load, error, now)

    def _fail(self, load: Load, error: PDError, now: float) -> None:
        self._requests.note_failure(load.req_id or "", error)
        self._unpacks.finish(load, error, now)
