"""What the memory tests share."""

from __future__ import annotations

import numpy as np
import pytest
import torch

from pdtransfer.memory.job import Job
from pdtransfer.memory.paged import PagedKV
from pdtransfer.memory.pool import Pool
from pdtransfer.memory.stream import Stream
from pdtransfer.model.parts import Region

CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)
POISON = 0xA5
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# Where the cache is, and where the pool is.
PLACES = [
    pytest.param(CPU, CPU, id="host"),
    pytest.param(GPU, GPU, id="gpu", marks=needs_gpu),
    pytest.param(GPU, CPU, id="pinned", marks=needs_gpu),
]
DEVICES = [pytest.param(CPU, id="host"), pytest.param(GPU, id="gpu", marks=needs_gpu)]


def finish(job: Job) -> list[int]:
    job.wait(-1, 60)
    return job.checksums()


def randomize(memory: torch.Tensor, seed: int) -> None:
    flat = memory.view(-1).view(torch.uint8)
    words = np.random.default_rng(seed).integers(1 << 64, size=len(flat) // 8 + 1, dtype=np.uint64)
    flat.copy_(torch.from_numpy(words.view(np.uint8)[: len(flat)]))


def poisoned_pool(place: torch.device, page_bytes: int, pages: int, user: torch.device) -> Pool:
    pool = Pool(place, page_bytes, pages, for_device=user)
    pool.tensor.fill_(POISON)
    return pool


def small_cache(device: torch.device, blocks: int = 8) -> PagedKV:
    """Two layers of two heads in blocks of 4 tokens: 128 bytes a token."""
    memory = torch.empty(2, 2, blocks, 4, 2, 8, dtype=torch.float16, device=device)
    randomize(memory, 0)
    return PagedKV(memory.unbind(), "kv block token head dim")


def assert_matches_reference(
    kv: PagedKV,
    memory: torch.Tensor,
    place: torch.device,
    region: Region,
    chunk_tokens: int,
    block_ids: np.ndarray,
    chunks: list[int],
    end_token: int,
    first_token: int = 0,
    slack: int = 0,
) -> None:
    """Pack, then unpack over other bytes. Every byte of the pool and of `memory` must agree."""
    page_bytes = region.offset + region.layers * region.heads * kv.cell_bytes * chunk_tokens + slack
    pages = list(range(len(chunks), 0, -1))
    call = (region, block_ids, chunks, pages, end_token, first_token)
    outcomes = []
    for reference in (False, True):
        stream = Stream(kv.device, chunk_tokens, reference=reference)
        assert stream.kernel == ("torch" if reference else "cpp" if kv.device == CPU else "cuda")
        pool = poisoned_pool(place, page_bytes, len(chunks) + 1, kv.device)
        randomize(memory, 1)
        stream.wait_event(stream.record_event())
        packed = finish(stream.pack(kv, pool, *call))
        after_pack = pool.tensor.clone()

        randomize(pool.tensor, 2)
        stream.wait_event(stream.record_event())
        unpacked = finish(stream.unpack(kv, pool, *call))
        outcomes.append((packed, unpacked, after_pack, memory.view(-1).view(torch.uint8).clone()))
        stream.close()
    ours, theirs = outcomes
    assert torch.equal(ours[2], theirs[2]), "the packed bytes differ"
    assert torch.equal(ours[3], theirs[3]), "the unpacked bytes differ"
    assert ours[:2] == theirs[:2], "the checksums differ"
