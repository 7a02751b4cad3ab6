"""On real vLLM, the time from a prefill's end to the decoder's first token, beside NixlConnector.

    .venv-vllm/bin/python benchmarks/vllm_handoff.py [--json FILE]

One prefiller and one decoder are started for each connector, and each pair runs alone. The clock
starts when the prefiller's reply arrives here, and stops at the decoder's first streamed token.
The last row transfers nothing: it is the decoder's time for a prompt that its prefix cache holds.

--compression compares pd_compression: auto with off instead, on real text and in bfloat16.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from figures import Row, spread
from servers import HOST
from vllm_pairs import at_once, held
from vllm_rig import OURS, Engine, Served, new_parser, new_prompt, run, streamed_params

WARM_UPS = 2
NIXL, RAW = "NixlConnector", "raw"

Pair = tuple[Engine, Engine]


def start(args: argparse.Namespace, connector: str, side: str, logs: Path) -> Engine:
    host, namespace = getattr(args, f"{side}_host"), getattr(args, f"{side}_netns")
    transfer: dict[str, Any] = {
        "kv_connector": NIXL if connector == NIXL else OURS,
        "kv_role": "kv_producer" if side == "prefiller" else "kv_consumer",
    }
    if connector != NIXL:
        compression = "off" if connector == RAW else "auto"
        transfer["kv_connector_extra_config"] = {
            "pd_peer_host": host,
            "pd_compression": compression,
        }
    log = logs / f"{connector}-{side}.log"
    return Engine(args, max(args.tokens), transfer, log, host=host, namespace=namespace)


def streamed(prefiller: Engine, decoder: Engine, prompt: list[int]) -> Served:
    with ThreadPoolExecutor(1) as pool:
        return at_once(pool, prefiller, decoder, prompt, "", *streamed_params(decoder.ports()))


def cached(prefiller: Engine, decoder: Engine, prompt: list[int]) -> Served:
    decoder.complete(prompt)
    prefilled = time.perf_counter()
    return decoder.two_tokens(prompt)._replace(prefilled=prefilled)


ROWS: list[tuple[str, str, Callable[[Engine, Engine, list[int]], Served]]] = [
    ("pdtransfer, streamed", OURS, streamed),
    ("pdtransfer, held", OURS, held),
    ("NixlConnector", NIXL, held),
    ("no transfer (prefix cache)", OURS, cached),
]
COMPRESSION_ROWS = [
    (f"{flow.__name__}, {setting}", connector, flow)
    for flow in (streamed, held)
    for setting, connector in (("off", RAW), ("auto", OURS))
] + ROWS[-1:]
_passages = itertools.count(0, 97)


def passage(model: str, tokens: int) -> list[int]:
    from real_kv import text_ids

    return text_ids(model)[next(_passages) :][:tokens]


@contextlib.contextmanager
def running(pair: Pair) -> Iterator[None]:
    """Engines are stopped between their turns, since an idle NixlConnector spins on a core."""
    for engine in pair:
        engine.signal(signal.SIGCONT)
    yield
    for engine in pair:
        engine.signal(signal.SIGSTOP)


def start_pairs(args: argparse.Namespace, stack: contextlib.ExitStack) -> dict[str, Pair]:
    logs, pairs = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
    for connector in (OURS, RAW if args.compression else NIXL):
        prefiller = stack.enter_context(closing(start(args, connector, "prefiller", logs)))
        decoder = stack.enter_context(closing(start(args, connector, "decoder", logs)))
        pairs[connector] = prefiller, decoder
        with running(pairs[connector]):
            prefiller.wait_until_ready()
            decoder.wait_until_ready()
    return pairs


def measure(args: argparse.Namespace, stack: contextlib.ExitStack) -> Iterator[Row]:
    args.vllm_flags += " --dtype bfloat16" * args.compression
    make = functools.partial(passage, args.model) if args.compression else new_prompt
    pairs = start_pairs(args, stack)
    for tokens in args.tokens:
        for name, connector, flow in COMPRESSION_ROWS if args.compression else ROWS:
            pair, times, count = pairs[connector], [], WARM_UPS + args.repeats
            with running(pair), pair[1].loading(0 if flow is cached else count * tokens):
                for _ in range(count):
                    # A prompt of k blocks and one token leaves each decoder one token to compute.
                    served = flow(*pair, make(tokens + 1))
                    times.append((served.first - served.prefilled) * 1e3)
            timed = times[WARM_UPS:]
            yield {"name": name, "tokens": tokens, **spread("ms", timed), "times_ms": timed}


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[1024], help="multiples of the block size"
    )
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--compression", action="store_true")
    for side in ("prefiller", "decoder"):
        parser.add_argument(f"--{side}-host", default=HOST, help="reachable from here")
        parser.add_argument(f"--{side}-netns", help="a network namespace to run it in")
    return parser.parse_args()


if __name__ == "__main__":
    run(parse_arguments(), measure)
