from __future__ import annotations

import gc
import mmap

import pytest
import torch

from pdtransfer.errors import ConfigError, UsageError
from pdtransfer.memory.pool import Pool

from .support import CPU, GPU, PLACES, needs_gpu


@pytest.mark.parametrize(("device", "place"), PLACES)
def test_pages_lie_back_to_back_and_outlive_the_pool(
    device: torch.device, place: torch.device
) -> None:
    pool = Pool(place, 1001, 3, for_device=device)
    assert (pool.nbytes, pool.device, pool.tensor.device) == (3003, place, place)
    assert (pool.tensor.shape, pool.tensor.dtype) == ((3, 1001), torch.uint8)
    page = pool.tensor[2]
    assert page.data_ptr() == pool.address + 2002
    pool.close()
    pool.close()
    with pytest.raises(UsageError, match="closed"):
        pool.tensor.zero_()
    del pool
    gc.collect()
    assert page.fill_(2).sum().item() == 2002


@pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=needs_gpu)], ids=["host", "gpu"])
def test_over_holds_the_buffer_until_the_last_view_goes(device: torch.device) -> None:
    mapping = mmap.mmap(-1, 8192)
    pool = Pool.over(mapping, 3000, device)
    page = pool.tensor[1].fill_(7)
    assert (pool.pages, mapping[2999:3001], mapping[5999:6001]) == (2, b"\0\7", b"\7\0")
    pool.close()
    with pytest.raises(BufferError):
        mapping.close()
    del page
    mapping.close()


@needs_gpu
def test_gpu_memory_is_not_torchs_and_comes_back() -> None:
    reserved = torch.cuda.memory_reserved()
    pool = Pool(GPU, 1 << 20, 1024)
    assert torch.cuda.memory_reserved() == reserved
    free = torch.cuda.mem_get_info()[0]
    pool.close()
    assert torch.cuda.mem_get_info()[0] >= free + (1 << 29)


@pytest.mark.parametrize(("device", "place"), PLACES)
def test_a_pool_that_cannot_fit(device: torch.device, place: torch.device) -> None:
    with pytest.raises(ConfigError, match="make the pool smaller"):
        Pool(place, 1 << 30, 1 << 20, for_device=device)


def test_bad_input() -> None:
    with pytest.raises(UsageError, match="pages must be"):
        Pool(CPU, 8, 0)
    with pytest.raises(ConfigError, match="cuda:99"):
        Pool(torch.device("cuda", 99), 8, 1)
    with pytest.raises(UsageError, match="read-only"):
        Pool.over(bytes(8), 8)
    with pytest.raises(UsageError, match="no page"):
        Pool.over(bytearray(7), 8)
    with pytest.raises(UsageError, match="contiguous"):
        Pool.over(memoryview(bytearray(32))[::2], 8)
