"""The first token after a transfer: on idle engines, and on a decoder that is busy."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import requests
from figures import Row, spread
from servers import WAIT_S
from vllm_pairs import Flow, Pair, Served
from vllm_rig import REST_S, WARM_UPS, Engine, new_prompt, turns

Flows = Mapping[tuple[Pair, str], Flow]

ALONE = "one engine"
OWN_HIT = "own prefix cache"
LOADED_TOKENS = 2048
_ROUND = 10  # prompts that a prefiller's prefix cache holds at a time
_RUNNING = "vllm:num_requests_running"
_BETWEEN_TOKENS = "vllm:inter_token_latency_seconds"


def idle(args: argparse.Namespace, flows: Flows) -> Iterator[Row]:
    pairs = list(dict.fromkeys(pair for pair, _ in flows))
    for blocks in ("new", "scattered"):
        if blocks == "scattered":
            engines = [engine for pair in pairs for engine in (pair.prefiller, pair.decoder)]
            with ThreadPoolExecutor(len(engines)) as pool:
                list(pool.map(lambda engine: _scatter(engine, args), engines))
        for tokens in args.tokens:
            for row in _idle_rows(flows, pairs, tokens, turns(args, tokens)):
                yield {"table": "idle", "blocks": blocks} | row


def _idle_rows(flows: Flows, pairs: list[Pair], tokens: int, count: int) -> Iterator[Row]:
    ours = pairs[0]
    timed = {(ours, ALONE): lambda prompt: Served(ours.prefiller.first_token(prompt)), **flows}
    times, after_reply, own_hits = defaultdict(list), defaultdict(list), []
    with contextlib.ExitStack() as proofs:
        for pair in pairs:
            requests_each_turn = sum(each is pair for each, _ in flows)
            proofs.enter_context(pair.decoder.loading(count * requests_each_turn * (tokens - 1)))
        for turn in range(count):
            for key, flow in list(timed.items())[:: 1 if turn % 2 else -1]:
                prompt, began = new_prompt(tokens), time.perf_counter()
                first_token, prefilled = flow(prompt)
                times[key].append((first_token - began) * 1e3)
                after_reply[key] += [(first_token - prefilled) * 1e3] if prefilled else []
                time.sleep(REST_S)
    prompt = new_prompt(tokens + 1)  # so that it leaves one token to compute, as a transfer does
    for _ in range(count):
        began = time.perf_counter()
        own_hits.append((ours.decoder.first_token(prompt) - began) * 1e3)
        time.sleep(REST_S)
    alone, own_hit = (statistics.median(x[WARM_UPS:]) for x in (times[ours, ALONE], own_hits))
    for pair, name in timed:
        kept, replies = times[pair, name][WARM_UPS:], after_reply[pair, name][WARM_UPS:]
        row = {"name": pair.name, "flow": name, "tokens": tokens, **spread("ms", kept)}
        row["added_ms"] = round(statistics.median(kept) - alone, 1)
        if name == "held":  # its decoder is asked only after the reply
            row["beyond_own_hit_ms"] = round(statistics.median(replies) - own_hit, 1)
        yield row | {"times_ms": kept}
    yield {"name": ours.name, "flow": OWN_HIT, "tokens": tokens} | spread("ms", own_hits[WARM_UPS:])


def _scatter(engine: Engine, args: argparse.Namespace) -> None:
    """Answers that are generated side by side take turns at the free blocks, as under traffic."""
    blocks, block_size = (int(engine.cache_config[x]) for x in ("num_gpu_blocks", "block_size"))
    tokens = min(0.9 * blocks * block_size / args.answers, max(args.tokens))
    prompts = [new_prompt(8) for _ in range(args.answers)]
    engine.post(prompts, None, stream=False, tokens=max(int(tokens), 1))


def loaded(args: argparse.Namespace, flows: Flows) -> Iterator[Row]:
    """The prefiller has each prompt in its prefix cache, which keeps its compute off the GPU."""
    tokens = min(LOADED_TOKENS, max(args.tokens))
    timed = {key: flow for key, flow in flows.items() if key[1] != "proxy"}  # which hides the reply
    times, gaps, steps = defaultdict(list), defaultdict(list), defaultdict(list)
    for _ in range(max(1, 3 * args.repeats // _ROUND)):
        for (pair, name), flow in timed.items():
            prompts = [new_prompt(tokens + 1) for _ in range(_ROUND)]
            for prompt in prompts:
                pair.prefiller.complete(prompt)
            with _streaming(pair.decoder, args.answers, max(args.tokens)):
                with _between_tokens(pair.decoder, steps[pair, name]):
                    time.sleep(3 / args.rate)
                with (
                    pair.decoder.loading(_ROUND * tokens),
                    _between_tokens(pair.decoder, gaps[pair, name]),
                ):
                    times[pair, name] += _arrivals(flow, prompts, args.rate)
    for (pair, name), kept in times.items():
        row = {"table": "loaded", "name": pair.name, "flow": name, "tokens": tokens}
        row |= spread("ms", kept) | {"step_ms": round(statistics.fmean(steps[pair, name]), 2)}
        yield row | {
            "others_token_ms": round(statistics.fmean(gaps[pair, name]), 2),
            "times_ms": kept,
        }


def _arrivals(flow: Flow, prompts: list[list[int]], rate: float) -> Iterator[float]:
    began = time.perf_counter()
    for count, prompt in enumerate(prompts, 1):
        first_token, prefilled = flow(prompt)
        yield (first_token - prefilled) * 1e3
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
