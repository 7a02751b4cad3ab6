"""Real servers with a short lease, and a decoder with one seat that requests must queue for."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.kit import until
from tests.vllm.flows import FLOWS, held, streamed
from tests.vllm.servers import REQUEST_S, Server, assert_same, token_ids

pytestmark = [pytest.mark.timeout(900), pytest.mark.servers, pytest.mark.long]

LEASE_S = 1
SETTINGS = {"pd_lease_sec": LEASE_S, "pd_allocation_timeout_sec": LEASE_S}
TOKENS = 300


@pytest.fixture(scope="module")
def pair(tiny_model, tmp_path_factory):
    logs = tmp_path_factory.mktemp("waiting")
    # With priorities, a request that keeps the seat can be followed by the next such request.
    one_seat = "--max-num-seqs", 1, "--scheduling-policy", "priority"
    with (
        Server(tiny_model, logs / "p.log", role="kv_producer", **SETTINGS) as prefiller,
        Server(tiny_model, logs / "d.log", *one_seat, role="kv_consumer", **SETTINGS) as decoder,
    ):
        prefiller.ready()
        # A request for the decoder's ports would itself have to queue.
        ports = decoder.ready().spec("")
        decoder.spec = lambda req_id, **fields: ports | {"req_id": req_id, **fields}
        yield prefiller, decoder


def waiting(engine):
    return engine.metric("vllm:num_requests_waiting")


def pause(engine, **options):
    assert requests.post(f"{engine.url}/pause", params=options, timeout=REQUEST_S).ok


def ten_leases():
    """Return a condition that comes true after that long."""
    end = time.monotonic() + 11 * LEASE_S
    return lambda: time.monotonic() > end


@contextlib.contextmanager
def seat_taken(decoder):
    """Keep a decoder's one seat busy. Yield the calls that do so. Each computes one token."""
    calls, is_over = [], []

    def keep_busy():
        while not is_over:
            calls.append(decoder.complete([1], max_tokens=200, ignore_eos=True, priority=-1))

    with ThreadPoolExecutor() as pool:
        keepers = [pool.submit(keep_busy) for _ in range(3)]
        try:
            until(lambda: waiting(decoder) >= 2)
            yield calls
        finally:
            is_over.append(True)
    for keeper in keepers:
        keeper.result()


def start(pool, flows, pair, seed):
    prompts = [token_ids(seed + number, TOKENS) for number in range(len(flows))]
    return {
        pool.submit(flow, *pair, prompt): prompt
        for flow, prompt in zip(flows, prompts, strict=True)
    }


def check(calls, decoder, computed):
    """The decoder has computed just so many tokens of prompts by the end of these calls."""
    answers = [call.result() for call in calls]
    until(lambda: decoder.computed() >= computed)
    assert decoder.computed() == computed
    for answer, prompt in zip(answers, calls.values(), strict=True):
        assert_same(answer, decoder.alone(prompt))


def test_requests_that_queue_for_ten_leases_are_still_loaded(pair):
    prefiller, decoder = pair
    before = [each.computed() for each in pair]
    with ThreadPoolExecutor(6) as pool:
        with seat_taken(decoder) as keepers:
            calls = start(pool, FLOWS * 2, pair, seed=10)
            until(lambda: prefiller.computed() == before[0] + 6 * TOKENS)
            until(ten_leases())
            assert not any(call.done() for call in calls)
        check(calls, decoder, before[1] + len(keepers) + 2)  # Two are staged.
    assert prefiller.computed() == before[0] + 6 * TOKENS
    until(lambda: prefiller.is_clean() and decoder.is_clean())


def test_a_decoder_waits_ten_leases_for_a_paused_prefiller(pair):
    prefiller, decoder = pair
    before = decoder.computed()
    pause(prefiller, mode="keep")
    with ThreadPoolExecutor() as pool:
        calls = start(pool, [streamed], pair, seed=20)
        until(ten_leases())
        assert waiting(decoder) == 1 and not decoder.metric("vllm:kv_cache_usage_perc")
        prefiller.call("resume")
        check(calls, decoder, before)


@pytest.mark.parametrize("clear_cache", [False, True], ids=["keeping", "clearing"])
def test_a_pause_returns_while_transfers_wait(pair, clear_cache):
    prefiller, decoder = pair
    before = [each.computed() for each in pair]
    # A decoder's reset would come one step after its pause, and could meet the first transfer.
    pause(decoder, mode="keep", clear_cache=False)
    with ThreadPoolExecutor() as pool:
        calls = start(pool, [streamed, held], pair, seed=30 + 2 * clear_cache)
        until(lambda: prefiller.computed() == before[0] + 2 * TOKENS)
        # The paused decoder renews both transfers for far longer than this call may take.
        pause(prefiller, mode="wait", clear_cache=clear_cache)
        if not clear_cache:
            until(ten_leases())
        for each in pair:
            each.call("resume")
        check(calls, decoder, before[1] + clear_cache * 2 * TOKENS)
    until(lambda: prefiller.is_clean() and decoder.is_clean())
