"""The cache's speed, with each figure beside LMCache's and beside its ceiling.

A ceiling is the simplest way to do the same work, timed in the same run:

- A start on 100,000 sparse files, whose names Linux has cached, stands beside listing them.
- A lookup of 128,000 tokens stands beside one SHA-256 of as many bytes.
- A hit in RAM, from `load` to verified blocks, stands beside a copy from page-locked memory.
- A hit on the SSD, from the lookup on, stands beside one thread's direct read of the same folder.
- A remote hit stands beside one batch of Mooncake's own get. The store needs room for four times
  the prompt's KV.

A run takes one to three minutes, writes up to 3 GiB, and checks the bytes of every load.
"""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import numpy as np
import torch

from pdtransfer.bench import timing
from pdtransfer.bench.cache_peer import LMCachePeer
from pdtransfer.bench.cache_remote import BareStore
from pdtransfer.bench.cache_rig import Bench, Host, serving
from pdtransfer.bench.pair import ChildObject
from pdtransfer.bench.transfer import Blocks, Setup
from pdtransfer.cache.format.entry import Label
from pdtransfer.cache.format.messages import ALIGNMENT
from pdtransfer.cache.tiers.disk import Disk
from pdtransfer.errors import ChecksumError, PDError
from pdtransfer.memory.paged import PagedKV
from pdtransfer.memory.pool import Pool
from pdtransfer.model.keys import KeySpace

LOOKUP_TOKENS = 128_000
SHORT_TOKENS = 512
ENTRIES = 100_000
_CHUNK = 256
_LOOKUPS = 101
_READ_BYTES = 32 << 20


class Row(NamedTuple):
    what: str
    ms: float
    gb_per_s: float | None = None
    percent_of_ceiling: float | None = None


def measure(
    device: str,
    tokens: int,
    folder: Path,
    repeats: int,
    lmcache_python: str | None = None,
    remote: str | None = None,
) -> Iterator[Row]:
    with (
        contextlib.closing(LMCachePeer(lmcache_python, device, folder)) as peer,
        contextlib.closing(ChildObject(Host)) as host,
    ):
        blocks = Blocks(Setup(device, tokens))
        peer.wait_until_ready()  # Its imports must not run beside anything that is timed.
        # The start is measured first, while the process has freed nothing.
        yield from start_up(host, folder, ENTRIES)
        yield from lookups(host, peer)
        yield from ram_hits(host, peer, blocks, repeats)
        yield from ssd_hits(host, peer, blocks, folder, repeats)
        if remote:
            yield from remote_hits(host, blocks, remote, repeats)


def start_up(host: ChildObject, folder: Path, entries: int) -> Iterator[Row]:
    """A start reads names, sizes, times and the newest header, so the other entries are holes."""
    with tempfile.TemporaryDirectory(dir=folder) as store:
        with contextlib.closing(Disk(store)) as disk:
            label = Label(name=bytes(32), epoch=(0, 0), description=b"")
            disk.write(label, memoryview(mmap.mmap(-1, ALIGNMENT)), stamp=1 << 62)
        chunks = os.path.join(store, "chunks")
        for _ in range(entries - 1):
            with open(f"{chunks}/{'0' * 32}-{os.urandom(16).hex()}", "wb", buffering=0) as file:
                file.truncate(2 * ALIGNMENT)
        listing_s = timing.seconds(lambda: sum(file.stat().st_size for file in os.scandir(chunks)))
        _, seconds, nbytes = host("start", 1 << 20, store, 1 << 40)
        if host("stop").disk.chunks != entries:
            raise PDError("the cache did not find all of its entries")
    yield _row(f"listing {entries:,} files", [listing_s])
    what = f"start with {entries:,} entries, {nbytes // entries} bytes of RAM each"
    yield _row(what, [seconds], ceiling=[listing_s])


def lookups(host: ChildObject, peer: LMCachePeer) -> Iterator[Row]:
    """Time a lookup from tokens to a pinned hit, hashing included, and then its two main parts."""
    kv = PagedKV([torch.zeros(LOOKUP_TOKENS // _CHUNK, _CHUNK, 8)], "block token dim")
    array = np.random.default_rng(0).integers(128_000, size=LOOKUP_TOKENS, dtype=np.int32)
    listed = array.tolist()
    with serving(host, kv, _CHUNK, 16 << 20) as bench:
        bench.client.open().extend(array, range(kv.num_blocks)).result()
        space = KeySpace(bench.client.layout)

        def look_up(tokens: list[int] | np.ndarray, idle_s: float = 0) -> float:
            bench.settle()
            if idle_s:
                time.sleep(idle_s)
            return _lookup_s(bench, tokens)

        cases: dict[str, Callable[[], float]] = {
            "hash": lambda: timing.seconds(lambda: hashlib.sha256(array.data).digest()),
            "an array": lambda: look_up(array),
            "a list": lambda: look_up(listed),
            "idle": lambda: look_up(listed, 0.01),
            "keys": lambda: timing.seconds(lambda: space.prompt(listed).packed_keys()),
            "trip": lambda: look_up(listed[:_CHUNK]),
        }
        times = {name: [case() for _ in range(_LOOKUPS)] for name, case in cases.items()}
    size = f"{LOOKUP_TOKENS:,} tokens"
    ceiling = times["hash"]
    yield _row(f"one SHA-256 of {size}", ceiling)
    for form in ("an array", "a list"):
        yield _row(f"lookup, {size} in {form}", times[form], ceiling=ceiling)
    yield _row("  the list, after 10 ms of sleep", times["idle"], ceiling=ceiling)
    yield _row("  the list's keys alone", times["keys"])
    yield _row("  a lookup of one chunk", times["trip"])
    if theirs := peer.measure("lookups", LOOKUP_TOKENS, _LOOKUPS // 10):
        yield _row("LMCache, lookup within its own process", theirs, ceiling=ceiling)


def ram_hits(host: ChildObject, peer: LMCachePeer, blocks: Blocks, repeats: int) -> Iterator[Row]:
    """Copies and loads take turns. Each copy also wipes the blocks."""
    most = blocks.setup.most_tokens
    token_bytes = blocks.setup.shape.token_bytes
    copy = "pinned copy" if blocks.device.type == "cuda" else "plain copy"
    source = Pool(torch.device("cpu"), most * token_bytes, 1, for_device=blocks.device).tensor[0]
    target = blocks.memory.view(torch.uint8).flatten()
    with serving(host, blocks.kv, _CHUNK, most * token_bytes) as bench:
        for tokens in sorted({most, min(most, SHORT_TOKENS)}, reverse=True):
            nbytes = tokens * token_bytes
            times = defaultdict(list)
            for seed in range(tokens, tokens + 1 + repeats):
                digest, save_s = _save(bench, blocks, seed, tokens)
                times["save"].append(save_s)
                times["copy"].append(blocks.timed(target[:nbytes].copy_, source[:nbytes]))
                times["load"].append(_load_s(bench, blocks, seed, tokens, digest))
            saves, copies, loads = (times[name][1:] for name in ("save", "copy", "load"))
            size = "" if tokens == most else f", {tokens} tokens"
            yield _row(copy + size, copies, nbytes)
            yield _row(f"RAM hit, loaded{size}", loads, nbytes, copies)
            if theirs := peer.measure("ram_hits", tokens, repeats):
                yield _row(f"LMCache, CPU hit, loaded{size}", theirs, nbytes, copies)
            yield _row(f"save{size}", saves, nbytes)


def ssd_hits(
    host: ChildObject, peer: LMCachePeer, blocks: Blocks, folder: Path, repeats: int
) -> Iterator[Row]:
    """RAM holds one prompt of two, so each lookup of the other one reads the disk."""
    tokens = blocks.setup.most_tokens
    nbytes = tokens * blocks.setup.shape.token_bytes
    times = []
    with (
        tempfile.TemporaryDirectory(dir=folder) as store,
        serving(host, blocks.kv, _CHUNK, nbytes, store, 3 * nbytes) as bench,
    ):
        digests = [_save(bench, blocks, seed, tokens)[0] for seed in (0, 1)]
        for run in range(1 + repeats):
            seed = run % 2
            blocks.choose(seed, tokens)
            direct_s = _direct_read_s(sorted(Path(store, "chunks").iterdir()), nbytes)
            read_s = _lookup_s(bench, blocks.tokens)
            load_s = _load_s(bench, blocks, seed, tokens, digests[seed])
            times.append((direct_s, read_s, read_s + load_s))
        if bench.settle().disk.hit_chunks != len(times) * (tokens // _CHUNK):
            raise PDError("some of the hits did not come from the disk")
    ceiling, reads, loads = zip(*times[1:], strict=True)
    yield _row("sequential direct read", ceiling, nbytes)
    yield _row("SSD hit, read into RAM", reads, nbytes, ceiling)
    yield _row("SSD hit, read and loaded", loads, nbytes, ceiling)
    if theirs := peer.measure("disk_hits", tokens, repeats):
        yield _row("LMCache, disk hit, loaded", theirs, nbytes, ceiling)


def remote_hits(host: ChildObject, blocks: Blocks, remote: str, repeats: int) -> Iterator[Row]:
    """RAM holds one prompt of two, so each lookup of the other one reads the store."""
    tokens = blocks.setup.most_tokens
    chunks = tokens // _CHUNK
    nbytes = tokens * blocks.setup.shape.token_bytes
    times = []
    with (
        serving(host, blocks.kv, _CHUNK, nbytes, remote=remote) as bench,
        contextlib.closing(ChildObject(BareStore, remote, chunks, nbytes // chunks)) as bare,
    ):
        digests = [_save(bench, blocks, seed, tokens)[0] for seed in (0, 1)]
        for run in range(1 + repeats):
            seed = run % 2
            blocks.choose(seed, tokens)
            get_s = bare("get_s")
            read_s = _lookup_s(bench, blocks.tokens)
            times.append(
                (get_s, read_s, read_s + _load_s(bench, blocks, seed, tokens, digests[seed]))
            )
        bare("remove")
        if (stats := bench.settle().remote) is None or stats.hit_chunks != len(times) * chunks:
            raise PDError("some of the hits did not come from the store")
    ceiling, reads, loads = zip(*times[1:], strict=True)
    yield _row("Mooncake's own get", ceiling, nbytes)
    yield _row("remote hit, read into RAM", reads, nbytes, ceiling)
    yield _row("remote hit, read and loaded", loads, nbytes, ceiling)


def print_rows(rows: Iterable[Row]) -> None:
    print(f"{'':<52}{'ms':>10}{'GB/s':>8}{'of ceiling':>12}", flush=True)
    for what, ms, speed, percent in rows:
        figures = (f"{speed:8.2f}" if speed else " " * 8) + (f"{percent:11.0f}%" if percent else "")
        print(f"{what:<52}{ms:10.2f}{figures}".rstrip(), flush=True)


def _row(what: str, times: Iterable[float], nbytes: int = 0, ceiling: Iterable[float] = ()) -> Row:
    s = statistics.median(times)
    percent = 100 * statistics.median(ceiling) / s if ceiling else None
    return Row(what=what, ms=s * 1e3, gb_per_s=nbytes / s / 1e9 or None, percent_of_ceiling=percent)


def _save(bench: Bench, blocks: Blocks, seed: int, tokens: int) -> tuple[int, float]:
    """Save a prompt of fresh bytes. Returns their digest, and the time."""
    blocks.choose(seed, tokens)
    blocks.memory.random_()
    digest = blocks.digest()
    seconds = blocks.timed(lambda: bench.client.open().extend(blocks.tokens, blocks.ids).result())
    bench.settle()
    return digest, seconds


def _lookup_s(bench: Bench, tokens: list[int] | np.ndarray) -> float:
    began = monotonic()
    hit = bench.index.lookup(tokens).result()
    seconds = monotonic() - began
    hit.release()
    if hit.tokens != len(tokens):
        raise PDError(f"the cache found {hit.tokens} of the {len(tokens)} tokens that it was given")
    return seconds


def _load_s(bench: Bench, blocks: Blocks, seed: int, tokens: int, digest: int) -> float:
    blocks.choose(seed, tokens)
    seconds = blocks.timed(lambda: bench.client.load(blocks.tokens, blocks.ids).result())
    if blocks.digest() != digest:
        raise ChecksumError("the cache gave back other bytes than it was given")
    return seconds


def _direct_read_s(files: list[Path], nbytes: int) -> float:
    """One thread reads that much of these files, past the page cache where that is allowed."""
    with mmap.mmap(-1, _READ_BYTES, mmap.MAP_PRIVATE) as buffer:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(bytes(_READ_BYTES))
        began = monotonic()
        done = 0
        for file in files:
            try:
                fd = os.open(file, os.O_RDONLY | os.O_DIRECT)
            except OSError:
                fd = os.open(file, os.O_RDONLY)
            while done < nbytes and (count := os.readv(fd, [buffer])):
                done += count
            os.close(fd)
        return (monotonic() - began) * nbytes / done
