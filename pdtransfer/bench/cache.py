"""The cache server in a process of its own, with each figure beside its ceiling."""

from __future__ import annotations

import contextlib
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import numpy as np
import torch

from pdtransfer.bench.pair import Child
from pdtransfer.bench.transfer import Blocks, Setup
from pdtransfer.cache.client import CacheClient
from pdtransfer.cache.disk import Disk
from pdtransfer.cache.index import CacheIndex
from pdtransfer.cache.messages import ALIGNMENT, CacheStats
from pdtransfer.cache.server import CacheServer
from pdtransfer.config import PDConfig
from pdtransfer.drive.engine import EngineKV
from pdtransfer.errors import ChecksumError, DeadlineExceeded
from pdtransfer.memory import PagedKV, Pool

LOOKUP_TOKENS = 128_000
_READ_BYTES = 32 << 20


class Row(NamedTuple):
    what: str
    ms: float
    gb_per_s: float | None = None
    percent_of_ceiling: float | None = None


class _Host:
    """Runs in the server's process."""

    def start(self, ram_bytes: int, folder: str | None, disk_bytes: int) -> tuple[int, float, int]:
        """Returns the port, how long the start took, and the memory that it took."""
        resident, began = _resident_bytes(), monotonic()
        self._server = CacheServer(PDConfig(), ram_bytes, folder, disk_bytes)
        return self._server.port, monotonic() - began, _resident_bytes() - resident

    def stop(self) -> None:
        self._server.close()


class Bench:
    """A server, and one engine's two clients."""

    def __init__(self, client: CacheClient, index: CacheIndex) -> None:
        self.client, self.index = client, index

    def settle(self) -> CacheStats:
        """Wait until the disk has caught up."""
        deadline = monotonic() + 120
        while (stats := self.index.stats().result()).unwritten_chunks or stats.pinned_chunks:
            if monotonic() > deadline:
                raise DeadlineExceeded("the cache's disk did not catch up within two minutes")
            time.sleep(0.002)
        return stats


@contextlib.contextmanager
def serving(
    kv: PagedKV, chunk_size: int, ram_bytes: int, folder: str | None = None, disk_bytes: int = 0
) -> Iterator[Bench]:
    config = PDConfig(chunk_size=chunk_size)
    engine = EngineKV(config, kv, "bench", None, None)
    with contextlib.closing(Child(_Host)) as host:
        address = f"127.0.0.1:{host('start', ram_bytes, folder, disk_bytes)[0]}"
        with (
            contextlib.closing(CacheClient(config, address, engine)) as client,
            contextlib.closing(CacheIndex(config, address, [engine.layout])) as index,
        ):
            yield Bench(client, index)
        host("stop")


def hits(device: str, tokens: int, folder: Path, repeats: int) -> list[Row]:
    """RAM holds one prompt of two, so each lookup of the other one reads the disk."""
    blocks = Blocks(Setup(device, tokens))
    nbytes, digests = tokens * blocks.setup.shape.token_bytes, {}
    saves, reads, loads, ceilings = [], [], [], []
    with (
        tempfile.TemporaryDirectory(dir=folder) as store,
        serving(blocks.kv, 256, nbytes, store, 3 * nbytes) as bench,
    ):
        for seed in range(4):
            blocks.choose(seed, tokens)
            digests[seed] = blocks.digest()
            saves.append(
                _timed(blocks, lambda: bench.client.save("", blocks.tokens, blocks.ids).result())
            )
            bench.settle()
        for seed in (2, 3) * -(-(1 + repeats) // 2):
            blocks.choose(seed, tokens)
            ceilings.append(_direct_read_s(sorted(Path(store, "chunks").iterdir()), nbytes))
            reads.append(
                _timed(blocks, lambda: bench.index.lookup(blocks.tokens).result().release())
            )
            loads.append(
                _timed(blocks, lambda: bench.client.load(blocks.tokens, blocks.ids).result())
            )
            if blocks.digest() != digests[seed]:
                raise ChecksumError("the cache gave back other bytes than it was given")
        assert bench.settle().disk.hit_chunks == len(reads) * (tokens // 256)
    pool = Pool(torch.device("cpu"), nbytes, 1, for_device=blocks.device)
    target = blocks.memory.view(torch.uint8).flatten()[:nbytes]
    copies = [_timed(blocks, lambda: target.copy_(pool.tensor[0])) for _ in range(1 + repeats)]
    copy_s, read_s = statistics.median(copies[1:]), statistics.median(ceilings[1:])

    def row(what: str, times: list[float], ceiling_s: float | None = None) -> Row:
        s = statistics.median(times[1:])
        return Row(what, s * 1e3, nbytes / s / 1e9, ceiling_s and 100 * ceiling_s / s)

    return [
        row("pinned copy" if blocks.device.type == "cuda" else "plain copy", copies),
        row("RAM hit, loaded", loads, copy_s),
        row("save", saves),
        row("sequential direct read", ceilings),
        row("SSD hit, read into RAM", reads, read_s),
    ]


def lookups() -> list[Row]:
    """From tokens to a pinned hit, hashing included."""
    kv = PagedKV([torch.zeros(LOOKUP_TOKENS // 256, 256, 8)], "block token dim")
    array = np.random.default_rng(0).integers(128_000, size=LOOKUP_TOKENS, dtype=np.int32)
    rows = []
    with serving(kv, 256, 16 << 20) as bench:
        bench.client.save("", array, range(kv.num_blocks)).result()
        for form, tokens in (("an array", array), ("a list", array.tolist())):
            times = []
            for _ in range(101):
                bench.settle()
                began = monotonic()
                hit = bench.index.lookup(tokens).result()
                times.append(monotonic() - began)
                assert hit.tokens == LOOKUP_TOKENS
                hit.release()
            rows.append(
                Row(f"lookup, {LOOKUP_TOKENS:,} tokens in {form}", 1e3 * statistics.median(times))
            )
    return rows


def start_up(folder: Path, entries: int) -> list[Row]:
    with tempfile.TemporaryDirectory(dir=folder) as store:
        disk, payload = Disk(store), memoryview(bytes(ALIGNMENT))
        disk.direct = False  # only to fill it sooner
        for number in range(entries):
            disk.write("0" * 32, os.urandom(16), payload, bytes(32), number)
        disk.close()
        with contextlib.closing(Child(_Host)) as host:
            _, seconds, nbytes = host("start", 1 << 20, store, 1 << 40)
            host("stop")
    return [
        Row(f"start with {entries:,} entries, {nbytes // entries} bytes of RAM each", seconds * 1e3)
    ]


def print_rows(rows: list[Row]) -> None:
    print(f"{'':<52}{'ms':>10}{'GB/s':>8}{'of ceiling':>12}")
    for what, ms, speed, percent in rows:
        figures = (f"{speed:8.2f}" if speed else "") + (f"{percent:11.0f}%" if percent else "")
        print(f"{what:<52}{ms:10.2f}{figures}")


def _timed(blocks: Blocks, work: Callable[[], object]) -> float:
    blocks.settle()
    began = monotonic()
    work()
    if blocks.device.type == "cuda":
        torch.cuda.current_stream(blocks.device).synchronize()
    return monotonic() - began


def _direct_read_s(files: list[Path], nbytes: int) -> float:
    """One thread reads that much of these files, past the page cache where that is allowed."""
    with mmap.mmap(-1, _READ_BYTES, mmap.MAP_PRIVATE) as buffer:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(bytes(_READ_BYTES))
        began, done = monotonic(), 0
        for file in files:
            try:
                fd = os.open(file, os.O_RDONLY | os.O_DIRECT)
            except OSError:
                fd = os.open(file, os.O_RDONLY)
            while done < nbytes and (count := os.readv(fd, [buffer])):
                done += count
            os.close(fd)
        return (monotonic() - began) * nbytes / done


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
