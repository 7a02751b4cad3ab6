"""Measures the speeds of two idle engines, which `pdtransfer replay` needs."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator

from figures import Row
from load.workload import mean_length
from vllm_rig import Engine, new_prompt

_REPEATS = 3
_STEPS = 24


def measure(args: argparse.Namespace, prefiller: Engine, decoder: Engine) -> Iterator[Row]:
    """Time each engine alone, and while the other works, since they may share a GPU."""
    context_tokens = mean_length(*args.prompt_tokens)

    def new_batch() -> list[list[int]]:
        return [new_prompt(context_tokens) for _ in range(args.seats)]

    def prefill_s() -> float:
        """The prompts are new, and fill several steps."""
        return _seconds(prefiller, new_batch(), 1)

    def step_ms(prompts: list[list[int]]) -> float:
        """The prompts are cached, and what their first token takes is left out."""
        steps_s = _median(lambda: _seconds(decoder, prompts, 1 + _STEPS))
        first_s = _median(lambda: _seconds(decoder, prompts, 1))
        return round(1e3 * (steps_s - first_s) / _STEPS, 2)

    batch = new_batch()
    prefill_s()
    _seconds(decoder, batch, 2)
    for other in ("idle", "busy"):
        with _repeating(lambda: _seconds(decoder, batch, _STEPS), other == "busy"):
            tokens_per_s = args.seats * context_tokens / _median(prefill_s)
        row: Row = {"other_engine": other, "prefill_tokens_per_s": round(tokens_per_s)}
        with _repeating(prefill_s, other == "busy"):
            row["step_ms_at_one_seat"] = step_ms(batch[:1])
            row["step_ms_at_all_seats"] = step_ms(batch)
        cache = decoder.cache_config
        yield row | {
            "seats": args.seats,
            "step_tokens": args.step_tokens,
            "cache_tokens": int(cache["num_gpu_blocks"]) * int(cache["block_size"]),
        }


def _seconds(engine: Engine, prompts: list[list[int]], tokens: int) -> float:
    start = time.perf_counter()
    with engine.post(prompts, None, stream=True, tokens=tokens) as response:
        for _ in response.iter_content(None):
            pass
    return time.perf_counter() - start


def _median(timing: Callable[[], float]) -> float:
    return statistics.median(timing() for _ in range(_REPEATS))


@contextlib.contextmanager
def _repeating(work: Callable[[], object], is_wanted: bool) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while is_wanted and not done.is_set():
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
