"""What identifying the weights adds to an engine's start, in real vLLM on a GPU.

    PYTHONPATH=. python benchmarks/vllm_start.py --folder FOLDER --json FILE

It writes a model with random weights there, 16 GB by default, and starts one engine at a time:
with a pd_model_id, which reads no file, and without one, for the first time and again. Linux has
the files cached throughout. Last, a process of its own digests them, for the memory that takes.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import re
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

from figures import Row
from vllm_rig import GPU_FLAGS, OURS, Engine, new_parser, run

STARTS = {"pd_model_id": {"pd_model_id": "m"}, "first": {}, "later": {}}
LLAMA_3_VOCABULARY = 128_256
FILES = 4


def write_model(folder: Path, shape: str) -> None:
    import torch
    import transformers
    from safetensors.torch import save_file

    from tests.gpu.models import make_model

    config = transformers.AutoConfig.from_pretrained(make_model(folder, shape, has_weights=False))
    config.vocab_size = LLAMA_3_VOCABULARY
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = list(transformers.AutoModelForCausalLM.from_config(config).state_dict().items())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for number in range(FILES):
        weights = {
            name: (torch.randn(x.shape, device=device) * 0.02).bfloat16().cpu()
            for name, x in shapes[number::FILES]
        }
        save_file(weights, folder / f"model-{number}.safetensors")


def digest_alone(folder: Path) -> Row:
    from pdtransfer.integrations.vllm.identity.weights import checkpoint_digest

    model = SimpleNamespace(model=str(folder), revision=None)
    load = SimpleNamespace(load_format="auto", download_dir=None)
    row: Row = {"table": "digest", "gb": sum(x.stat().st_size for x in folder.iterdir()) / 1e9}
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        for name in ("first_s", "later_s"):
            began = time.perf_counter()
            assert checkpoint_digest(model, load)
            row[name] = round(time.perf_counter() - began, 3)
    return row | {"whole_process_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10}


def measure(args: argparse.Namespace, stack: contextlib.ExitStack) -> Iterator[Row]:
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    os.environ["XDG_CACHE_HOME"] = str(scratch)
    os.environ.setdefault("VLLM_CACHE_ROOT", os.path.expanduser("~/.cache/vllm"))
    processes = multiprocessing.get_context("spawn")
    if not (args.folder / f"model-{FILES - 1}.safetensors").exists():
        with processes.Pool(1) as pool:
            pool.apply(write_model, (args.folder, args.shape))
    args.model = str(args.folder)
    for name in args.starts:
        transfer = {"kv_connector": OURS, "kv_role": "kv_producer"}
        transfer["kv_connector_extra_config"] = STARTS[name]
        log = scratch / f"{time.time_ns()}.log"
        began = time.perf_counter()
        with contextlib.closing(Engine(args, 2048, transfer, log)) as engine:
            engine.wait_until_ready()
            seconds = time.perf_counter() - began
        (held_up,) = re.findall(r"held up the start by ([\d.]+) s", log.read_text())
        yield {"table": "start", "name": name, "s": round(seconds, 1), "held_up_s": float(held_up)}
    with processes.Pool(1) as pool:
        yield pool.apply(digest_alone, (args.folder,))


if __name__ == "__main__":
    parser = new_parser(__doc__, GPU_FLAGS)
    parser.add_argument("--folder", type=Path, required=True, help="for the model")
    parser.add_argument("--shape", default="8b", help="8b, or tiny for a CPU")
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=["pd_model_id", *STARTS])
    run(parser.parse_args(), measure)
