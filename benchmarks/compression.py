"""The tables on compression, with real models' KV."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from unittest import mock

from benchmarks.figures import Row, spread
from benchmarks.sides import Worker
from benchmarks.tables import Options, shaped_link
from pdtransfer.bench import pack
from pdtransfer.bench.pair import pair
from pdtransfer.bench.transfer import Setup, measure
from pdtransfer.memory.shapes import LLAMA_8B, Model, Shape
from tests.namespaces import Host

# The codec was tuned on the first.
MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "openai-community/gpt2",
]
RATES = "1gbit", "4gbit", "8gbit", "16gbit"


def codec(options: Options) -> Iterator[Row]:
    """Each model's ratio. Then the speed on one core or a GPU, in an 8B model's blocks."""
    from benchmarks.real_kv import TOKENS, real_kv

    for model in options.models:
        kv = real_kv(model)
        layers, heads, _, width = kv.shape
        shape = Shape(Model(model, layers, heads, width // 2, 2, 256), "LHBNC")
        (row,) = pack.measure(
            options.device, shapes=[shape], tokens=TOKENS, repeats=1, contents=kv, compressed=True
        )
        yield {"what": model, "ratio": round(row.ratio, 3)}
    shapes = [Shape(LLAMA_8B, "LHBNC")]  # in which each head keeps its own values
    host_pools = [False] if options.device == "cpu" else [False, True]  # as the cache's RAM is
    for host_pool, is_on in itertools.product(host_pools, (False, True)):
        with one_core():
            (row,) = pack.measure(
                options.device, shapes=shapes, host_pool=host_pool, contents=kv, compressed=is_on
            )
        yield {
            "what": f"{row.shape}, {'compressed' if is_on else 'raw'}" + ", over PCIe" * host_pool,
            "pack_GB_s": round(row.nbytes / row.pack_ms / 1e6, 2),
            "unpack_GB_s": round(row.nbytes / row.unpack_ms / 1e6, 2),
        }


def choice(options: Options) -> Iterator[Row]:
    """Each setting from `send` to loaded: on one machine, and then over slower links. A GPU's is
    TCP on loopback, and a CPU's, as root, are shaped ones."""
    from benchmarks.real_kv import real_kv

    setup = Setup(options.device, 1024, Shape(LLAMA_8B, "LHBNC"), {}, real_kv(options.models[-1]))
    if options.device == "cpu":
        yield from _settings("one machine", setup, turns=4, repeats=10)
        for rate in () if os.geteuid() else RATES:
            with shaped_link(rate) as hosts:
                yield from _settings(rate, setup, hosts=hosts)
    else:
        yield from _settings("one machine", setup._replace(most_tokens=8192), turns=4, repeats=10)
        with mock.patch.dict(os.environ, UCX_TLS="tcp,cuda_copy"):
            yield from _settings("TCP", setup)


def _settings(
    link: str, setup: Setup, *, turns: int = 1, repeats: int = 5, hosts: list[Host] | None = None
) -> Iterator[Row]:
    """A row for each setting. They take turns, each of so many `repeats`."""
    tokens, pairs, times = setup.most_tokens, {}, {"off": [], "auto": [], "on": []}
    with contextlib.ExitStack() as stack:
        for setting in times:
            ours = setup._replace(settings={"pd_compression": setting})
            pairs[setting] = stack.enter_context(pair(Worker, ours, hosts))
        for _ in range(turns):
            for setting, sides in pairs.items():
                times[setting] += measure(*sides, tokens, "streamed", repeats)
        for setting, (sender, _) in pairs.items():
            row = spread("ms", (each.loaded_ms for each in times[setting]))
            row["raw_Gbit_s"] = round(8 * tokens * setup.shape.token_bytes / row["ms"] / 1e6, 3)
            row["ratio"] = round(sender("compression_ratio"), 3)
            yield {"link": link, "pd_compression": setting} | row


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(cores)])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
