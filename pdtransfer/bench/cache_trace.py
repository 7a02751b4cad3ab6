"""Replays a trace through real cache servers, with one tiny chunk for each of its blocks."""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from pathlib import Path

import numpy as np
import torch

from pdtransfer.bench.cache_rig import Host, serving
from pdtransfer.bench.pair import ChildObject
from pdtransfer.cache.format.messages import ALIGNMENT
from pdtransfer.cache.tiers.disk import FOLDER_OVERHEAD_BYTES
from pdtransfer.cache.tiers.drives import DISK_OVERHEAD_BYTES
from pdtransfer.errors import ChecksumError
from pdtransfer.memory.paged import PagedKV
from pdtransfer.proxy.replay.trace import read_trace

_WORDS = 32  # A chunk of one token has so many words.


def replay(
    path: Path,
    ram_blocks: int,
    disk_blocks: int,
    folder: Path,
    servers: int = 1,
    remote: str | None = None,
) -> dict[str, float]:
    """The requests are dealt to the servers in turn."""
    numbers: dict[int | str, int] = {}
    prompts = [
        [numbers.setdefault(name, len(numbers)) for name in request.hash_ids]
        for request in read_trace(path)
    ]
    blocks = torch.zeros(max(map(len, prompts)), 1, _WORDS, dtype=torch.int64)
    memory = blocks.numpy()[:, 0]
    hits = 0
    disk_bytes = disk_blocks and FOLDER_OVERHEAD_BYTES + disk_blocks * (
        ALIGNMENT + DISK_OVERHEAD_BYTES
    )
    kv = PagedKV([blocks], "block token dim")
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(contextlib.closing(ChildObject(Host))) for _ in range(servers)]
        benches = []
        for host in hosts:
            store = stack.enter_context(tempfile.TemporaryDirectory(dir=folder))
            tiers = ram_blocks * ALIGNMENT, store if disk_blocks else None, disk_bytes, remote
            benches.append(stack.enter_context(serving(host, kv, 1, *tiers)))
        for tokens, bench in zip(prompts, itertools.cycle(benches)):
            right = _contents(tokens)
            ids = range(len(tokens))
            hit = bench.index.lookup(tokens).result()
            memory[:] = 0
            bench.client.load(tokens[: hit.tokens], ids).result()
            if not np.array_equal(memory[: hit.tokens], right[: hit.tokens]):
                raise ChecksumError("the cache gave back other bytes than it was given")
            memory[: len(tokens)] = right
            bench.client.open().extend(tokens, ids).result()
            hit.release()
            hits += hit.tokens
            if remote:
                # The cache would have settled long before a conversation's next turn.
                bench.settle()
        stats = [bench.settle() for bench in benches]
    total = sum(map(len, prompts))
    rates = {"hit_rate": hits}
    names = ["ram", "disk"]
    if remote:
        names.append("remote")
    for tier in names:
        rates[f"{tier}_hit_rate"] = sum(getattr(each, tier).hit_chunks for each in stats)
    return {name: count / total for name, count in rates.items()}


def _contents(tokens: list[int]) -> np.ndarray:
    """Like real KV, a block's bytes depend on all the blocks before it."""
    ids = np.array(tokens, np.uint64) + np.uint64(1)
    history = np.cumsum(ids * ids * np.arange(1, len(ids) + 1, dtype=np.uint64))
    odd = np.arange(1, 2 * _WORDS, 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return np.outer(history, odd).view(np.int64)
