from __future__ import annotations

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest
import torch

from pdtransfer.bench import pack
from pdtransfer.errors import UsageError
from pdtransfer.memory.kernels.host import checksum_bytes
from pdtransfer.memory.native import kernels
from pdtransfer.memory.pool import Pool
from pdtransfer.memory.shapes import SHAPES, STATES
from pdtransfer.memory.stream import Stream
from pdtransfer.model.parts import Region

from .support import CPU, DEVICES, POISON, finish, poisoned_pool, small_cache


def ids(*values: int) -> np.ndarray:
    return np.array(values, dtype=np.int32)


GOOD: dict[str, Any] = {
    "region": Region(0, 2, 0, 2, 0),
    "block_ids": ids(0, 1, 2, 3),
    "chunks": [0, 1],
    "pages": [0, 1],
    "end_token": 16,
}
BAD = [
    ({"block_ids": ids(0, 1, 2, 8)}, r"block id 8 \(block_ids\[3\]\)"),
    ({"block_ids": ids(0, -1, 2, 3), "first_token": 7}, "block id -1"),
    ({"block_ids": ids(0, 1, 2)}, "needs 4 block ids"),
    ({"block_ids": np.arange(4, dtype=np.int64)}, "int32"),
    ({"block_ids": [0, 1, 2, 3]}, "int32"),
    ({"pages": [0, 2]}, "page 2 is outside"),
    ({"pages": [0, -1]}, "page -1 is outside"),
    ({"pages": [0]}, "need 2 pages"),
    ({"pages": [0, 1.0]}, "integers"),
    ({"chunks": [1, 0]}, "must rise"),
    ({"chunks": [0, 2]}, "no chunk 2"),
    ({"chunks": [0, 1 << 62]}, "no chunk"),
    ({"end_token": -1}, "negative"),
    ({"region": Region(1, 2, 0, 2, 0)}, "layers"),
    ({"region": Region(0, 2, -1, 2, 0)}, "heads"),
    ({"region": Region(0, 2, 0, 0, 0)}, "heads"),
    ({"region": Region(0, 2, 0, 2, 1)}, "do not fit"),
    ({"region": Region(0, 1, 0, 1, -8)}, "do not fit"),
]


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_bad_calls_touch_nothing(device: torch.device, reference: bool) -> None:
    kv, pool = small_cache(device), poisoned_pool(device, 1024, 2, device)
    stream = Stream(device, 8, reference=reference)
    for change, message in BAD:
        for call in (stream.pack, stream.unpack):
            with pytest.raises(UsageError, match=message):
                call(kv, pool, **{**GOOD, **change})
    with pytest.raises(UsageError, match="named twice"):
        stream.pack(kv, pool, **{**GOOD, "pages": [1, 1]})
    for pages, lengths in ([2], [1]), ([0], [1025]), ([0], [-1]), ([0], []):
        with pytest.raises(UsageError):
            stream.checksum(pool, pages, lengths)
    stream.close()
    assert pool.tensor.eq(POISON).all()
    for layer, fresh in zip(kv.layers, small_cache(device).layers, strict=True):
        assert torch.equal(layer.view(torch.int16), fresh.view(torch.int16))


@pytest.mark.parametrize("device", DEVICES)
def test_only_the_named_chunks_ids_are_read(device: torch.device) -> None:
    kv, pool, stream = small_cache(device), Pool(device, 1024, 2), Stream(device, 8)
    one = {**GOOD, "chunks": [1], "pages": [0]}
    damaged = {**one, "block_ids": ids(-1, 99, 2, 3, 99)}
    assert finish(stream.pack(kv, pool, **damaged)) == finish(stream.pack(kv, pool, **one))
    assert finish(stream.pack(kv, pool, **{**GOOD, "chunks": [], "pages": []})) == []


@pytest.mark.parametrize("device", DEVICES)
def test_closing(device: torch.device) -> None:
    kv, pool, stream = small_cache(device), Pool(device, 1024, 2), Stream(device, 8)
    job = stream.pack(kv, pool, **GOOD)
    stream.close()
    stream.close()
    assert job.checksums() == [checksum_bytes(page.cpu()) for page in pool.tensor]
    with pytest.raises(UsageError, match="stream is closed"):
        stream.pack(kv, pool, **GOOD)
    pool.close()
    with pytest.raises(UsageError, match="pool is closed"):
        Stream(device, 8).pack(kv, pool, **GOOD)


def test_the_host_has_nothing_to_order() -> None:
    stream = Stream(CPU, 8)
    assert stream.record_event() is None
    assert stream.pack(small_cache(CPU), Pool(CPU, 1024, 2), **GOOD).done()
    assert kernels()["cpp"] == "usable"


def test_threads_share_the_workers() -> None:
    buffers = [np.random.default_rng(seed).bytes(4 << 20) for seed in range(4)]
    expected = [checksum_bytes(buffer) for buffer in buffers]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(checksum_bytes, buffers * 25)) == expected * 25


FORK = """
import os
from pdtransfer.memory.kernels.host import checksum_bytes

def threads():
    return len(os.listdir("/proc/self/task"))

data = os.urandom(8 << 20)
expected = checksum_bytes(data)
if pid := os.fork():
    os._exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
checksum_bytes(data[:100_000])
assert threads() == 1, "a small job started workers"
assert checksum_bytes(data) == expected
assert threads() == min(8, len(os.sched_getaffinity(0)))
"""


def test_a_forked_child_starts_its_own_workers_and_only_for_large_jobs() -> None:
    child = subprocess.run([sys.executable, "-c", FORK], capture_output=True, timeout=100)
    assert child.returncode == 0, child.stderr.decode()


@pytest.mark.parametrize("device", DEVICES)
def test_the_benchmark(device: torch.device, capsys: pytest.CaptureFixture[str]) -> None:
    rows = pack.measure(device, shapes=[SHAPES[0], STATES[0]], tokens=20, repeats=1)
    assert [row.nbytes for row in rows] == [20 << 17, 24 * ((2 << 20) + (48 << 10))]
    pack.print_rows(rows)
    assert "8B LBNHC" in capsys.readouterr().out
