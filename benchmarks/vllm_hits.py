"""The first token of one engine: after a hit in RAM, and after a miss, beside no connector."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator

from figures import Row, spread
from vllm_rig import OURS, REST_S, WARM_UPS, Engine, new_prompt, turns

PLAIN, DECODER = "no connector", "pdtransfer, a decoder"
CACHE, RAW, OFFLOADING = "pdtransfer", "pdtransfer, raw", "OffloadingConnector"


def our_cache(args: argparse.Namespace, **settings: object) -> dict[str, object]:
    settings |= {"pd_role": "cache", "local_cpu": True, "max_local_cpu_size": args.ram}
    return {"kv_connector": OURS, "kv_role": "kv_both", "kv_connector_extra_config": settings}


def measure(args: argparse.Namespace) -> Iterator[Row]:
    transfers = {
        PLAIN: None,
        DECODER: {"kv_connector": OURS, "kv_role": "kv_consumer"},
        CACHE: our_cache(args),
    }
    if args.raw:
        transfers[RAW] = our_cache(args, pd_compression="off")
    if "offloading" in args.beside:
        theirs = {"kv_connector_extra_config": {"cpu_bytes_to_use": int(args.ram * 2**30)}}
        transfers[OFFLOADING] = {"kv_connector": OFFLOADING, "kv_role": "kv_both"} | theirs
    with contextlib.ExitStack() as stack:
        engines = {}
        for name, transfer in transfers.items():
            engines[name] = Engine(args, max(args.tokens), transfer, args.logs / f"{name}.log")
            stack.callback(engines[name].close)
        for engine in engines.values():
            engine.wait_until_ready()
        for tokens in args.tokens:
            yield from _rows(engines, tokens, turns(args, tokens))


def _rows(engines: dict[str, Engine], tokens: int, count: int) -> Iterator[Row]:
    """A prompt has one token more, so that a hit leaves one to compute."""
    times = defaultdict(list)

    def time_it(name: str, what: str, prompt: list[int]) -> None:
        time.sleep(REST_S)
        began = time.perf_counter()
        times[what, name].append((engines[name].first_token(prompt) - began) * 1e3)

    for turn in range(count):
        for name in list(engines)[:: -1 if turn % 2 else 1]:
            prompt = new_prompt(tokens + 1)
            time_it(name, "miss", prompt)
            if name in (CACHE, RAW, OFFLOADING):
                with hit(engines[name], tokens, turn):
                    time_it(name, "hit", prompt)
    plain = statistics.median(times["miss", PLAIN][WARM_UPS:])
    for (what, name), each in sorted(times.items()):
        kept = each[WARM_UPS:]
        row = {"table": "cache", "name": name, "flow": what, "tokens": tokens, **spread("ms", kept)}
        added = {"added_ms": round(row["ms"] - plain, 1)} if what == "miss" else {}
        if name in (CACHE, RAW):
            used = engines[name].metric("pdtransfer_cache_used_bytes")
            row["bytes_a_chunk"] = round(used / engines[name].metric("pdtransfer_cache_chunks"))
        yield row | added | {"times_ms": kept}


def hit(engine: Engine, tokens: int, turn: int) -> contextlib.AbstractContextManager[None]:
    """Around a prompt's second request, which must then come from the connector's cache."""
    engine.forget_prefixes()
    # A warm-up may come before the cache is ready. A hybrid's hit ends with a block.
    block_size = int(engine.cache_config["block_size"])
    return engine.loading(0 if turn < WARM_UPS else tokens // block_size * block_size)
