"""The line for one model, and what the queue has learned of that model's engines."""

from __future__ import annotations

from pdtransfer.proxy.queue.forecast import Mean, Turnover
from pdtransfer.proxy.queue.line import AnyTicket, Line
from pdtransfer.proxy.queue.scaling import Demand
from pdtransfer.proxy.queue.station import Outlook
from pdtransfer.proxy.queue.target import Target

# A request that outranks others may overfill a decoder by this share, and so may one whose
# conversation is there. Its wait for a seat then passes during its prefill.
HEAD_START = 0.125
# So many tokens cost any engine less than a transfer does.
_NEGLIGIBLE_TOKENS = 32


class Pool:
    def __init__(self, *, target_s: float | None, token_target_s: float | None) -> None:
        self.line = Line()
        self.target = Target(target_s)
        self.demand = Demand(token_target_s)
        self._turnover = Turnover()
        self._output_tokens = Mean()
        self._step_s = Mean()

    def answered(self, *, tokens: float, prefill_s: float, decode_s: float) -> None:
        """Learn from an answer, of which each sample had so many `tokens`."""
        self._output_tokens.add(tokens)
        self._turnover.add(prefill_s=prefill_s, decode_s=decode_s)
        if tokens > 1:
            self._step_s.add(decode_s / (tokens - 1))

    def outlook(self, ticket: AnyTicket) -> Outlook:
        turnover = self._turnover.value
        if self.line.has_lower_priority_than(ticket):
            turnover += HEAD_START
        # On average a request is half way through its answer.
        return Outlook(turnover=turnover, growth=self._output_tokens.value / 2)

    def shortcut_tokens(self, prefillers_backlog: int) -> float:
        """Return how many tokens of prompts a decoder may have to compute at a time.

        They hold up each of its answers, which is what prefillers are there to prevent. So they
        may take as long as one of its steps, or up to two where a prefiller would make them wait.
        """
        if not self.target.seconds_per_token:
            return _NEGLIGIBLE_TOKENS
        in_a_step = self._step_s.value / self.target.seconds_per_token
        return max(_NEGLIGIBLE_TOKENS, in_a_step + min(in_a_step, prefillers_backlog))
