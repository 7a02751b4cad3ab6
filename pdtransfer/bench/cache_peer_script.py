"""Times LMCache's CPU and disk backends. cache_peer.py runs this file as a script.

Its Python needs only torch and LMCache. Each line of input is [case, *arguments] in JSON, and is
answered with one line. A hit is timed from `retrieve` until the blocks are filled.

benchmarks/peers/lmcache_pd.py builds its engines and their caches from this file too.
"""

from __future__ import annotations

import json
import os
import random
import sys
import time
import traceback
from collections.abc import Callable
from importlib import import_module, metadata, util
from pathlib import Path
from typing import Any

import torch

LAYERS = 32
HEADS = 8
DIM = 128
BLOCK = 16
CHUNK = 256
TOKEN_BYTES = LAYERS * 2 * HEADS * DIM * 2
WRITE_S = 120


def lm(name: str) -> Any:
    root = "lmcache.inprocess.v1" if util.find_spec("lmcache.inprocess") else "lmcache.v1"
    return import_module(f"{root}.{name}")


class NoConnector:
    def batched_from_gpu(self, *chunks: Any, **_: Any) -> None:
        """A lookup needs keys, and no bytes."""


class HostConnector:
    """LMCache has no kernels for a cache in host memory. This moves whole blocks, in one pass."""

    def __init__(self, cache: torch.Tensor) -> None:
        # A row is one block of one layer's K or V.
        self._rows = cache.view(-1, BLOCK * HEADS * DIM).view(torch.int64)
        # A chunk's first axes are K or V, and the layer.
        planes = torch.arange(2 * LAYERS).view(LAYERS, 2).T
        self._first_rows = planes.reshape(-1, 1) * cache.shape[2]

    def batched_from_gpu(self, *chunks: Any, slot_mapping: torch.Tensor, **_: Any) -> None:
        for packed, rows in self._pairs(slot_mapping, *chunks):
            torch.index_select(self._rows, 0, rows, out=packed)

    def batched_to_gpu(self, *chunks: Any, slot_mapping: torch.Tensor, **_: Any) -> None:
        for packed, rows in self._pairs(slot_mapping, *chunks):
            self._rows.index_put_((rows,), packed)

    def _pairs(self, slots: torch.Tensor, *chunks: Any) -> Any:
        for chunk, start, end in zip(*chunks, strict=True):
            rows = (self._first_rows + slots[start:end:BLOCK] // BLOCK).flatten()
            yield chunk.tensor.view(len(rows), -1).view(torch.int64), rows


class PagedCache:
    """An 8B model's blocks, full of random bytes, with K and V apart."""

    def __init__(self, blocks: int, device: torch.device) -> None:
        shape = LAYERS, 2, blocks, BLOCK, HEADS, DIM
        self._memory = torch.empty(shape, dtype=torch.bfloat16, device=device)
        self.bits = self._memory.view(torch.int64).random_(-(1 << 63), None)
        self._layers = list(self._memory)

    def engine(self, settings: dict[str, Any]) -> Any:
        return _engine((LAYERS, 2, CHUNK, HEADS, DIM), self._connector, settings)

    def shuffled(self, tokens: int) -> tuple[torch.Tensor, dict[str, Any]]:
        """Blocks for a prompt, and the arguments that name them to an engine."""
        device = self.bits.device
        blocks = torch.randperm(self.bits.shape[2], device=device)[: tokens // BLOCK]
        slots = blocks.view(-1, 1) * BLOCK + torch.arange(BLOCK, device=device)
        where = {"kvcaches": self._layers, "slot_mapping": slots.flatten()}
        self.wait_for_device()
        return blocks, where

    def wait_for_device(self) -> None:
        if self.bits.is_cuda:
            torch.cuda.synchronize(self.bits.device)

    def _connector(self, facts: Any) -> Any:
        if not self.bits.is_cuda:
            return HostConnector(self._memory)
        kernels = lm("gpu_connector.gpu_connectors").VLLMPagedMemGPUConnectorV2
        return kernels.from_metadata(facts, device=self.bits.device)


class Cases:
    def __init__(self, device: str, folder: str) -> None:
        self._device = torch.device(device)
        self._folder = folder

    def version(self) -> str:
        for name in ("cache_engine", "gpu_connector.gpu_connectors"):
            lm(name)
        return metadata.version("lmcache")

    def lookups(self, count: int, repeats: int) -> list[float]:
        settings = {"local_cpu": True, "max_local_cpu_size": 1 / 16}
        engine = _engine((1, 2, CHUNK, 1, 8), lambda facts: NoConnector(), settings)
        tokens = _prompt(count)
        times = []
        engine.store(tokens)
        for _ in range(1 + repeats):
            began = time.monotonic()
            found = engine.lookup(tokens)
            times.append(time.monotonic() - began)
            _check(found == count, "did not find the whole prompt")
        return times[1:]

    def ram_hits(self, count: int, repeats: int) -> list[float]:
        return self._hits(count, repeats, {"local_cpu": True})

    def disk_hits(self, count: int, repeats: int) -> list[float]:
        settings = {
            "local_cpu": False,
            "local_disk": self._folder,
            "max_local_disk_size": 3 * count * TOKEN_BYTES / 2**30,
            # Without a GPU its buffers are not aligned for direct I/O.
            "extra_config": {"use_odirect": self._device.type == "cuda"},
        }
        return self._hits(count, repeats, settings)

    def _hits(self, count: int, repeats: int, settings: dict[str, Any]) -> list[float]:
        cache = PagedCache(count // BLOCK + 8, self._device)
        bits = cache.bits
        tokens = _prompt(count)
        times = []
        room = {"max_local_cpu_size": (count + 4 * CHUNK) * TOKEN_BYTES / 2**30}
        engine = cache.engine(settings | room)
        blocks, where = cache.shuffled(count)
        expected = bits[:, :, blocks]
        engine.store(tokens, **where)
        deadline = time.monotonic() + WRITE_S
        while engine.lookup(tokens) < count:  # LMCache writes to the disk in the background.
            _check(time.monotonic() < deadline, "did not store the whole prompt")
            time.sleep(0.01)
        for _ in range(1 + repeats):
            self._empty_page_cache()
            bits.zero_()
            blocks, where = cache.shuffled(count)
            began = time.monotonic()
            engine.retrieve(tokens, **where)
            cache.wait_for_device()
            times.append(time.monotonic() - began)
            same = (torch.equal(a[:, blocks], b) for a, b in zip(bits, expected, strict=True))
            _check(all(same), "gave back other bytes than it was given")
        return times[1:]

    def _empty_page_cache(self) -> None:
        """Empty Linux's page cache, so that a disk hit comes from the disk."""
        for path in Path(self._folder).rglob("*.pt"):
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _engine(
    shape: tuple[int, ...], connector: Callable[[Any], Any], settings: dict[str, Any]
) -> Any:
    config = lm("config").LMCacheEngineConfig.from_defaults(chunk_size=CHUNK, **settings)
    config.validate()
    facts = lm("metadata").LMCacheMetadata("bench", 1, 1, 0, 0, torch.bfloat16, shape)
    engine = lm("cache_engine").LMCacheEngineBuilder.get_or_create(
        os.urandom(8).hex(), config, facts, connector(facts), lambda *_: None, lambda *_: None
    )
    engine.post_init()
    return engine


def _prompt(count: int) -> list[int]:
    return random.Random(count).choices(range(128_000), k=count)


def _check(holds: bool, otherwise: str) -> None:
    if not holds:
        raise RuntimeError(f"LMCache {otherwise}")


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What LMCache prints must not pass for an answer.
    try:
        cases = Cases(*sys.argv[1:])
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(getattr(cases, name)(*arguments)), file=answers, flush=True)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)  # LMCache's threads would keep the process alive.


if __name__ == "__main__":
    main()
