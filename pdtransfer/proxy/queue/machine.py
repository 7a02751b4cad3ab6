"""The queue. It starts a request when a prefiller needs work and a decoder will have room."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic

from pdtransfer.core.messages import Room
from pdtransfer.proxy.queue.pool import HEAD_START, Pool
from pdtransfer.proxy.queue.station import Station, Stay
from pdtransfer.proxy.queue.ticket import Shortcut, State, Ticket
from pdtransfer.proxy.routing.homes import Worker
from pdtransfer.proxy.routing.policies import Assignment, Policy

# A prompt goes to a busy prefiller that has its prefix, unless the wait is so many times the gain.
_WAIT_FOR_GAIN = 32


@dataclass(kw_only=True, slots=True)
class _Run(Generic[Worker]):
    """A request that has started."""

    started: float
    # The engine had so many tokens to compute, up to the end of this request's prompt.
    tokens_to_compute: int
    # A prefiller has the request while this is set.
    assignment: Assignment[Worker] | None = None
    prefillers_work: int = 0
    prefill_s: float = 0.0
    first_token_at: float | None = None


class Queue(Generic[Worker]):
    """Call `advance` after each event, and now and then while requests wait.

    It returns the tickets that have started or were turned away, and their `state` says which.
    """

    def __init__(
        self,
        policy: type[Policy[Worker]],
        *,
        origin: str,
        target_s: float | None = None,
        token_target_s: float | None = None,
    ) -> None:
        """Engines know our requests by `origin`. `target_s` is the target for the first token."""
        self._prefill_policy = policy()
        self._decode_policy = policy()
        self._origin = origin
        self.pools: defaultdict[str, Pool] = defaultdict(
            lambda: Pool(target_s=target_s, token_target_s=token_target_s)
        )
        self.stations: defaultdict[Worker, Station] = defaultdict(Station)
        self._runs: dict[Ticket[Worker], _Run[Worker]] = {}
        self._decided: list[Ticket[Worker]] = []

    @property
    def waiting(self) -> int:
        return sum(len(pool.line) for pool in self.pools.values())

    @property
    def is_idle(self) -> bool:
        return not self._runs and not self.waiting

    # ---- Events

    def submit(self, ticket: Ticket[Worker], now: float) -> None:
        if not ticket.prompts:
            self._start_at_once(ticket, now)
            return
        pool = self.pools[ticket.pool]
        if not ticket.is_retry:
            pool.demand.arrived(seats=ticket.seats, tokens=ticket.tokens, now=now)
        if not pool.line:
            pool.target.line_begins(now)
        pool.line.add(ticket)
        self._start_all(pool, now, newcomer=ticket)
        may_overtake = ticket.state is State.WAITING and ticket.may_take_shortcut
        if may_overtake and not pool.line.has_higher_priority_than(ticket):
            # Those ahead may wait for a prefiller, of which this request might need none.
            self._try_to_start(ticket, now, is_new=True, needs_shortcut=True)
        if ticket.state is State.WAITING and pool.target.binds(ticket):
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
        if not ticket.shortcut:
            target = self.pools[ticket.pool].target
            target.first_token(tokens_to_compute=run.tokens_to_compute, seconds=now - run.started)

    def end(self, ticket: Ticket[Worker], now: float, output_tokens: int = 0) -> None:
        """The answer is over, or the client has left."""
        if ticket.state is State.WAITING:
            self.pools[ticket.pool].line.remove(ticket)
        elif ticket.state is State.STARTED:
            self._end_run(ticket, self._runs.pop(ticket), now, output_tokens)
        else:
            return
        ticket.state = State.ENDED
        ticket.drop_blocks()

    def hear(self, worker: Worker, room: Room | None, *, is_guess: bool = False) -> None:
        station = self.stations[worker]
        station.hear(room, self._origin)
        station.has_reported = room is not None and not is_guess

    def hear_hint(self, worker: Worker, blocks: Sequence[Hashable], *, as_decoder: bool) -> None:
        """Another proxy has given a prompt to an engine."""
        if as_decoder:
            self._decode_policy.hear(worker, blocks)
            self.stations[worker].keep(blocks)
        else:
            self._prefill_policy.hear(worker, blocks)

    def forget(self, worker: Worker) -> None:
        """Drop what is known of an engine that has left or restarted."""
        self.hear(worker, None)
        self._drop_if_blank(worker)
        self._prefill_policy.forget(worker)
        self._decode_policy.forget(worker)

    def advance(self, now: float) -> list[Ticket[Worker]]:
        for pool in self.pools.values():
            self._start_all(pool, now)
            for ticket in pool.target.too_late(now):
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
        lines = sorted((pool.line for pool in self.pools.values()), key=len, reverse=True)
        weak = filter(None, (line.weakest(priority, tenant) for line in lines))
        weakest = max(weak, key=lambda ticket: ticket.priority, default=None)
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

    def _start_all(self, pool: Pool, now: float, newcomer: Ticket[Worker] | None = None) -> None:
        blocked: set[Hashable] = set()
        while ticket := pool.line.first(blocked):
            self._try_to_start(ticket, now, is_new=ticket is newcomer)
            if ticket.state is State.WAITING:
                blocked.add(ticket.needs)

    def _try_to_start(
        self, ticket: Ticket[Worker], now: float, *, is_new: bool, needs_shortcut: bool = False
    ) -> None:
        pool = self.pools[ticket.pool]
        needs = ticket.needs
        usable = needs.decoders()
        if not usable:
            self._turn_away(ticket, State.UNSERVED)
            return
        prefillers = self._prefillers(ticket)
        # An engine begins a step before we hear of the last one's end, so it takes work for two
        # to keep them full. But nothing can overtake what an engine has.
        steps = 1 if pool.line.may_be_outranked(ticket) else 2
        lookahead = pool.target.lookahead

        def needs_work(engine: Worker) -> bool:
            return self.stations[engine].needs_work(steps=steps, lookahead=lookahead)

        hungry = list(filter(needs_work, prefillers))
        most_local = self._shortcut_tokens(ticket, prefillers)

        def has_shortcut(decoder: Worker) -> bool:
            station = self.stations[decoder]
            if not (most_local and station.has_reported and station.has_time_for_shortcut(now)):
                return False
            return station.backlog + station.new_tokens(ticket.prompt) <= most_local

        def can_be_computed_for(decoder: Worker) -> bool:
            if needs_shortcut:
                return has_shortcut(decoder)
            if any(needs.may_pair(each, decoder) for each in hungry) or has_shortcut(decoder):
                return True
            is_alone = not any(needs.may_pair(each, decoder) for each in prefillers)
            return is_alone and needs_work(decoder)

        ready = self._with_room(ticket, usable, can_be_computed_for)
        if not ready:
            return
        decoder = self._choose_decoder(ready, ticket)
        paired = [each for each in prefillers if needs.may_pair(each, decoder)]
        takes_shortcut = bool(paired) and has_shortcut(decoder)
        if paired and not takes_shortcut:
            offers = self._worthwhile(ticket, paired, hungry)
        else:
            offers = {decoder: self.stations[decoder].new_tokens(ticket.prompt)}
        if pool.target.binds(ticket) and not takes_shortcut:
            offers = self._in_time(ticket, offers, now, is_new=is_new)
        if not offers:
            self._turn_away(ticket, State.LATE)
            return

        if not is_new:
            pool.target.line_moves(ticket, now)
        pool.line.take(ticket)
        run: _Run[Worker] = _Run(started=now, tokens_to_compute=0)
        stay = Stay(seats=ticket.seats, tokens=ticket.tokens, work=0)
        if takes_shortcut:
            ticket.shortcut = Shortcut.SHORT if ticket.tokens <= most_local else Shortcut.CACHED
            self.stations[decoder].take_shortcut(
                offers[decoder] * pool.target.seconds_per_token, now
            )
        if paired and not takes_shortcut:
            self._give_to_prefiller(ticket, run, offers)
        else:
            stay.work = offers[decoder]
            run.tokens_to_compute = self.stations[decoder].backlog + stay.work
        pool.demand.started(
            tokens=ticket.tokens,
            work=0 if takes_shortcut else stay.work or run.prefillers_work,
            seconds_per_token=pool.target.seconds_per_token,
            now=now,
        )
        self.stations[decoder].keep(ticket.prompt.blocks)
        self._begin(ticket, run, decoder, stay)

    def _start_at_once(self, ticket: Ticket[Worker], now: float) -> None:
        if usable := ticket.needs.decoders():
            awake = [each for each in usable if not self.stations[each].is_paused]
            decoder = self._choose_decoder(awake or usable, ticket)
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

    def _shortcut_tokens(self, ticket: Ticket[Worker], prefillers: Sequence[Worker]) -> float:
        if not (ticket.may_take_shortcut and prefillers):
            return 0
        backlog = min(self.stations[each].backlog for each in prefillers)
        return self.pools[ticket.pool].shortcut_tokens(backlog)

    def _with_room(
        self, ticket: Ticket[Worker], decoders: Sequence[Worker], suits: Callable[[Worker], bool]
    ) -> list[Worker]:
        """Return the decoders that suit a request, and will have room for it.

        If any has, a full one counts too that has more of the prompt. Otherwise a busy fleet would
        give each turn of a conversation whichever seat came free.
        """
        stay = Stay(seats=ticket.seats, tokens=ticket.tokens, work=0)
        outlook = self.pools[ticket.pool].outlook(ticket)
        has_room = {each: self.stations[each].will_have_room(stay, outlook) for each in decoders}
        roomy = [each for each in decoders if has_room[each] and suits(each)]
        if not roomy or all(has_room.values()):
            return roomy

        def cached(decoder: Worker) -> int:
            return self._decode_policy.cached_blocks(decoder, ticket.prompt.blocks)

        most_cached = max(map(cached, roomy))
        outlook = outlook._replace(turnover=outlook.turnover + HEAD_START)
        homes = [each for each in decoders if not has_room[each] and cached(each) > most_cached]
        return roomy + [
            each
            for each in homes
            if self.stations[each].will_have_room(stay, outlook) and suits(each)
        ]

    def _choose_decoder(self, decoders: Sequence[Worker], ticket: Ticket[Worker]) -> Worker:
        running = {decoder: self.stations[decoder].requests for decoder in decoders}
        # An engine that reports its room passes hints on too.
        hears_others = self.stations[decoders[0]].has_reported
        return self._decode_policy.assign_decoder(running, ticket.prompt, hears_others=hears_others)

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
        prompt = ticket.prompt
        return prompt.tokens_after(self._prefill_policy.cached_blocks(prefiller, prompt.blocks))

    def _give_to_prefiller(
        self, ticket: Ticket[Worker], run: _Run[Worker], offers: dict[Worker, int]
    ) -> None:
        run.assignment = self._prefill_policy.assign(list(offers), ticket.prompt.blocks)
        ticket.prefiller = run.assignment.worker
        station = self.stations[ticket.prefiller]
        work = offers[ticket.prefiller]
        run.prefillers_work = work
        run.tokens_to_compute = station.backlog + work
        station.add(ticket, Stay(seats=ticket.prompts, tokens=ticket.tokens, work=work))

    # ---- The target

    def _in_time(
        self, ticket: Ticket[Worker], offers: dict[Worker, int], now: float, *, is_new: bool
    ) -> dict[Worker, int]:
        """Keep the engines at which the request's first token would meet the target."""
        pool = self.pools[ticket.pool]
        is_alone = is_new and len(pool.line) == 1
        waited_s = now - ticket.arrived
        kept = {}
        for worker, work in offers.items():
            backlog = self.stations[worker].backlog
            # No later try would fare better than at an idle engine. This also mends a bad forecast.
            is_at_its_best = is_alone and not backlog
            is_met = pool.target.is_met(waited_s=waited_s, tokens_to_compute=backlog + work)
            if is_met or is_at_its_best:
                kept[worker] = work
        return kept

    def _refuse_or_watch(self, ticket: Ticket[Worker], now: float) -> None:
        """Refuse a newcomer that would wait too long, or else note until when it can wait."""
        pool = self.pools[ticket.pool]
        prefillers = self._prefillers(ticket)
        work = min((self._work(ticket, each) for each in prefillers), default=ticket.tokens)
        waited_s = now - ticket.arrived + pool.target.wait_s(pool.line.ahead_of(ticket))
        if pool.target.is_met(waited_s=waited_s, tokens_to_compute=work):
            pool.target.watch(ticket, work)
        else:
            self._turn_away(ticket, State.LATE)

    # ---- Ending

    def _turn_away(self, ticket: Ticket[Worker], state: State) -> None:
        pool = self.pools[ticket.pool]
        ticket.retry_after_s = pool.target.wait_s(pool.line.ahead_of(ticket))
        pool.line.remove(ticket)
        ticket.state = state
        ticket.drop_blocks()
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
        if ticket.seats and output_tokens:
            self._learn(ticket, run, self.stations[ticket.decoder], now, output_tokens)
        self._leave(ticket.decoder, ticket)

    def _learn(
        self, ticket: Ticket[Worker], run: _Run[Worker], decoder: Station, now: float, tokens: int
    ) -> None:
        """Learn from an answer of so many tokens."""
        pool = self.pools[ticket.pool]
        pool.line.charge(ticket, tokens)
        decoder.keep_answer(tokens)
        # An answer that is not streamed shows no first token.
        decode_s = now - (run.first_token_at or run.started + run.prefill_s)
        pool.answered(tokens=tokens / ticket.seats, prefill_s=run.prefill_s, decode_s=decode_s)
        pool.demand.answered(
            prompt_tokens=ticket.tokens / ticket.prompts,
            output_tokens=tokens / ticket.seats,
            decode_s=decode_s,
            batch=decoder.requests,
            room=decoder.room,
            now=now,
        )

    def _leave(self, worker: Worker, ticket: Ticket[Worker]) -> None:
        self.stations[worker].remove(ticket)
        self._drop_if_blank(worker)

    def _drop_if_blank(self, worker: Worker) -> None:
        """Keep no record of an engine that has left, once its last request has ended."""
        station = self.stations[worker]
        if station.room is None and not station.requests:
            del self.stations[worker]
