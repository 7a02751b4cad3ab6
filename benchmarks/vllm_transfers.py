"""The first two tokens after a transfer: on idle engines, and on a decoder that is busy."""

from __future__ import annotations

import argparse
import contextlib
import functools
import multiprocessing
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import requests
from figures import Row
from servers import WAIT_S
from turns import Timing, Turns, figures_of, since, timed
from vllm_pairs import Flow, Pair
from vllm_rig import PLAIN, Engine, new_prompt

Flows = Mapping[tuple[Pair, str], Flow]

ALONE = "one engine"
LOADED_TOKENS = 2048
_ROUND = 10  # prompts that a prefiller's prefix cache holds at a time
_RUNNING = "vllm:num_requests_running"
_BETWEEN_TOKENS = "vllm:inter_token_latency_seconds"


def idle(args: argparse.Namespace, plain: Engine, flows: Flows) -> Iterator[Row]:
    """The streamed flow is timed through the proxy alone, which is how a client meets it."""
    flows = {(pair, name): flow for (pair, name), flow in flows.items() if name != "streamed"}
    pairs = list(dict.fromkeys(pair for pair, _ in flows))
    for blocks in args.blocks:
        if blocks == "scattered":
            engines = [plain, *(x for pair in pairs for x in (pair.prefiller, pair.decoder))]
            with ThreadPoolExecutor(len(engines)) as pool:
                list(pool.map(lambda engine: _scatter(engine, args), engines))
        for tokens in args.tokens:
            for row in _idle_rows(args, plain, flows, tokens, is_ordered=blocks == "new"):
                yield {"table": "idle", "blocks": blocks} | row


def _idle_rows(
    args: argparse.Namespace, plain: Engine, flows: Flows, tokens: int, *, is_ordered: bool
) -> Iterator[Row]:
    def ask_alone() -> dict[Hashable, Timing]:
        return {ALONE: timed(plain.two_tokens, new_prompt(tokens))}

    def ask(pair: Pair, name: str) -> dict[Hashable, Timing]:
        if is_ordered:
            pair.order_blocks()
        return {(pair, name): timed(flows[pair, name], new_prompt(tokens))}

    flows_of = Counter(pair for pair, _ in flows)
    before = {pair: pair.decoder.counts() for pair in flows_of}
    turns = Turns(args, tokens, baselines=dict.fromkeys(flows, ALONE))
    turns.take([ask_alone, *(functools.partial(ask, pair, name) for pair, name in flows)])
    takes_tokens = {
        pair: pair.decoder.prove_transfers(before[pair], turns.count * count, tokens - 1)
        for pair, count in flows_of.items()
    }
    yield {"name": PLAIN, "flow": ALONE, "tokens": tokens} | turns.figures(ALONE)
    for pair, name in flows:
        row = {"name": pair.name, "flow": name, "tokens": tokens} | turns.figures((pair, name))
        yield row | {"handed_over": takes_tokens[pair]}


def _scatter(engine: Engine, args: argparse.Namespace) -> None:
    """Answers that are generated side by side take turns at the free blocks, as under traffic."""
    blocks, block_size = (int(engine.cache_config[x]) for x in ("num_gpu_blocks", "block_size"))
    tokens = min(0.9 * blocks * block_size / args.answers, max(args.tokens))
    prompts = [new_prompt(8) for _ in range(args.answers)]
    engine.post(prompts, None, stream=False, tokens=max(int(tokens), 1))


def loaded(args: argparse.Namespace, flows: Flows) -> Iterator[Row]:
    """The prefiller has each prompt in its prefix cache, which keeps its compute off the GPU."""
    tokens = min(LOADED_TOKENS, max(args.tokens))
    # The proxy hides the prefiller's reply.
    flows = {(pair, name): flow for (pair, name), flow in flows.items() if name != "proxy"}
    times, gaps, steps = defaultdict(list), defaultdict(list), defaultdict(list)
    takes_tokens = {}
    for _ in range(args.rounds):
        for (pair, name), flow in flows.items():
            prompts = [new_prompt(tokens + 1) for _ in range(_ROUND)]
            for prompt in prompts:
                pair.prefiller.complete(prompt)
            before = pair.decoder.counts()
            with _streaming(pair.decoder, args.answers, max(args.tokens)):
                with _between_tokens(pair.decoder, steps[pair, name]):
                    time.sleep(3 / args.rate)
                with _between_tokens(pair.decoder, gaps[pair, name]):
                    times[pair, name] += _arrivals(flow, prompts, args.rate)
            takes_tokens[pair] = pair.decoder.prove_transfers(before, _ROUND, tokens)
    for (pair, name), timings in times.items():
        row = {"table": "loaded", "name": pair.name, "flow": name, "tokens": tokens}
        row |= figures_of(timings)
        row["step_ms"] = round(statistics.fmean(steps[pair, name]), 2)
        row["others_token_ms"] = round(statistics.fmean(gaps[pair, name]), 2)
        yield row | {"handed_over": takes_tokens[pair]}


def _arrivals(flow: Flow, prompts: list[list[int]], rate: float) -> Iterator[Timing]:
    began = time.perf_counter()
    for count, prompt in enumerate(prompts, 1):
        served = flow(prompt)
        yield since(served.prefilled, served)
        time.sleep(max(0, began + count / rate - time.perf_counter()))


@contextlib.contextmanager
def _between_tokens(engine: Engine, means_ms: list[float]) -> Iterator[None]:
    """Adds the mean time between two tokens of an answer meanwhile, as the engine counts it."""

    def totals() -> list[float]:
        return [engine.metric(f"{_BETWEEN_TOKENS}_{name}") for name in ("sum", "count")]

    before = totals()
    yield
    seconds, count = (now - then for now, then in zip(totals(), before, strict=True))
    if not count:
        raise SystemExit(f"{engine.log.stem} took no step between arrivals: lower --rate")
    means_ms.append(seconds / count * 1e3)


@contextlib.contextmanager
def _streaming(engine: Engine, answers: int, tokens: int) -> Iterator[None]:
    """Another process reads the answers, so that they do not delay this one's clock."""
    body = {"model": "m", "prompt": [new_prompt(8) for _ in range(answers)], "stream": True}
    body |= {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    reader = multiprocessing.get_context("spawn").Process(target=_read, args=(engine.url, body))
    reader.start()
    try:
        engine.wait(lambda: engine.metric(_RUNNING) >= answers, f"{answers} answers at once")
        yield
        if engine.metric(_RUNNING) < answers or engine.metric("vllm:num_preemptions_total"):
            raise SystemExit(f"{engine.log.stem}: the answers ended, or its cache is too small")
    finally:
        reader.kill()
        reader.join()
    # An engine's gauges change only with its output.
    engine.wait(lambda: engine.complete([1]) and not engine.metric(_RUNNING), "end of the answers")


def _read(url: str, body: object) -> None:
    with requests.post(f"{url}/v1/completions", json=body, stream=True, timeout=WAIT_S) as reply:
        for _ in reply.iter_content(None):
            pass
