"""The tables on compression, with real models' KV."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from benchmarks.figures import Row, spread
from benchmarks.sides import Worker
from benchmarks.tables import Options, shaped_link
from pdtransfer.bench import pack
from pdtransfer.bench.pair import pair
from pdtransfer.bench.transfer import Setup, measure
from pdtransfer.memory.shapes import LLAMA_8B, Model, Shape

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
    for is_on in (False, True):
        with one_core():
            (row,) = pack.measure(options.device, shapes=shapes, contents=kv, compressed=is_on)
        yield {
            "what": f"{row.shape}, {'compressed' if is_on else 'raw'}",
            "pack_GB_s": round(row.nbytes / row.pack_ms / 1e6, 2),
            "unpack_GB_s": round(row.nbytes / row.unpack_ms / 1e6, 2),
        }


def choice(options: Options) -> Iterator[Row]:
    """Each setting from `send` to loaded: on one machine, and on CPUs as root over shaped links.
    The settings take turns."""
    from benchmarks.real_kv import real_kv

    tokens, is_cpu = 1024 if options.device == "cpu" else 8192, options.device == "cpu"
    setup = Setup(options.device, tokens, Shape(LLAMA_8B, "LHBNC"), {}, real_kv(options.models[-1]))
    for rate in (None, *(RATES if is_cpu and not os.geteuid() else ())):
        with contextlib.ExitStack() as stack:
            hosts = stack.enter_context(shaped_link(rate)) if rate else None
            pairs, times = {}, {"off": [], "auto": [], "on": []}
            for setting in times:
                ours = setup._replace(settings={"pd_compression": setting})
                pairs[setting] = stack.enter_context(pair(Worker, ours, hosts))
            for _ in range(1 if rate else 4):
                for setting, sides in pairs.items():
                    times[setting] += measure(*sides, tokens, "streamed", 5 if rate else 10)
            for setting, (sender, _) in pairs.items():
                row = spread("ms", (each.loaded_ms for each in times[setting]))
                row["raw_Gbit_s"] = round(8 * tokens * setup.shape.token_bytes / row["ms"] / 1e6, 3)
                row["ratio"] = round(sender("compression_ratio"), 3)
                yield {"link": rate or "one machine", "pd_compression": setting} | row


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(cores)])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
