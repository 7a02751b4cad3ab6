"""The queue. It starts a request when a prefiller needs work and a decoder will have room."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic

from pdtransfer.core.messages import Room
from pdtransfer.proxy.queue.forecast import Mean, Turnover
from pdtransfer.proxy.queue.line import Line
from pdtransfer.proxy.queue.station import Outlook, Station, Stay
from pdtransfer.proxy.queue.target import Target
from pdtransfer.proxy.queue.ticket import State, Ticket
from pdtransfer.proxy.routing.policies import Assignment, Policy, Worker

# A prompt goes to a busy prefiller that has its prefix, unless the wait is so many times the gain.
_WAIT_FOR_GAIN = 32
# A request that outranks others may overfill a decoder by this share. Its wait for a seat then
# passes during its prefill.
_HEAD_START = 0.125


@dataclass(kw_only=True, slots=True)
class _Run(Generic[Worker]):
    """A request that has started."""

    started: float
    # The engine had so many tokens to compute, up to the end of this request's prompt.
    tokens_to_compute: int
    # A prefiller has the request while this is set.
    assignment: Assignment[Worker] | None = None
    prefill_s: float = 0.0
    first_token_at: float | None = None


class Queue(Generic[Worker]):
    """Call `advance` after each event, and now and then while requests wait.

    It returns the tickets that have started or were turned away, and their `state` says which.
    """

    def __init__(
        self, policy: type[Policy[Worker]], *, origin: str, target_s: float | None = None
    ) -> None:
        """Engines know our requests by `origin`. `target_s` is the target for the first token."""
        self._prefill_policy = policy()
        self._decode_policy = policy()
        self._origin = origin
        self._target = Target(target_s)
        self.line = Line()
        self.stations: defaultdict[Worker, Station] = defaultdict(Station)
        self._runs: dict[Ticket[Worker], _Run[Worker]] = {}
        self._decided: list[Ticket[Worker]] = []
        self._turnover = Turnover()
        self._output_tokens = Mean()

    @property
    def is_idle(self) -> bool:
        return not self.line and not self._runs

    # ---- Events

    def submit(self, ticket: Ticket[Worker], now: float) -> None:
        if not ticket.prompts:
            self._start_at_once(ticket, now)
            return
        if not self.line:
            self._target.line_begins(now)
        self.line.add(ticket)
        self._start_all(now, newcomer=ticket)
        if ticket.state is State.WAITING and self._target.binds(ticket):
            self._refuse_or_watch(ticket, now)

    def prefilled(self, ticket: Ticket[Worker], now: float) -> None:
        """The prefiller has answered or failed. Repeats are harmless, as for the next two."""
        run = self._runs.get(ticket)
        if run and run.assignment:
            run.prefill_s = now - run.started
            self._leave_prefiller(ticket, run)

    def first_token(self, ticket: Ticket[Worker], now: float) -> None:
        run = self._runs.get(ticket)
        if run is None or run.first_token_at is not None:
            return
        run.first_token_at = now
        self.prefilled(ticket, now)
        assert ticket.decoder is not None
        self.stations[ticket.decoder].computed(ticket)
        self._target.first_token(tokens_to_compute=run.tokens_to_compute, seconds=now - run.started)

    def end(self, ticket: Ticket[Worker], now: float, output_tokens: int = 0) -> None:
        """The answer is over, or the client has left."""
        if ticket.state is State.WAITING:
            self.line.remove(ticket)
        elif ticket.state is State.STARTED:
            self._end_run(ticket, self._runs.pop(ticket), now, output_tokens)
        else:
            return
        ticket.state = State.ENDED
        ticket.blocks = ()  # The heap may keep the ticket for a while.

    def hear(self, worker: Worker, room: Room | None) -> None:
        self.stations[worker].hear(room, self._origin)

    def forget(self, worker: Worker) -> None:
        """Drop what is known of an engine that has left or restarted."""
        self.hear(worker, None)
        self._drop_if_blank(worker)
        self._prefill_policy.forget(worker)
        self._decode_policy.forget(worker)

    def advance(self, now: float) -> list[Ticket[Worker]]:
        self._start_all(now)
        for ticket in self._target.too_late(now):
            self._turn_away(ticket, State.LATE)
        return self.take_decided()

    def take_decided(self) -> list[Ticket[Worker]]:
        """This does in place of `advance` after `submit`, which starts all that can start."""
        decided = self._decided
        self._decided = []
        return decided

    # ---- Requests to the queue

    def make_way(self, *, priority: int, tenant: Hashable) -> bool:
        """Turn away a request that has less claim than a newcomer. Return whether there was one."""
        weakest = self.line.weakest(priority, tenant)
        if weakest is not None:
            self._turn_away(weakest, State.DISPLACED)
        return weakest is not None

    def change_prefiller(self, ticket: Ticket[Worker], tried: Collection[Worker]) -> Worker | None:
        """Give a started request to another prefiller at once, since its decoder waits already."""
        run = self._runs.get(ticket)
        if run is None or ticket.decoder is None:
            return None
        self._leave_prefiller(ticket, run)
        untried = [each for each in self._prefillers(ticket) if each not in tried]
        paired = [each for each in untried if ticket.needs.may_pair(each, ticket.decoder)]
        if not paired:
            return None
        self._give_to_prefiller(ticket, run, {each: self._work(ticket, each) for each in paired})
        return ticket.prefiller

    # ---- Starting

    def _start_all(self, now: float, newcomer: Ticket[Worker] | None = None) -> None:
        blocked: set[Hashable] = set()
        while ticket := self.line.first(blocked):
            self._try_to_start(ticket, now, is_new=ticket is newcomer)
            if ticket.state is State.WAITING:
                blocked.add(ticket.needs)

    def _try_to_start(self, ticket: Ticket[Worker], now: float, *, is_new: bool) -> None:
        needs = ticket.needs
        usable = needs.decoders()
        if not usable:
            self._turn_away(ticket, State.UNSERVED)
            return
        prefillers = self._prefillers(ticket)
        # An engine begins a step before we hear of the last one's end, so it takes work for two
        # to keep them full. But nothing can overtake what an engine has.
        steps = 1 if self.line.may_be_outranked(ticket) else 2
        lookahead = self._target.lookahead

        def needs_work(engine: Worker) -> bool:
            return self.stations[engine].needs_work(steps=steps, lookahead=lookahead)

        hungry = list(filter(needs_work, prefillers))

        def can_be_computed_for(decoder: Worker) -> bool:
            if any(needs.may_pair(each, decoder) for each in hungry):
                return True
            is_alone = not any(needs.may_pair(each, decoder) for each in prefillers)
            return is_alone and needs_work(decoder)

        stay = Stay(seats=ticket.seats, tokens=ticket.tokens, work=0)
        outlook = self._outlook(ticket)
        roomy = [each for each in usable if self.stations[each].will_have_room(stay, outlook)]
        ready = list(filter(can_be_computed_for, roomy))
        if not ready:
            return
        decoder = self._choose_decoder(ready, ticket)
        paired = [each for each in prefillers if needs.may_pair(each, decoder)]
        offers = self._worthwhile(ticket, paired, hungry) if paired else {decoder: ticket.tokens}
        if self._target.binds(ticket):
            offers = self._in_time(ticket, offers, now, is_new=is_new)
        if not offers:
            self._turn_away(ticket, State.LATE)
            return

        if not is_new:
            self._target.line_moves(ticket, now)
        self.line.take(ticket)
        run: _Run[Worker] = _Run(started=now, tokens_to_compute=0)
        if paired:
            self._give_to_prefiller(ticket, run, offers)
        else:
            stay.work = ticket.tokens
            run.tokens_to_compute = self.stations[decoder].backlog + stay.work
        self._begin(ticket, run, decoder, stay)

    def _start_at_once(self, ticket: Ticket[Worker], now: float) -> None:
        if usable := ticket.needs.decoders():
            decoder = self._choose_decoder(usable, ticket)
            run: _Run[Worker] = _Run(started=now, tokens_to_compute=0, first_token_at=now)
            self._begin(ticket, run, decoder, Stay(seats=0, tokens=0, work=0))
        else:
            ticket.state = State.UNSERVED
            self._decided.append(ticket)

    def _begin(
        self, ticket: Ticket[Worker], run: _Run[Worker], decoder: Worker, stay: Stay
    ) -> None:
        self.stations[decoder].add(ticket, stay)
        ticket.decoder = decoder
        ticket.state = State.STARTED
        self._runs[ticket] = run
        self._decided.append(ticket)

    # ---- The choice of engines

    def _prefillers(self, ticket: Ticket[Worker]) -> list[Worker]:
        """Leave out those that are paused. If all are, a decoder need not wait for them."""
        return [each for each in ticket.needs.prefillers() if not self.stations[each].is_paused]

    def _choose_decoder(self, decoders: Sequence[Worker], ticket: Ticket[Worker]) -> Worker:
        running = {decoder: self.stations[decoder].requests for decoder in decoders}
        shortlist = self._decode_policy.shortlist_decoders(running)
        assignment = self._decode_policy.assign(shortlist, ticket.blocks)
        assignment.finish()  # A decoder's load is counted in requests, not in blocks.
        return assignment.worker

    def _worthwhile(
        self, ticket: Ticket[Worker], prefillers: Sequence[Worker], hungry: Sequence[Worker]
    ) -> dict[Worker, int]:
        """Return the prefillers that need work or are worth a wait, with the work for each."""
        work = {each: self._work(ticket, each) for each in prefillers}
        offers = {each: work[each] for each in hungry if each in work}
        least_work = min(offers.values())
        for each in prefillers:
            if self.stations[each].backlog < _WAIT_FOR_GAIN * (least_work - work[each]):
                offers[each] = work[each]
        return offers

    def _work(self, ticket: Ticket[Worker], prefiller: Worker) -> int:
        """Estimate how many of a request's tokens a prefiller would have to compute."""
        blocks = max(1, len(ticket.blocks))
        missing = blocks - self._prefill_policy.cached_blocks(prefiller, ticket.blocks)
        return max(1, ticket.tokens * missing // blocks)

    def _give_to_prefiller(
        self, ticket: Ticket[Worker], run: _Run[Worker], offers: dict[Worker, int]
    ) -> None:
        run.assignment = self._prefill_policy.assign(list(offers), ticket.blocks)
        ticket.prefiller = run.assignment.worker
        station = self.stations[ticket.prefiller]
        work = offers[ticket.prefiller]
        run.tokens_to_compute = station.backlog + work
        station.add(ticket, Stay(seats=ticket.prompts, tokens=ticket.tokens, work=work))

    def _outlook(self, ticket: Ticket[Worker]) -> Outlook:
        turnover = self._turnover.value
        if self.line.has_lower_priority_than(ticket):
            turnover += _HEAD_START
        # On average a request is half way through its answer.
        return Outlook(turnover=turnover, growth=self._output_tokens.value / 2)

    # ---- The target

    def _in_time(
        self, ticket: Ticket[Worker], offers: dict[Worker, int], now: float, *, is_new: bool
    ) -> dict[Worker, int]:
        """Keep the engines at which the request's first token would meet the target."""
        is_alone = is_new and len(self.line) == 1
        waited_s = now - ticket.arrived
        kept = {}
        for worker, work in offers.items():
            backlog = self.stations[worker].backlog
            # No later try would fare better than at an idle engine. This also mends a bad forecast.
            is_at_its_best = is_alone and not backlog
            is_met = self._target.is_met(waited_s=waited_s, tokens_to_compute=backlog + work)
            if is_met or is_at_its_best:
                kept[worker] = work
        return kept

    def _refuse_or_watch(self, ticket: Ticket[Worker], now: float) -> None:
        """Refuse a newcomer that would wait too long, or else note until when it can wait."""
        prefillers = self._prefillers(ticket)
        work = min((self._work(ticket, each) for each in prefillers), default=ticket.tokens)
        waited_s = now - ticket.arrived + self._target.wait_s(self.line.ahead_of(ticket))
        if self._target.is_met(waited_s=waited_s, tokens_to_compute=work):
            self._target.watch(ticket, work)
        else:
            self._turn_away(ticket, State.LATE)

    # ---- Ending

    def _turn_away(self, ticket: Ticket[Worker], state: State) -> None:
        ticket.retry_after_s = self._target.wait_s(self.line.ahead_of(ticket))
        self.line.remove(ticket)
        ticket.state = state
        ticket.blocks = ()
        self._decided.append(ticket)

    def _leave_prefiller(self, ticket: Ticket[Worker], run: _Run[Worker]) -> None:
        if run.assignment is not None:
            self._leave(run.assignment.worker, ticket)
            run.assignment.finish()
            run.assignment = None

    def _end_run(
        self, ticket: Ticket[Worker], run: _Run[Worker], now: float, output_tokens: int
    ) -> None:
        self._leave_prefiller(ticket, run)
        assert ticket.decoder is not None
        self._leave(ticket.decoder, ticket)
        if not ticket.seats or not output_tokens:
            return
        self.line.charge(ticket, output_tokens)
        self._output_tokens.add(output_tokens / ticket.seats)
        # An answer that is not streamed shows no first token.
        decoding_since = run.first_token_at or run.started + run.prefill_s
        self._turnover.add(prefill_s=run.prefill_s, decode_s=now - decoding_since)

    def _leave(self, worker: Worker, ticket: Ticket[Worker]) -> None:
        self.stations[worker].remove(ticket)
        self._drop_if_blank(worker)

    def _drop_if_blank(self, worker: Worker) -> None:
        """Keep no record of an engine that has left, once its last request has ended."""
        station = self.stations[worker]
        if station.room is None and not station.requests:
            del self.stations[worker]
