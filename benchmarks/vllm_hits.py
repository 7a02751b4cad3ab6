"""One engine with a cache in RAM: a miss beside no connector, and a hit beside vLLM's own cache."""

from __future__ import annotations

import argparse
import contextlib
import functools
from collections.abc import Hashable, Iterator

from figures import Row, estimate
from turns import Timing, Turns, timed
from vllm_rig import OURS, PLAIN, TRANSFERRED, Engine, new_prompt

CACHE, RAW, OFFLOADING = "pdtransfer", "pdtransfer, raw", "OffloadingConnector"


def our_cache(args: argparse.Namespace, **settings: object) -> dict[str, object]:
    settings |= {"pd_role": "cache", "local_cpu": True, "max_local_cpu_size": args.ram}
    return {"kv_connector": OURS, "kv_role": "kv_both", "kv_connector_extra_config": settings}


def measure(args: argparse.Namespace, plain: Engine) -> Iterator[Row]:
    transfers = {CACHE: our_cache(args)}
    if args.raw:
        transfers[RAW] = our_cache(args, pd_compression="off")
    if "offloading" in args.beside:
        theirs = {"kv_connector_extra_config": {"cpu_bytes_to_use": int(args.ram * 2**30)}}
        transfers[OFFLOADING] = {"kv_connector": OFFLOADING, "kv_role": "kv_both"} | theirs
    with contextlib.ExitStack() as stack:
        caches = {}
        for name, transfer in transfers.items():
            caches[name] = Engine(args, max(args.tokens), transfer, args.logs / f"{name}.log")
            stack.callback(caches[name].close)
        plain.wait_until_ready()
        for engine in caches.values():
            wait_until_it_hits(engine, min(args.tokens))
        for tokens in args.tokens:
            yield from _rows(args, plain, caches, tokens)


def wait_until_it_hits(engine: Engine, tokens: int) -> None:
    """An engine answers before its cache is ready."""

    def hits() -> bool:
        engine.complete(prompt := new_prompt(tokens + 1))
        engine.forget_prefixes()
        engine.complete(prompt)
        return engine.metric(TRANSFERRED) >= _hit_tokens(engine, tokens)

    engine.wait_until_ready()
    engine.wait(hits, "hit", limit_s=60)


def hit(engine: Engine, tokens: int) -> contextlib.AbstractContextManager[None]:
    """Around a prompt's second request, which must then come from the connector's cache."""
    engine.forget_prefixes()
    return engine.loading(_hit_tokens(engine, tokens))


def _hit_tokens(engine: Engine, tokens: int) -> int:
    """A hybrid's hit ends with a block."""
    return tokens - tokens % int(engine.cache_config["block_size"])


def _rows(
    args: argparse.Namespace, plain: Engine, caches: dict[str, Engine], tokens: int
) -> Iterator[Row]:
    """A prompt has one token more, so that a hit leaves one to compute."""

    def ask(name: str, engine: Engine) -> dict[Hashable, Timing]:
        prompt = new_prompt(tokens + 1)
        timings = {("miss", name): timed(engine.two_tokens, prompt)}
        if engine is plain:
            engine.forget_prefixes()  # The other engines' prefix caches are emptied too.
        else:
            with hit(engine, tokens):
                timings["hit", name] = timed(engine.two_tokens, prompt)
        return timings

    baselines = {("miss", name): ("miss", PLAIN) for name in caches}
    if OFFLOADING in caches:
        baselines |= {("hit", name): ("hit", OFFLOADING) for name in caches if name != OFFLOADING}
    turns = Turns(args, tokens, baselines)
    turns.take([functools.partial(ask, *x) for x in [(PLAIN, plain), *caches.items()]])
    for what, name in sorted(turns.timings):
        row = {"table": "cache", "name": name, "flow": what, "tokens": tokens}
        row |= turns.figures((what, name))
        if what == "hit" and (what, name) in baselines:
            pairs = zip(turns.timings[what, OFFLOADING], turns.timings[what, name], strict=True)
            row |= estimate("times_as_soon", (x.first_ms / y.first_ms for x, y in pairs))
        if what == "hit" and name != OFFLOADING:
            used = caches[name].metric("pdtransfer_cache_used_bytes")
            row["bytes_a_chunk"] = round(used / caches[name].metric("pdtransfer_cache_chunks"))
        yield row
