from __future__ import annotations

import random

import numpy as np
import pytest
import torch

from pdtransfer.errors import UsageError
from pdtransfer.memory.kernels.host import checksum_bytes
from pdtransfer.memory.pool import Pool
from pdtransfer.memory.stream import Stream

from .support import PLACES, finish, randomize

# Checksums are stored on disk. If one of these fails, the code is wrong, not the number.
KNOWN = [
    (b"", 0xD6E8FEB86659FD93),
    (bytes(8), 0x5DB9891BBFA362C8),
    (b"pdtransfer", 0xBE0E7E5039E55620),
    (bytes(range(256)) * 16, 0x0292B581A351D5A1),
]


def as_documented(data: bytes) -> int:
    total = (len(data) + 1) * 0xD6E8FEB86659FD93
    for i in range(0, len(data), 8):
        x = (int.from_bytes(data[i : i + 8], "little") + (i // 8 + 1) * 0x9E3779B97F4A7C15) % 2**64
        for m in (0xD2511F52, 0xCD9E8D56, 0x85EBCA6A):
            x ^= x % 2**32 * m
            x = x % 2**32 << 32 | x >> 32
        total += x ^ x % 2**32 * 0xC2B2AE36
    return total % 2**64


@pytest.mark.usefixtures("vector_width")
def test_known_answers() -> None:
    for data, answer in KNOWN:
        assert checksum_bytes(data) == as_documented(data) == answer


@pytest.mark.usefixtures("vector_width")
def test_every_length_and_alignment() -> None:
    data = memoryview(random.Random(0).randbytes(220))
    for length in range(200):
        piece = data[length % 17 :][:length]
        assert checksum_bytes(piece) == as_documented(bytes(piece))


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(("device", "place"), PLACES)
@pytest.mark.parametrize("page_bytes", [3 << 20, (3 << 20) + 1])
def test_pages(page_bytes: int, device: torch.device, place: torch.device, reference: bool) -> None:
    pool, stream = (
        Pool(place, page_bytes, 3, for_device=device),
        Stream(device, 1, reference=reference),
    )
    randomize(pool.tensor, 0)
    stream.wait_event(stream.record_event())
    pages, lengths = [2, 0, 1, 1], [page_bytes, 0, 13, 300_001]
    expected = [
        checksum_bytes(pool.tensor[p, :n].cpu()) for p, n in zip(pages, lengths, strict=True)
    ]
    assert finish(stream.checksum(pool, pages, lengths)) == expected
    assert finish(stream.checksum(pool, [0], [0])) == [KNOWN[0][1]]


@pytest.mark.parametrize("fill", [b"\0", b"\xff", None], ids=["zeros", "ones", "random"])
def test_all_flips_of_one_and_two_bits_differ(fill: bytes | None) -> None:
    value = int.from_bytes(fill * 32 if fill else random.Random(1).randbytes(32), "little")
    flips = {0} | {1 << a | 1 << b for a in range(256) for b in range(a + 1)}
    sums = {checksum_bytes((value ^ flip).to_bytes(32, "little")) for flip in flips}
    assert len(sums) == len(flips)


@pytest.mark.parametrize("width", [1, 2, 8, 64, 512], ids=lambda width: f"{width} words")
def test_position_matters(width: int) -> None:
    rows = np.random.default_rng(0).integers(1 << 63, size=(1024 // width, width))
    sums = {checksum_bytes(rows)}
    for other in range(1, len(rows)):
        swapped = rows.copy()
        swapped[[0, other]] = rows[[other, 0]]
        sums.add(checksum_bytes(swapped))
    assert len(sums) == len(rows)


def test_zeros_of_each_length_have_their_own_sum() -> None:
    sums = {checksum_bytes(bytes(length)) for length in range(3000)}
    assert len(sums) == 3000 and 0 not in sums


@pytest.mark.parametrize("buffer", ["text", np.zeros(8)[::2], torch.zeros(8)[::2]])
def test_refuses_what_is_not_contiguous_bytes(buffer: object) -> None:
    with pytest.raises(UsageError, match="contiguous"):
        checksum_bytes(buffer)
