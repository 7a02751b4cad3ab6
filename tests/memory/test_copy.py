"""The kernels against the torch reference, and the reference against the format's definition."""

from __future__ import annotations

import math
import random

import numpy as np
import pytest
import torch

from pdtransfer.memory.kernels.host import checksum_bytes
from pdtransfer.memory.paged import PagedKV, PagedState
from pdtransfer.memory.shapes import KV_APART, LLAMA_8B, SHAPES, Shape
from pdtransfer.memory.stream import Stream
from pdtransfer.model.parts import Region

from .support import (
    CPU,
    DEVICES,
    GPU,
    PLACES,
    POISON,
    assert_matches_reference,
    finish,
    needs_gpu,
    poisoned_pool,
    randomize,
    small_cache,
)

DTYPES = (torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.complex128)


@pytest.mark.parametrize(("device", "place"), PLACES)
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
def test_real_shapes(shape: Shape, device: torch.device, place: torch.device) -> None:
    if device == CPU:  # the reference takes too long over every layer
        shape = shape._replace(model=shape.model._replace(layers=3))
    size = shape.model.block_size
    kv, memory = shape.allocate(6, device)
    ids = np.array([4, 0, 5, 2, 1], dtype=np.int32)
    assert_matches_reference(kv, memory, place, shape.region, 2 * size, ids, [0, 2], 5 * size - 3)


@needs_gpu
@pytest.mark.parametrize("layers", [2, 3, 8, 16, 17])  # slices of as many MiB
@pytest.mark.parametrize(("offset", "first_token"), [(0, 0), (3, 300)])
def test_large_slices_from_a_host_pool(layers: int, offset: int, first_token: int) -> None:
    """Between 2 and 16 MiB, they pass through the GPU's own memory."""
    shape = Shape(LLAMA_8B._replace(layers=layers + 1), KV_APART)
    chunks = [chunk for chunk in range(4 + 48 // layers) if chunk != 2]
    blocks = 16 * (chunks[-1] + 1)
    kv, memory = shape.allocate(blocks, GPU)
    ids = np.random.default_rng(0).permutation(blocks).astype(np.int32)
    region, end = Region(1, layers, 0, 8, offset), 16 * blocks - 21
    assert_matches_reference(kv, memory, CPU, region, 256, ids, chunks, end, first_token)


@pytest.mark.parametrize(("device", "place"), PLACES)
@pytest.mark.parametrize("dims", ["block head row dim", "block row head dim", "block head dim row"])
@pytest.mark.parametrize(("layers", "width"), [(3, 128), (5, 2), (4, 3), (400, 4)])
def test_a_state_has_a_block_for_each_layer(
    dims: str, layers: int, width: int, device: torch.device, place: torch.device
) -> None:
    sizes = {"block": 4, "head": 3, "row": 11, "dim": width}
    memory = torch.empty(layers, *(sizes[x] for x in dims.split()), device=device)
    ids = np.random.default_rng(0).integers(4, size=layers, dtype=np.int32)
    state, region = PagedState(memory.unbind(), dims, "ssm"), Region(1, layers - 1, 1, 2, 16)
    assert_matches_reference(state, memory, place, region, 4, ids, [0, 1, 2], 11)


def random_cache(draw: random.Random, device: torch.device) -> tuple[PagedKV, torch.Tensor]:
    """Layers that each have their own order of axes, padding and alignment."""
    dtype, tidy = draw.choice(DTYPES), draw.random() < 0.6
    sizes = {
        "block": draw.randint(4, 12),
        "token": draw.choice([1, 3, 4, 16]),
        "dim": draw.choice([8, 16, 24, 64, 80] if tidy else [1, 2, 3, 5, 8, 33]),
    }
    if draw.random() < 0.6:
        sizes["kv"] = 2
    if draw.random() < 0.8:
        sizes["head"] = draw.randint(1, 4)
    names = draw.sample(list(sizes), len(sizes))
    views, used = [], 0
    for _ in range(draw.randint(1, 4)):
        order = draw.sample(names, len(names))
        if tidy:
            order.sort(key=lambda name: name != "dim")
        strides, span = {}, 1 if tidy else draw.choice([1, 1, 2])
        for name in order:
            strides[name] = span
            span = span * sizes[name] + draw.choice([0, 0, 16] if tidy else [0, 1])
        views.append(([strides[name] for name in names], used))
        used += span + (0 if tidy else draw.randint(0, 3))
    memory = torch.empty(used, dtype=dtype, device=device)
    layers = [memory.as_strided([sizes[name] for name in names], *view) for view in views]
    return PagedKV(layers, " ".join(names)), memory


def check_random_case(seed: int, device: torch.device, place: torch.device) -> None:
    draw = random.Random(seed)
    kv, memory = random_cache(draw, device)
    layer, head = draw.randrange(len(kv.layers)), draw.randrange(kv.heads)
    layers, heads = draw.randint(1, len(kv.layers) - layer), draw.randint(1, kv.heads - head)
    offset, slack = (draw.choice([0, 0, 0, 0, 64, 16, 8, 4, 1]) for _ in range(2))
    chunk_tokens = draw.choice([2, 5, 16, 37, 64])
    end = draw.randint(1, kv.num_blocks * kv.block_size)
    first = draw.choice([0, draw.randint(0, end)])
    ids = np.array(draw.sample(range(kv.num_blocks), kv.num_blocks), dtype=np.int32)
    ids[: first // kv.block_size] = -7
    count = math.ceil(end / chunk_tokens)
    chunks = sorted(draw.sample(range(count), draw.randint(1, min(count, 4))))
    region = Region(layer, layers, head, heads, offset)
    assert_matches_reference(
        kv, memory, place, region, chunk_tokens, ids, chunks, end, first, slack
    )


@pytest.mark.parametrize(("device", "place"), PLACES)
@pytest.mark.parametrize("seed", range(120))
def test_random_layouts(seed: int, device: torch.device, place: torch.device) -> None:
    check_random_case(seed, device, place)


@pytest.mark.usefixtures("vector_width")
def test_every_vector_width_on_small_and_threaded_copies() -> None:
    for seed in range(1000, 1020):
        check_random_case(seed, CPU, CPU)
    shape = Shape(LLAMA_8B._replace(layers=4), KV_APART)
    kv, memory = shape.allocate(17, CPU)
    ids = np.arange(17, dtype=np.int32)[::-1]
    assert_matches_reference(kv, memory, CPU, shape.region, 128, ids, [0, 1, 2], 270, 20)


@pytest.mark.parametrize("device", DEVICES)
def test_a_large_copy_of_odd_rows(device: torch.device) -> None:
    memory = torch.empty(2, 40, 3, 16, 333, dtype=torch.float16, device=device)
    kv, ids = PagedKV(memory.unbind(), "block head token dim"), np.arange(40, dtype=np.int32)
    assert_matches_reference(kv, memory, device, Region(0, 2, 0, 3, 0), 255, ids, [0, 1, 2], 640)


@pytest.mark.parametrize(("device", "place"), PLACES)
def test_a_long_table(device: torch.device, place: torch.device) -> None:
    memory = torch.empty(1, 3000, 1, 16, dtype=torch.uint8, device=device)
    kv = PagedKV(memory.unbind(), "block token dim")
    ids = np.random.default_rng(0).permutation(3000).astype(np.int32)
    assert_matches_reference(kv, memory, place, Region(0, 1, 0, 1, 0), 1000, ids, [0, 1, 2], 2999)


@pytest.mark.parametrize("reference", [False, True])
def test_the_packed_form(reference: bool) -> None:
    kv, ids = small_cache(CPU), np.array([99, 6, 1], dtype=np.int32)
    pool = poisoned_pool(CPU, 2000, 2, CPU)
    stream = Stream(CPU, 16, reference=reference)
    job = stream.pack(kv, pool, Region(0, 2, 0, 2, 24), ids, [0], [1], end_token=10, first_token=5)
    expected = b"".join(
        bytes(16) if token < 4 else layer[part, ids[token // 4], token % 4, head].numpy().tobytes()
        for layer in kv.layers
        for head in range(2)
        for token in range(10)
        for part in range(2)
    )
    poison = bytes([POISON])
    assert pool.tensor.numpy().tobytes() == (poison * 2024 + expected).ljust(4000, poison)
    assert job.checksums() == [checksum_bytes(expected)]


@pytest.mark.parametrize(("device", "place"), PLACES)
def test_one_layout_loads_into_another(device: torch.device, place: torch.device) -> None:
    model = LLAMA_8B._replace(layers=2)
    source, memory = Shape(model, KV_APART).allocate(4, device)
    target, _ = Shape(model._replace(block_size=32), "BLNHC").allocate(2, device)
    randomize(memory, 3)
    region, ids = Region(0, 2, 0, 8, 0), np.arange(4, dtype=np.int32)
    pool, stream = poisoned_pool(place, 40 * 16 * 512, 2, device), Stream(device, 40)
    stream.wait_event(stream.record_event())
    packed = stream.pack(source, pool, region, ids, [0, 1], [1, 0], 64)
    unpacked = stream.unpack(target, pool, region, ids, [0, 1], [1, 0], 64)
    scanned = stream.checksum(pool, [1, 0], [40 * 16 * 512, 24 * 16 * 512])
    assert finish(packed) == finish(unpacked) == finish(scanned)
    for sent, loaded in zip(source.layers, target.layers, strict=True):
        by_token = torch.cat(sent.view(torch.int16).unbind(), dim=-1).flatten(0, 1)
        assert torch.equal(loaded.view(torch.int16).transpose(1, 2).flatten(0, 1), by_token)
