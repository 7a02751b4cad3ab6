"""Hits from LMCache's CPU and disk backends, from `retrieve` until the blocks are filled.

python benchmarks/peers/lmcache_cache.py --device cuda --tokens 8192
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from lmcache_pd import CHUNK, CHUNK_BYTES, ENVIRONMENT, Side, run, take


def hits(options: argparse.Namespace, settings: dict[str, Any]) -> dict[str, list[float]]:
    side = Side(options, enable_pd=False, transfer_channel=None, pd_buffer_device=None, **settings)
    (count,), times = options.tokens, {"retrieve_ms": [], "lookup_ms": []}
    tokens = random.Random(0).choices(range(128_000), k=count)
    blocks, where = side.choose(count)
    expected = side.digest(blocks)
    side.engine.store(tokens, **where)
    deadline = time.monotonic() + 20
    while side.engine.lookup(tokens) < count and time.monotonic() < deadline:
        time.sleep(0.01)  # the disk is written behind
    for _ in range(1 + options.repeats):
        blocks, where = side.choose(count)
        side.finish()
        began = time.monotonic()
        assert side.engine.lookup(tokens) == count
        found = time.monotonic()
        side.engine.retrieve(tokens, **where)
        side.finish()
        times["retrieve_ms"].append((time.monotonic() - found) * 1e3)
        times["lookup_ms"].append((found - began) * 1e3)
        assert side.digest(blocks) == expected
    return {name: values[1:] for name, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tokens", type=int, nargs=1, default=[8192], metavar="N")
    parser.add_argument("--repeats", type=int, default=5, metavar="N")
    parser.add_argument("--disk", default=".", help="a folder on the disk to measure")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.set_defaults(backend="async", busy=False)
    options = parser.parse_args()
    os.environ.update(ENVIRONMENT | os.environ)
    gib = 3 * options.tokens[0] / CHUNK * CHUNK_BYTES / 2**30
    context, results = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory(dir=options.disk) as folder:
        on_disk = {"local_disk": folder, "max_local_disk_size": gib}
        backends = {
            "CPU": {"local_cpu": True},
            # Without a GPU its buffers are not aligned for direct I/O, so it reads the page cache.
            "disk": {**on_disk, "extra_config": {"use_odirect": options.device == "cuda"}},
        }
        for name, settings in backends.items():
            ours, theirs = context.Pipe()
            settings["max_local_cpu_size"] = gib
            process = context.Process(target=run, args=(hits, theirs, options, settings))
            process.start()
            theirs.close()
            try:
                results[name] = take(ours)
            finally:
                process.kill()
            if isinstance(results[name], Exception):
                raise results[name]
            print(f"{name}: {statistics.median(results[name]['retrieve_ms']):.2f} ms")
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
