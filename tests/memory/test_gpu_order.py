"""Ordering on the GPU. A stream is held at a gate that the test opens, so nothing is timed."""

from __future__ import annotations

import ctypes
import gc
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from pdtransfer.errors import ConfigError, UsageError
from pdtransfer.memory.job import Job
from pdtransfer.memory.kernels import cuda
from pdtransfer.memory.kernels.host import checksum_bytes
from pdtransfer.memory.pool import Pool
from pdtransfer.memory.shapes import KV_APART, LLAMA_8B, Shape
from pdtransfer.memory.stream import Stream
from pdtransfer.model.parts import Region

from .support import CPU, GPU, POISON, finish, needs_gpu, poisoned_pool, small_cache

pytestmark = needs_gpu
ALL = Region(0, 2, 0, 2, 0)
IDS = np.arange(8, dtype=np.int32)
BOTH = pytest.mark.parametrize("reference", [False, True], ids=["cuda", "torch"])


@contextmanager
def held(torch_stream: torch.cuda.Stream) -> Iterator[None]:
    """What is queued on the stream inside the block runs only after it."""
    gc.collect()  # freeing an earlier test's pool would wait for the gate
    gate = Pool(CPU, 4, 1, for_device=GPU)
    wait = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
    assert (
        wait(ctypes.c_void_p(torch_stream.cuda_stream), ctypes.c_uint64(gate.gpu_address), 1, 0)
        == 0
    )
    # Should something wait for the stream by mistake, the test fails and does not hang.
    rescue = threading.Timer(20, gate.tensor.fill_, [1])
    rescue.start()
    try:
        yield
    finally:
        rescue.cancel()
        gate.tensor.fill_(1)
        torch.cuda.synchronize()


class Rig:
    def __init__(
        self, reference: bool = False, torch_stream: torch.cuda.Stream | None = None
    ) -> None:
        self.kv, self.pool = small_cache(GPU), poisoned_pool(GPU, 1024, 4, GPU)
        self.stream = Stream(GPU, 8, reference=reference, torch_stream=torch_stream)
        self.engine = torch.cuda.Stream()
        # A kernel's first launch waits for the device, which a closed gate would never allow.
        self.stream.wait_event(self.stream.record_event())
        self.sums = [finish(self.pack(chunk))[0] for chunk in range(4)]
        self.kv.layers[0].clone().zero_()
        self.pool.tensor.fill_(POISON)
        torch.cuda.synchronize()

    def pack(self, chunk: int = 0) -> Job:
        return self.stream.pack(self.kv, self.pool, ALL, IDS, [chunk], [chunk], 32)

    def overwrite_blocks(self) -> None:
        for layer in self.kv.layers:
            layer.zero_()


@BOTH
def test_a_pack_waits_for_the_engines_event(reference: bool) -> None:
    rig = Rig(reference)
    with held(rig.engine), ThreadPoolExecutor(1) as background:
        with torch.cuda.stream(rig.engine):
            rig.overwrite_blocks()
            event = rig.stream.record_event()
        background.submit(rig.stream.wait_event, event).result()
        del event
        job = background.submit(rig.pack).result()
        job.wait(-1, 0.01)
        assert not job.done()
        with pytest.raises(UsageError, match="still running"):
            job.checksums()
    assert finish(job) == [checksum_bytes(bytes(1024))]


def test_large_unpacks_from_the_host_wait_for_an_event_and_queue_up_without_blocking() -> None:
    shape, chunks = Shape(LLAMA_8B._replace(layers=8), KV_APART), range(6)
    kv, memory = shape.allocate(16 * len(chunks), GPU)
    pool = poisoned_pool(CPU, 256 * shape.token_bytes, len(chunks), GPU)
    stream, engine = Stream(GPU, 256), torch.cuda.Stream()
    call = kv, pool, shape.region, np.arange(kv.num_blocks, dtype=np.int32), chunks, chunks, 6 * 256
    memory.zero_()
    stream.wait_event(stream.record_event())
    sums = finish(stream.unpack(*call))
    with held(engine), torch.cuda.stream(engine):
        memory.zero_()
        stream.wait_event(stream.record_event())
        jobs = [stream.unpack(*call) for _ in range(150)]
        jobs[0].wait(-1, 0.01)
        assert not jobs[0].done()
    assert all(finish(job) == sums for job in jobs)
    assert bool((memory.view(torch.uint8) == POISON).all())


def test_a_wait_for_an_event_holds_even_if_the_event_is_reused() -> None:
    rig = Rig()
    with held(rig.engine), torch.cuda.stream(rig.engine):
        events = [rig.stream.record_event() for _ in range(3)]
        rig.stream.wait_event(events[0])
        job = rig.pack()
        events.clear()
        with torch.cuda.stream(torch.cuda.Stream()):
            events += [rig.stream.record_event() for _ in range(3)]
        job.wait(-1, 0.01)
        assert not job.done()


@pytest.mark.parametrize("spin_s", [0, 1e9])
def test_a_spin_ends_at_its_timeout_or_when_the_fd_is_readable(spin_s: float) -> None:
    stream, fd = Stream(GPU, 8), os.eventfd(0)
    assert stream.spin(fd, spin_s, 0.001)
    with ThreadPoolExecutor(1) as background:
        waiting = background.submit(stream.spin, fd, spin_s, 1e6)
        os.eventfd_write(fd, 1)
        assert waiting.result(20)
    os.close(fd)


@BOTH
def test_a_fence_keeps_the_engine_off_the_blocks(reference: bool) -> None:
    side = torch.cuda.Stream()
    rig = Rig(reference, side)
    with held(side):
        job = rig.pack()
        with torch.cuda.stream(rig.engine):
            rig.stream.fence()
            rig.overwrite_blocks()
        job.wait(-1, 0.01)
        assert not rig.engine.query()
    assert finish(job) == rig.sums[:1]


@BOTH
def test_a_wait_ends_when_the_fd_is_readable(reference: bool) -> None:
    side, fd = torch.cuda.Stream(), os.eventfd(0)
    rig = Rig(reference, side)
    with held(side), ThreadPoolExecutor(1) as background:
        job = rig.pack()
        waiting = background.submit(job.wait, fd, 1e9)
        os.eventfd_write(fd, 1)
        waiting.result()
        assert not job.done()
    os.close(fd)
    assert finish(job) == rig.sums[:1]


def test_dropped_jobs_keep_their_scratch_and_memory() -> None:
    side = torch.cuda.Stream()
    rig = Rig(torch_stream=side)
    with held(side):
        kept = []
        for index in range(40):
            rig.pack((index + 1) % 4)
            kept.append(rig.pack(index % 4))
        rig.pool.close()
        del rig.kv
        gc.collect()
        assert not any(job.done() for job in kept)
    assert [finish(job)[0] for job in kept] == rig.sums * 10


def test_scratch_grows() -> None:
    rig, count = Rig(), 200_000
    lengths = [index % 7 for index in range(count)]
    jobs = [rig.stream.checksum(rig.pool, [0] * count, lengths) for _ in range(2)]
    expected = [checksum_bytes(bytes([POISON] * length)) for length in range(7)]
    assert finish(jobs[1]) == finish(jobs[0]) == [expected[length] for length in lengths]
    assert finish(rig.pack()) == rig.sums[:1]


def test_memory_out_of_the_streams_reach_is_refused() -> None:
    rig = Rig()
    with pytest.raises(UsageError, match="for_device"):
        rig.stream.pack(rig.kv, Pool(CPU, 1024, 1), ALL, IDS, [0], [0], 8)
    with pytest.raises(UsageError, match="the cache is on cpu"):
        rig.stream.pack(small_cache(CPU), rig.pool, ALL, IDS, [0], [0], 8)
    with pytest.raises(UsageError, match="cannot reach"):
        Stream(CPU, 8).checksum(rig.pool, [0], [8])


def test_without_the_library_a_stream_warns_and_works(monkeypatch: pytest.MonkeyPatch) -> None:
    expected = Rig().sums

    def missing() -> None:
        raise ConfigError("not built")

    monkeypatch.setattr(cuda, "cuda_library", missing)
    with pytest.warns(RuntimeWarning, match="not built"):
        rig = Rig()
    assert (rig.stream.kernel, rig.sums) == ("torch", expected)


DEVICE_ERROR = """
import os, torch
from pdtransfer.errors import TransferFailed
from pdtransfer.memory.stream import Stream
from pdtransfer.memory.pool import Pool

gpu, side = torch.device("cuda"), torch.cuda.Stream()
stream, pool = Stream(gpu, 8, torch_stream=side), Pool(gpu, 8, 1)
with torch.cuda.stream(side):
    torch._assert_async(torch.zeros((), device=gpu))
try:
    job = stream.checksum(pool, [0], [8])
    job.wait(-1, 1e9)
    job.done()
except TransferFailed:
    stream.close()
    pool.close()
    print("reported")
"""


def test_a_device_error_fails_the_job() -> None:
    # In a process of its own, because the error is permanent.
    child = subprocess.run([sys.executable, "-c", DEVICE_ERROR], capture_output=True, timeout=100)
    assert b"reported" in child.stdout, child.stderr.decode()


UNCLOSED = """
import gc, torch
from pdtransfer.memory.stream import Stream
from pdtransfer.memory.pool import Pool

def cycle():
    gpu = torch.device("cuda")
    stream, pool = Stream(gpu, 8), Pool(torch.device("cpu"), 1 << 24, 1, for_device=gpu)
    things = [stream, pool, stream.record_event()]
    things += [stream.checksum(pool, [0], [1 << 24]) for _ in range(9)]
    things.append(things)
    return things

for _ in range(5):
    cycle()
    gc.collect()
torch.cuda.synchronize()
left_at_exit = cycle()
"""


def test_streams_jobs_and_pools_can_be_collected_in_any_order() -> None:
    child = subprocess.run([sys.executable, "-c", UNCLOSED], capture_output=True, timeout=100)
    assert child.returncode == 0 and b"Exception" not in child.stderr, child.stderr.decode()
