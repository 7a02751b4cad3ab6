"""The queue alone, with engines that are only names, and then with the modelled ones of replay."""

import itertools
import math
import random
from collections import Counter
from typing import NamedTuple

import pytest

from pdtransfer.core.messages import Room, Tally
from pdtransfer.proxy.queue.forecast import FirstToken
from pdtransfer.proxy.queue.machine import Queue
from pdtransfer.proxy.queue.ticket import State, Ticket
from pdtransfer.proxy.replay.engine import Engine, Speeds
from pdtransfer.proxy.replay.run import Fleet, Run, Targets
from pdtransfer.proxy.replay.trace import TraceRequest
from pdtransfer.proxy.routing.policies import CacheAware
from pdtransfer.proxy.routing.prompts import Outline


class Among(NamedTuple):
    """Each letter names an engine."""

    prefiller_names: str = "p"
    decoder_names: str = "d"

    def prefillers(self):
        return self.prefiller_names

    def decoders(self):
        return self.decoder_names

    def may_pair(self, prefiller, decoder):
        return True


def room(**changes):
    usual = {"seats": 100, "step_tokens": 1000, "kv_tokens": 10**6, "free_tokens": 10**6}
    return Room(**usual | changes)


def new_queue(target_s=None, **rooms):
    queue = Queue(CacheAware, origin="us", target_s=target_s)
    for name, its_room in ({"p": room(), "d": room()} | rooms).items():
        queue.hear(name, its_room)
    return queue


def submit(queue, tokens=100, now=0.0, needs=None, blocks=(), **fields):
    fields.setdefault("prompt", Outline(tokens=tokens, blocks=list(blocks)))
    ticket = Ticket(needs=needs or Among(), arrived=now, **fields)
    queue.submit(ticket, now)
    queue.take_decided()
    return ticket


def started(tickets):
    return [ticket.state is State.STARTED for ticket in tickets]


def serve_in_turn(queue, running, count, output_tokens=0):
    """End the one request that runs, so many times. Return those that start."""
    order = []
    for _ in range(count):
        queue.end(running, 0.0, output_tokens)
        (running,) = queue.advance(0.0)
        order.append(running)
    return order


def test_a_prefiller_is_given_work_for_two_steps():
    queue = new_queue()
    tickets = [submit(queue, 1200) for _ in range(4)]
    assert started(tickets) == [True, True, False, False]
    queue.prefilled(tickets[0], 1.0)
    assert queue.advance(1.0) == [tickets[2]]


def test_it_is_one_step_while_a_higher_priority_is_in_use():
    queue = new_queue()

    def starts_of_three():
        tickets = [submit(queue, 1200) for _ in range(3)]
        count = sum(started(tickets))
        for ticket in tickets:
            queue.end(ticket, 0.0)
        return count

    queue.end(submit(queue, priority=-1), 0.0)
    counts = [starts_of_three() for _ in range(400)]
    assert set(counts[:300]) == {1}
    assert counts[-1] == 2


def test_a_long_prompt_makes_way_when_its_engine_reports_the_last_step():
    queue = new_queue()
    submit(queue, 50_000)
    waiting = submit(queue)
    for backlog in (50_000, 20_000, 900):
        assert queue.advance(0.0) == []
        queue.hear("p", room(tallies={"us": Tally(requests=1, backlog=backlog)}))
    assert queue.advance(0.0) == [waiting]


def test_a_report_from_before_a_request_does_not_hide_it():
    queue = new_queue()
    submit(queue, 5000)
    for _ in range(3):
        queue.hear("p", room())
    assert submit(queue).state is State.WAITING


@pytest.mark.parametrize("full", [room(seats=3), room(kv_tokens=1000, free_tokens=350)])
def test_a_request_waits_for_a_seat_and_for_blocks(full):
    queue = new_queue(d=full)
    tickets = [submit(queue) for _ in range(4)]
    assert started(tickets) == [True, True, True, False]
    queue.end(tickets[1], 0.0)
    assert queue.advance(0.0) == [tickets[3]]


@pytest.mark.parametrize("is_streamed", [True, False])
def test_a_prefill_starts_for_each_seat_that_will_be_free_by_its_end(is_streamed):
    queue = new_queue(d=room(seats=4))
    for now in range(0, 300, 3):
        earlier = submit(queue, now=now)
        queue.prefilled(earlier, now + 1)
        if is_streamed:
            queue.first_token(earlier, now + 1)
        queue.end(earlier, now + 3, output_tokens=10)
    # A prefill takes half as long as an answer, so two of four seats come free meanwhile.
    assert sum(started([submit(queue, now=300) for _ in range(8)])) == 6


@pytest.mark.parametrize("size", [{"samples": 999}, {"tokens": 10**7}])
def test_a_huge_request_fills_one_decoder_and_waits_for_none_to_empty(size):
    queue = new_queue()
    small = submit(queue)
    huge = submit(queue, **size)
    queue.prefilled(huge, 0.0)
    after = submit(queue)
    listing = submit(queue, tokens=0, prompts=0)
    assert started([small, huge, after, listing]) == [True, True, False, True]


def test_both_engines_are_chosen_when_the_request_starts():
    queue = new_queue(d=room(seats=1), e=room(seats=1), q=room())
    first, second, third = (submit(queue, 2000, needs=Among("pq", "de")) for _ in range(3))
    assert third.decoder is None
    queue.end(second, 0.0)
    queue.advance(0.0)
    assert (third.prefiller, third.decoder) == (second.prefiller, second.decoder)
    assert first.prefiller != second.prefiller


def test_a_full_engine_holds_up_only_those_who_need_it():
    queue = new_queue(d=room(seats=1), e=room())
    bound = [submit(queue, 2000) for _ in range(2)]
    needs_no_prefiller = submit(queue, needs=Among("", "e"))
    assert started([*bound, needs_no_prefiller]) == [True, False, True]


def test_a_decoders_own_prefills_pass_through_the_queue():
    queue = new_queue()
    tickets = [submit(queue, 1200, needs=Among("", "d")) for _ in range(3)]
    assert started(tickets) == [True, True, False]
    queue.first_token(tickets[0], 1.0)
    assert queue.advance(1.0) == [tickets[2]]


def test_a_paused_engine_is_given_nothing():
    queue = new_queue(d=room(is_paused=True))
    ticket = submit(queue)
    assert ticket.state is State.WAITING
    queue.hear("d", room())
    assert queue.advance(0.0) == [ticket]
    queue.hear("p", room(is_paused=True))
    alone = submit(queue)
    assert (alone.prefiller, alone.decoder) == (None, "d")


def test_each_of_two_proxies_gets_half_of_a_full_decoder():
    queue = new_queue(d=room(seats=8, tallies={"them": Tally(requests=8)}))
    assert sum(started([submit(queue, 1) for _ in range(8)])) == 4


def test_a_lower_priority_number_goes_first():
    queue = new_queue(d=room(seats=1))
    running = submit(queue)
    for priority in (0, 5, -1, 0, -3):
        submit(queue, priority=priority)
    assert [each.priority for each in serve_in_turn(queue, running, 5)] == [-3, -1, 0, 0, 5]


def test_tenants_share_by_tokens_and_not_by_requests():
    queue = new_queue(d=room(seats=1))
    running = submit(queue)
    for _ in range(200):
        submit(queue, 400, tenant="long")
        submit(queue, 100, tenant="short")
    served = Counter(each.tenant for each in serve_in_turn(queue, running, 100))
    assert served == {"long": 20, "short": 80}


def test_the_tokens_of_an_answer_count_too():
    queue = new_queue(d=room(seats=1))
    running = submit(queue, tenant="terse")
    for tenant in ("terse", "wordy") * 100:
        submit(queue, tenant=tenant)
    served = Counter()
    for _ in range(100):
        output_tokens = 700 if running.tenant == "wordy" else 100
        (running,) = serve_in_turn(queue, running, 1, output_tokens)
        served[running.tenant] += 1
    assert served["wordy"] == pytest.approx(20, abs=2)


def test_a_newcomer_is_not_charged_for_what_another_lane_was_served():
    queue = new_queue(d=room(seats=1), e=room())
    running = submit(queue)
    for _ in range(10):
        submit(queue, tenant="flood")
    for _ in range(100):
        queue.end(submit(queue, needs=Among("", "e"), tenant="elsewhere"), 0.0, 1000)
    newcomer = submit(queue, tenant="new")
    assert newcomer in serve_in_turn(queue, running, 2)


def test_a_flood_makes_way_for_another_tenant_but_not_for_itself():
    queue = new_queue(d=room(seats=1))
    flood = [submit(queue, tenant="flood") for _ in range(5)]
    assert not queue.make_way(priority=0, tenant="flood")
    assert not queue.make_way(priority=1, tenant="other")
    assert queue.make_way(priority=0, tenant="other")
    assert queue.take_decided() == [flood[-1]]
    assert flood[-1].state is State.DISPLACED


def test_only_a_request_that_has_cost_nothing_is_refused():
    queue = new_queue(target_s=1.0, d=room(seats=1))
    submit(queue)
    new = submit(queue)
    retry = submit(queue, is_retry=True)
    assert queue.advance(0.99) == []
    assert queue.advance(1.0) == [new]
    assert (new.state, retry.state) == (State.LATE, State.WAITING)


def test_a_hopeless_request_is_refused_at_once_and_told_when_the_line_is_gone():
    queue = new_queue(target_s=10.0, d=room(seats=1))
    running = submit(queue)
    for now in range(0, 30, 3):  # A request takes three seconds.
        following = submit(queue, now=now)
        queue.end(running, now + 3)
        (running,) = queue.advance(now + 3)
        assert running is following
    tickets = [submit(queue, now=30) for _ in range(5)]
    assert [ticket.state for ticket in tickets] == [State.WAITING] * 4 + [State.LATE]
    assert tickets[-1].retry_after_s == pytest.approx(12)


def test_a_stall_does_not_shut_an_idle_fleet():
    queue = new_queue(target_s=1.0)
    stalled = submit(queue)
    queue.first_token(stalled, 600.0)
    queue.end(stalled, 600.0)
    assert submit(queue, now=601.0).state is State.STARTED


def test_the_forecast_finds_the_line():
    forecast = FirstToken()
    rng = random.Random(0)
    for _ in range(200):
        tokens = rng.randrange(100, 10_000)
        forecast.add(tokens, 0.05 + tokens / 20_000)
    assert forecast.seconds(8000) == pytest.approx(0.45, rel=0.02)
    assert forecast.margin_s < 0.02


@pytest.mark.parametrize("seed", range(20))
def test_any_order_of_events_leaves_nothing_behind(seed):
    rng = random.Random(seed)
    queue = new_queue(target_s=rng.choice([None, 0.2]))
    tickets = []
    decisions = Counter()
    for now in (tick / 100 for tick in range(400)):
        some = rng.choice(tickets) if tickets else None
        event = rng.randrange(9) if some else 0
        if event < 3:
            needs = Among(rng.choice(["", "p", "pq"]), rng.choice(["", "d", "de", "e"]))
            fields = {"priority": rng.randrange(3), "tenant": rng.randrange(4)}
            tickets.append(
                Ticket(
                    needs=needs, arrived=now, prompt=Outline(tokens=rng.randrange(2000)), **fields
                )
            )
            queue.submit(tickets[-1], now)
        elif event == 3:
            rng.choice([queue.prefilled, queue.first_token])(some, now)
        elif event == 4:
            queue.end(some, now, rng.randrange(50))
        elif event == 5:
            queue.hear(rng.choice("pqde"), room(seats=rng.randrange(1, 4)))
        elif event == 6:
            queue.forget(rng.choice("pqde"))
        elif event == 7:
            queue.change_prefiller(some, tried=[some.prefiller])
        else:
            queue.make_way(priority=rng.randrange(3), tenant=rng.randrange(4))
        decisions.update(queue.advance(now))
        assert queue.waiting == sum(ticket.state is State.WAITING for ticket in tickets)
    while not queue.is_idle:
        running = [ticket for ticket in tickets if ticket.state is State.STARTED]
        for ticket in running:
            queue.end(ticket, 4.0)
        decided = queue.advance(4.0)
        assert running or decided
        decisions.update(decided)
    assert set(decisions.values()) == {1}
    for name in "pqde":
        queue.forget(name)
    assert not queue.stations


# ---- Under load

TARGETS = Targets(first_token=1.5, token=0.05)
SECONDS = 60
# The prefiller bounds the first pair at so many requests a second, and the decoder the second.
BOUNDS = pytest.mark.parametrize(("seats", "capacity"), [(64, 15.0), (32, 10.0)])


def load(seats, streams, seconds=SECONDS):
    """Each stream has a rate, and the fields of its requests."""
    speeds = Speeds(
        prefill_rate=30_000,
        step_time=0.008,
        full_step_time=0.02,
        seats=seats,
        step_tokens=8192,
        kv_tokens=400_000,
        cache_blocks=0,
    )
    rng = random.Random(0)
    arrivals = [
        (rng.uniform(0, seconds), fields)
        for rate, fields in streams
        for _ in range(round(rate * seconds))
    ]
    run = Run(Fleet([Engine(speeds)], [Engine(speeds)]), target_s=TARGETS.first_token)
    for block, (at, fields) in zip(itertools.count(), sorted(arrivals, key=lambda each: each[0])):
        (tokens,) = rng.choices([512, 2048, 8192], weights=[5, 4, 1])
        run.submit(TraceRequest([block], at, tokens, rng.randint(32, 256)), at, **fields)
    return run.finish()


@BOUNDS
def test_overload_costs_no_goodput_and_next_to_no_prefill(seats, capacity):
    good = {}
    for times in (0.5, 1, 2, 10):
        outcomes = load(seats, [(times * capacity, {})])
        good[times] = sum(outcome.meets(TARGETS) for outcome in outcomes)
        prefilled = sum(outcome.ticket.prefiller is not None for outcome in outcomes)
        assert good[times] >= 0.98 * prefilled
    assert good[0.5] >= 0.99 * 0.5 * capacity * SECONDS
    assert min(good[2], good[10]) >= max(good[1], 0.95 * capacity * SECONDS)


@BOUNDS
def test_high_priority_hardly_feels_an_overload(seats, capacity):
    def slowest(times):
        rate = times * capacity
        streams = [(0.9 * rate, {}), (0.1 * rate, {"priority": -1})]
        # A 99th percentile needs some hundreds of requests.
        outcomes = load(seats, streams, seconds=4000 / rate)
        urgent = [outcome for outcome in outcomes if outcome.ticket.priority]
        waits = sorted((each.first_token_at or math.inf) - each.ticket.arrived for each in urgent)
        return waits[int(0.99 * len(waits))]

    assert slowest(2) <= 2 * slowest(0.5)


@BOUNDS
def test_a_flood_leaves_another_tenant_its_share(seats, capacity):
    tokens = Counter()
    for outcome in load(
        seats, [(0.6 * capacity, {"tenant": "a"}), (5 * capacity, {"tenant": "b"})]
    ):
        if outcome.meets(TARGETS):
            request = outcome.request
            tokens[outcome.ticket.tenant] += request.prompt_tokens + request.output_tokens
    assert tokens["a"] >= 0.9 * tokens.total() / 2
