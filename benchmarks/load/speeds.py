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
_SHORT_PROMPT_TOKENS = 16


def measure(args: argparse.Namespace, prefiller: Engine, decoder: Engine) -> Iterator[Row]:
    """Time each engine alone, and while the other works, since they may share a GPU."""
    context_tokens = mean_length(*args.prompt_tokens)
    batch = [new_prompt(context_tokens) for _ in range(args.seats)]
    full_tokens = min(args.step_tokens, args.prompt_tokens[1])

    def prefill_s(tokens: int) -> float:
        return _seconds(prefiller, [new_prompt(tokens)], 1)

    def step_ms(prompts: list[list[int]]) -> float:
        """The prompts are cached, and what their first token takes is left out."""
        steps_s = _median(lambda: _seconds(decoder, prompts, 1 + _STEPS))
        first_s = _median(lambda: _seconds(decoder, prompts, 1))
        return round(1e3 * (steps_s - first_s) / _STEPS, 2)

    prefill_s(full_tokens)
    _seconds(decoder, batch, 2)
    for other in ("idle", "busy"):
        with _repeating(lambda: _seconds(decoder, batch, _STEPS), other == "busy"):
            short_s = _median(lambda: prefill_s(_SHORT_PROMPT_TOKENS))
            full_s = _median(lambda: prefill_s(full_tokens))
        tokens_per_s = (full_tokens - _SHORT_PROMPT_TOKENS) / (full_s - short_s)
        row = {
            "other_engine": other,
            "prefill_tokens_per_s": round(tokens_per_s),
            "prefill_step_ms": round(1e3 * (short_s - _SHORT_PROMPT_TOKENS / tokens_per_s), 2),
        }
        with _repeating(lambda: prefill_s(args.prompt_tokens[1]), other == "busy"):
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
