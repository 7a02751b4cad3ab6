"""Where each load gets its chunks: from the request with its id, or from those in the pool."""

from __future__ import annotations

from pdtransfer.core.limits import Limits
from pdtransfer.core.receive.inbound import Inbound, Load
from pdtransfer.core.receive.matching import agrees, arrived
from pdtransfer.core.receive.requests import Requests, remove_from
from pdtransfer.core.states import InboundState
from pdtransfer.errors import DeadlineExceeded, PDError, PromptMismatch
from pdtransfer.model.keys import Prompt
from pdtransfer.model.layout import Layout

_MISMATCH = "the sender's prompt is not this load's: give each request its own req_id"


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
        unclaimed = [inbound for inbound in requests.by_id.get(load.req_id, ()) if not inbound.load]
        if unclaimed:
            self._choose_request(load, unclaimed, now)
        elif error := requests.for_load.pop(load.req_id):
            self._unpacks.finish(load, error, now)
        else:
            requests.for_sender.pop(load.req_id)
            self.waiting.setdefault(load.req_id, []).append(load)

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
            if now >= load.started_at + self._limits.progress_s:
                error = DeadlineExceeded("no sender began it within pd_progress_timeout_sec")
                self._fail_waiting(load, error, now)

    def close(self, error: PDError, now: float) -> None:
        for load in self._all_waiting():
            self._fail_waiting(load, error, now)

    def _choose_request(self, load: Load, unclaimed: list[Inbound], now: float) -> None:
        """The load has come second. It takes the oldest request whose keys agree with it."""
        requests = self._requests
        for inbound in unclaimed:
            if agrees(self._layout, load, inbound):
                requests.attach(inbound, load)
                if inbound.state is InboundState.COMPLETE:
                    requests.deliver(inbound, load, now)
                return
        self._unpacks.finish(load, PromptMismatch(_MISMATCH), now)
        if unclaimed[0].streamed:
            requests.fail(unclaimed[0], PromptMismatch(_MISMATCH), now, leave_tombstone=False)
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
        keys = load.prompt.keys(0, end, tokens)
        keys += load.prompt.state_keys(end, self._layout.state_chunks)
        # A request with no chunks has the empty key as its last.
        for key in reversed(keys or [""]):
            if self._requests.end_unread(key):
                break
        self._unpacks.finish(load, end, now)

    def _unpacked(self, load: Load, error: PDError | None, now: float) -> None:
        requests = self._requests
        inbound = load.inbound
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
