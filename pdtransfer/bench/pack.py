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
from pdtransfer.memory.job import Job
from pdtransfer.memory.paged import PagedKV
from pdtransfer.memory.pool import Pool
from pdtransfer.memory.shapes import SHAPES, STATES, Shape, StateShape
from pdtransfer.memory.stream import Stream
from pdtransfer.model.layout import KVGroup
from pdtransfer.model.parts import Region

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
    ratio: float  # Compression has shrunk the bytes by this factor.


def measure(
    device: torch.device | str = "cpu",
    *,
    shapes: Sequence[Shape | StateShape] = (*SHAPES, *STATES),
    tokens: int | None = None,
    mebibytes: int = 256,
    repeats: int = 9,
    host_pool: bool = False,
    contents: torch.Tensor | None = None,
    compressed: bool = False,
) -> list[ShapeTimes]:
    """Median times for each shape, with `contents` or else noise in shuffled blocks.

    Without `tokens`, each shape gets the fewest whole chunks that fill `mebibytes`. A state
    has a size of its own.
    """
    if min(repeats, mebibytes, 1 if tokens is None else tokens) < 1:
        raise UsageError("tokens, mebibytes and repeats must be 1 or more")
    rows = []
    for shape in shapes:
        if isinstance(shape, StateShape):
            case = _state_case(shape, resolve(device))
        else:
            chunks = -(-mebibytes * _MIB // (shape.token_bytes * CHUNK_TOKENS))
            case = _tokens_case(shape, resolve(device), tokens or chunks * CHUNK_TOKENS)
        fill(case.memory, contents)
        rows.append(_measure_case(shape.name, case, repeats, host_pool, compressed))
    return rows


def fill(memory: torch.Tensor, contents: torch.Tensor | None) -> None:
    """Fill a tensor with random bits, or with the given bfloat16 values over and over."""
    if contents is None:
        memory.random_(-(1 << 63), None)
        return
    values = contents.flatten().to(memory.device)
    for stretch in memory.view(-1).view(torch.bfloat16).split(len(values)):
        stretch.copy_(values[: len(stretch)])


def print_rows(rows: Iterable[ShapeTimes]) -> None:
    titles = "".join(f"{name + ' ms':>11}{'GB/s':>8}{'of copy':>9}" for name in ("pack", "unpack"))
    print(f"{'shape':<21}{'kernel':<7}{'tokens':>7}{'MiB':>6}{'copy ms':>9}{titles}")
    for row in rows:
        figures = "".join(
            f"{ms:>11.3f}{row.nbytes / ms / 1e6:>8.1f}{row.copy_ms / ms:>9.0%}"
            for ms in (row.pack_ms, row.unpack_ms)
        )
        size = f"{row.tokens or '':>7}{row.nbytes / _MIB:>6.0f}"
        print(f"{row.shape:<21}{row.kernel:<7}{size}{row.copy_ms:>9.3f}{figures}")


class _Launch(NamedTuple):
    """All of a copy but its block ids."""

    kv: PagedKV
    region: Region
    rows: int
    chunk_rows: int

    @property
    def chunks(self) -> list[int]:
        return list(range(-(-self.rows // self.chunk_rows)))

    @property
    def row_bytes(self) -> int:
        return self.region.layers * self.region.heads * self.kv.cell_bytes


class _Case(NamedTuple):
    launches: list[_Launch]
    memory: torch.Tensor
    source: np.ndarray  # These are block ids.
    target: np.ndarray
    tokens: int  # A state has no tokens.


def _tokens_case(shape: Shape, device: torch.device, tokens: int) -> _Case:
    blocks = -(-tokens // shape.model.block_size)
    kv, memory = shape.allocate(blocks, device)
    shuffle = np.random.default_rng(0).permutation
    source, target = (shuffle(blocks).astype(np.int32) for _ in range(2))
    return _Case(
        launches=[_Launch(kv=kv, region=shape.region, rows=tokens, chunk_rows=CHUNK_TOKENS)],
        memory=memory,
        source=source,
        target=target,
        tokens=tokens,
    )


def _state_case(shape: StateShape, device: torch.device) -> _Case:
    """One request's, in the chunks that a transfer cuts it into."""
    pieces, memory = shape.allocate(2, device)
    launches = []
    offset = 0
    for kv in pieces:
        form = kv.layer_ids, kv.heads, kv.heads, kv.cell_bytes, kv.dtype_name, kv.block_size
        group = KVGroup(*form, state=kv.state)
        region = Region(
            first_layer=0, layers=shape.layers, first_head=0, heads=kv.heads, offset=offset
        )
        rows = group.chunk_rows(CHUNK_TOKENS)
        launches.append(_Launch(kv=kv, region=region, rows=kv.block_size, chunk_rows=rows))
        offset += group.nbytes(rows)
    source = np.arange(shape.layers, dtype=np.int32) % 2
    return _Case(launches=launches, memory=memory, source=source, target=1 - source, tokens=0)


def _measure_case(
    name: str, case: _Case, repeats: int, host_pool: bool, compressed: bool
) -> ShapeTimes:
    launches, memory, source, target, tokens = case
    device = memory.device
    nbytes = sum(x.rows * x.row_bytes for x in launches)
    page_bytes = sum(x.chunk_rows * x.row_bytes for x in launches)
    pages = max(len(x.chunks) for x in launches)
    place = torch.device("cpu") if host_pool else device
    torch_stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    with (
        closing(Pool(place, page_bytes, pages, for_device=device)) as pool,
        closing(Stream(device, CHUNK_TOKENS, torch_stream=torch_stream)) as stream,
    ):

        def move(copy: Callable[..., Job], ids: np.ndarray) -> list[Job]:
            room = page_bytes if compressed else 0
            return [
                copy(x.kv, pool, x.region, ids, x.chunks, x.chunks, x.rows, 0, x.chunk_rows, room)
                for x in launches
            ]

        plain = memory.view(-1).view(torch.uint8)[:nbytes]
        packed = pool.tensor.view(-1)[:nbytes]
        copy_ms = _median_ms(lambda: packed.copy_(plain, non_blocking=True), torch_stream, repeats)
        pack_ms = _median_ms(lambda: move(stream.pack, source), torch_stream, repeats)
        before = move(stream.pack, source)
        unpack_ms = _median_ms(lambda: move(stream.unpack, target), torch_stream, repeats)
        after = move(stream.pack, target)
    if [job.checksums() for job in before] != [job.checksums() for job in after]:
        raise ChecksumError(f"{name}: the unpacked blocks differ from those that were packed")
    ratio = nbytes / (sum(sum(job.lengths()) for job in before) or nbytes)
    return ShapeTimes(
        shape=name,
        kernel=stream.kernel,
        tokens=tokens,
        nbytes=nbytes,
        pack_ms=pack_ms,
        unpack_ms=unpack_ms,
        copy_ms=copy_ms,
        ratio=ratio,
    )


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
