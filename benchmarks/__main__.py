"""Measure each table for one device, and write the figures as JSON and as a plot."""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

import torch

from benchmarks import compression, figures, plot, tables

TABLES = {
    "cuda": (
        tables.kernels,
        compression.codec,
        compression.choice,
        tables.handoff,
        tables.busy,
        tables.nixl,
        tables.exposed,
        tables.matmul,
        tables.cache,
    ),
    "cpu": (
        tables.handoff,
        tables.busy,
        tables.link,
        compression.codec,
        compression.choice,
        tables.rate,
        tables.length,
        tables.cache,
        tables.vllm,
    ),
}


def hardware(device: str) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(":")[2].strip() for line in lines if "model name" in line), "CPU")
    cpu = f"{len(os.sched_getaffinity(0))} cores of {name}"
    return cpu if device == "cpu" else f"{torch.cuda.get_device_name()}, {cpu}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("device", choices=TABLES)
    parser.add_argument(
        "--only", nargs="+", metavar="TABLE", help="by default, all of the device's"
    )
    parser.add_argument("--repeats", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--lmcache-python", help="a Python that has LMCache, to measure it too")
    parser.add_argument("--vllm-python", help="a Python that has vLLM, for the vllm table")
    parser.add_argument(
        "--models", nargs="+", default=compression.MODELS, help="whose KV is compressed"
    )
    options = parser.parse_args()
    known = {table.__name__: table for table in TABLES[options.device]}
    if unknown := set(options.only or ()) - set(known):
        parser.error(f"no table {sorted(unknown)} for {options.device}, only {list(known)}")
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    options.out.mkdir(parents=True, exist_ok=True)
    results = {"hardware": hardware(options.device), "torch": torch.__version__}
    print(results["hardware"])
    for name in options.only or known:
        if name == "link" and os.geteuid():
            print("\n## link: left out, since network namespaces need root")
            continue
        if name == "vllm" and not options.vllm_python:
            print("\n## vllm: left out, since --vllm-python is not given")
            continue
        results[name] = []
        for row in known[name](options):  # each is saved at once, in case the run is cut short
            results[name].append(row)
            (options.out / f"{options.device}.json").write_text(json.dumps(results, indent=1))
        figures.show(name, results[name])
        if name in ("handoff", "nixl") and "handoff" in results:
            plot.draw(results, options.out / f"{options.device}.png")


if __name__ == "__main__":
    main()
