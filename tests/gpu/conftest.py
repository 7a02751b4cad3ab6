"""The engines. All that the selected tests need start side by side, which takes most of the run."""

import contextlib
import json
import os
import shlex
import shutil
import sys
from functools import cache

import pytest

from tests.gpu.models import SHAPES, make_adapter, make_model
from tests.vllm import servers
from tests.vllm.servers import Server, cache_server

SCARCE_BYTES = 150 << 20  # 19,200 tokens: twice the longest prompt, but no room for a crowd


class GpuServer(Server):
    """As vLLM comes, but for the worker that watches. $TEST_GPU_FLAGS adds flags to each."""

    flags = ("--worker-cls", "tests.gpu.worker.WatchedWorker")
    flags += tuple(shlex.split(os.environ.get("TEST_GPU_FLAGS", "")))
    settings = ()
    environment = servers.QUIET

    def post(self, prompt, params=None, **fields):
        return super().post(prompt, params, **{"ignore_eos": True} | fields)

    def kv(self, request_id, *tokens):
        return self.rpc("prompt_kv", request_id, *map(str, tokens))


class Fleet:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.model = cache(lambda shape, seed=0: make_model(folder / f"{shape}{seed}", shape, seed))
        server = cache_server(folder / "store", folder / "cache.log", ram="3GiB")
        self.cache = stack.enter_context(server)
        self.engines = {}

    def start(self, name):
        shape, role, flags, settings = self._describe(name)
        flags += ["--max-model-len", 9216, "--max-num-seqs", 32, "--max-num-batched-tokens", 2048]
        kv_bytes = SCARCE_BYTES if name in ("llama-decoder", "cached-prefiller") else 1 << 30
        flags += ["--kv-cache-memory-bytes", kv_bytes, "--gpu-memory-utilization", 0.02]
        settings = {"pd_buffer_size": "256MiB", "pd_progress_timeout_sec": 30} | settings
        log = self.folder / f"{name}.log"
        # The batch then has no bearing on how such an engine rounds.
        environment = {"VLLM_BATCH_INVARIANT": "1"} if name.startswith("invariant") else {}
        model = self.model(shape)
        server = GpuServer(model, log, *flags, role=role, environment=environment, **settings)
        self.engines[name] = self._stack.enter_context(server)

    def stop(self):
        for engine in self.engines.values():
            engine.kill()

    def _describe(self, name):
        """A name is a kind of engine and its side, such as "mla-decoder"."""
        kind, side = name.split("-")
        role = "kv_consumer" if side == "decoder" else "kv_producer"
        shape, flags, settings = kind if kind in SHAPES else "llama", [], {}
        if kind not in ("llama", "layerwise", "cached"):  # compiling all would take minutes more
            flags += ["-cc.mode=0", "-cc.cudagraph_mode=FULL_DECODE_ONLY"]
        if kind == "llama":
            # Each side has the adapter in a folder of its own.
            adapter = make_adapter(self.folder / f"adapter-{side}")
            flags += ["--enable-lora", "--lora-modules", f"tuned={adapter}"]
        if kind in ("llama", "window", "hybrid") and side == "prefiller":
            settings["pd_cache_address"] = self.cache.address
        if name == "window-prefiller":  # to its decoder too, and not only in the cache
            settings["pd_compression"] = "on"
        if kind == "hybrid":
            flags += ["--gdn-prefill-backend", "triton"]  # the default needs FlashInfer's compiler
            settings["pd_buffer_size"] = "512MiB"
        if name == "llama-decoder" or kind in ("layerwise", "cached"):
            settings["use_layerwise"] = True
        if kind in ("fp8", "mixed"):
            flags += ["--kv-cache-dtype", "fp8"]
        if kind == "mixed":  # vLLM then zeroes each new block
            # FlashAttention 3 plans a batch for one dtype, and raises on the other.
            flags += ["--kv-cache-dtype-skip-layers", 0, 1, "--attention-backend", "TRITON_ATTN"]
        if kind == "draft":
            draft = {"method": "eagle", "model": str(self.model("eagle"))}
            flags += ["--speculative-config", json.dumps(draft | {"num_speculative_tokens": 2})]
        if kind == "cached":  # a layer-wise load needs steps that do not overlap
            flags += ["--no-async-scheduling", "--enable-sleep-mode"]
            settings |= {"pd_cache_address": self.cache.address, "pd_compression": "off"}
        return shape, role, flags, settings


def needs(item):
    return [name for mark in item.iter_markers("engines") for name in mark.args]


@pytest.fixture(scope="session")
def fleet(request, tmp_path_factory):
    if not shutil.which("nvidia-smi"):
        pytest.exit("these tests need an NVIDIA GPU", 1)
    with contextlib.ExitStack() as stack:
        fleet = Fleet(tmp_path_factory.mktemp("gpu"), stack)
        print(f"the engines' logs are in {fleet.folder}", file=sys.stderr)
        for name in sorted({name for item in request.session.items for name in needs(item)}):
            fleet.start(name)
        yield fleet
        fleet.stop()


@pytest.fixture
def engines(request, fleet):
    """Those that the test's `engines` mark names, in that order."""
    return [fleet.engines[name].ready() for name in needs(request.node)]
