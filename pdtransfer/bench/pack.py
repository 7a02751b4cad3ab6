"""Pack and unpack, checksum on, beside a plain copy of as many bytes."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch

from pdtransfer.bench.timing import seconds
from pdtransfer.errors import ChecksumError, UsageError
from pdtransfer.memory.devices import resolve
from pdtransfer.memory.pool import Pool
from pdtransfer.memory.shapes import SHAPES, Shape
from pdtransfer.memory.stream import Stream

CHUNK_TOKENS = 256
_MIB = 1 << 20


class ShapeTimes(NamedTuple):
    shape: str
    kernel: str
    tokens: int
    nbytes: int
    pack_ms: float
    unpack_ms: float
    copy_ms: float


def measure(
    device: torch.device | str = "cpu",
    *,
    shapes: Sequence[Shape] = SHAPES,
    tokens: int | None = None,
    mebibytes: int = 256,
    repeats: int = 9,
    host_pool: bool = False,
) -> list[ShapeTimes]:
    """Median times for each shape, with random data in shuffled blocks.

    Without `tokens`, each shape gets the fewest whole chunks that fill `mebibytes`.
    """
    if min(repeats, mebibytes, 1 if tokens is None else tokens) < 1:
        raise UsageError("tokens, mebibytes and repeats must be 1 or more")
    rows = []
    for shape in shapes:
        chunks = -(-mebibytes * _MIB // (shape.token_bytes * CHUNK_TOKENS))
        count = tokens or chunks * CHUNK_TOKENS
        rows.append(_measure_shape(shape, resolve(device), count, repeats, host_pool))
    return rows


def print_rows(rows: Iterable[ShapeTimes]) -> None:
    titles = "".join(f"{name + ' ms':>11}{'GB/s':>8}{'of copy':>9}" for name in ("pack", "unpack"))
    print(f"{'shape':<21}{'kernel':<7}{'tokens':>7}{'MiB':>6}{'copy ms':>9}{titles}")
    for row in rows:
        figures = "".join(
            f"{ms:>11.3f}{row.nbytes / ms / 1e6:>8.1f}{row.copy_ms / ms:>9.0%}"
            for ms in (row.pack_ms, row.unpack_ms)
        )
        size = f"{row.tokens:>7}{row.nbytes / _MIB:>6.0f}"
        print(f"{row.shape:<21}{row.kernel:<7}{size}{row.copy_ms:>9.3f}{figures}")


def _measure_shape(
    shape: Shape, device: torch.device, tokens: int, repeats: int, host_pool: bool
) -> ShapeTimes:
    blocks = -(-tokens // shape.model.block_size)
    kv, memory = shape.allocate(blocks, device)
    memory.random_(-(1 << 63), None)
    shuffle = np.random.default_rng(0).permutation
    source, target = (shuffle(blocks).astype(np.int32) for _ in range(2))
    chunks = list(range(-(-tokens // CHUNK_TOKENS)))
    nbytes, region = tokens * shape.token_bytes, shape.region
    place = torch.device("cpu") if host_pool else device
    torch_stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    with (
        closing(Pool(place, shape.token_bytes * CHUNK_TOKENS, len(chunks), for_device=device)) as p,
        closing(Stream(device, CHUNK_TOKENS, torch_stream=torch_stream)) as stream,
    ):
        plain, packed = memory.view(-1).view(torch.uint8)[:nbytes], p.tensor.view(-1)[:nbytes]
        copy_ms = _median_ms(lambda: packed.copy_(plain, non_blocking=True), torch_stream, repeats)
        pack_ms = _median_ms(
            lambda: stream.pack(kv, p, region, source, chunks, chunks, tokens),
            torch_stream,
            repeats,
        )
        before = stream.pack(kv, p, region, source, chunks, chunks, tokens)
        unpack_ms = _median_ms(
            lambda: stream.unpack(kv, p, region, target, chunks, chunks, tokens),
            torch_stream,
            repeats,
        )
        after = stream.pack(kv, p, region, target, chunks, chunks, tokens)
    if before.checksums() != after.checksums():
        raise ChecksumError(f"{shape.name}: the unpacked blocks differ from those that were packed")
    return ShapeTimes(shape.name, stream.kernel, tokens, nbytes, pack_ms, unpack_ms, copy_ms)


def _median_ms(
    work: Callable[[], object], torch_stream: torch.cuda.Stream | None, repeats: int
) -> float:
    work()
    if torch_stream is None:
        return statistics.median(seconds(work) for _ in range(repeats)) * 1e3
    # Reading this empties the L2 cache, and keeps the GPU busy while the host launches the work.
    filler = torch.zeros(256 * _MIB, dtype=torch.float32, device=torch_stream.device)
    times = []
    for _ in range(repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        filler.sum()
        start.record(torch_stream)
        work()
        end.record(torch_stream)
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)
