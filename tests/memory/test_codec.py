"""The codec's kernels against its torch reference, and the reference against a frozen stream."""

from __future__ import annotations

import hashlib
import math
import random

import numpy as np
import pytest
import torch

from pdtransfer import UsageError
from pdtransfer.memory.kernels import reference_codec
from pdtransfer.memory.kernels.reference import checksum, unsigned
from pdtransfer.memory.paged import PagedKV, PagedState
from pdtransfer.memory.shapes import KV_APART, LLAMA_8B, SHAPES, Shape
from pdtransfer.memory.stream import Stream
from pdtransfer.model.parts import Region

from .support import CPU, GPU, PLACES, POISON, finish, needs_gpu, poisoned_pool, randomize
from .test_copy import random_cache

TILE, LEAST = 8192, 5668  # a tile's bytes: raw, and compressed with no escape
SPECIALS = [0x0000, 0x8000, 0x7F80, 0xFF80, 0x7FC0, 0xFFFF, 0x7F81, 0x0001, 0x807F, 0x0080, 0x7F7F]


def kv_like(nbytes, seed, odd_share=0.01):
    """The bytes of normal values, among which so many are zeros, infinities, NaNs or denormals."""
    rng, count = np.random.default_rng(seed), nbytes // 2 + 1
    values = rng.standard_normal(count, np.float32).view(np.uint16)[1::2].copy()
    odd = np.flatnonzero(rng.random(count) < odd_share)
    values[odd] = rng.choice(SPECIALS, len(odd))
    return torch.from_numpy(values.view(np.uint8)[:nbytes])


def as_bytes(memory):
    return memory.view(-1).view(torch.uint8)


def assert_alike(kv, memory, place, region, chunk_tokens, ids, chunks, *tokens, share=1.0):
    """Packs, and unpacks over other bytes, with the kernel and with the reference. A chunk's room
    is that share of a whole one. Returns the lengths."""
    sizes = [min(chunk_tokens, tokens[0] - chunk * chunk_tokens) for chunk in chunks]
    raw = [size * region.layers * region.heads * kv.cell_bytes for size in sizes]
    room = max(int(raw[0] * share), *(n // TILE * LEAST + n % TILE for n in raw))
    pages, start = list(range(len(chunks), 0, -1)), region.offset

    def run(stream, method, pool, numbers, codec_room):
        stream.wait_event(stream.record_event())
        which = [chunks[j] for j in numbers], [pages[j] for j in numbers]
        job = method(kv, pool, region, ids, *which, *tokens, codec_room=codec_room)
        finish(job)
        return job

    outcomes, every = [], range(len(chunks))
    source, plain = (
        as_bytes(memory).clone(),
        poisoned_pool(place, start + raw[0], len(raw) + 1, kv.device),
    )
    for reference in (False, True):
        stream = Stream(kv.device, chunk_tokens, reference=reference)
        pool = poisoned_pool(place, start + room, len(chunks) + 1, kv.device)
        as_bytes(memory).copy_(source)
        packed = run(stream, stream.pack, pool, every, room)
        sums, lengths = packed.checksums(), packed.lengths()
        assert sums == run(stream, stream.pack, plain, every, 0).checksums()
        written = [pool.tensor[page].cpu() for page in pages]
        for page, length, size, raw_page in zip(written, lengths, raw, pages, strict=True):
            assert length == size or length < min(size, room)
            assert (page[:start] == POISON).all() and (page[start + length :] == POISON).all()
            if length == size <= room:
                assert torch.equal(page, plain.tensor[raw_page, : len(page)].cpu())
        assert (pool.tensor[0] == POISON).all()

        shrunk = [j for j in every if lengths[j] < raw[j]]
        randomize(memory, 1)
        assert run(stream, stream.unpack, pool, shrunk, room).checksums() == [
            sums[j] for j in shrunk
        ]
        unpacked = as_bytes(memory).clone()
        randomize(memory, 1)
        run(stream, stream.unpack, plain, shrunk, 0)
        assert torch.equal(unpacked, as_bytes(memory)), "it does not unpack as the raw bytes do"
        outcomes.append((lengths, [written[j].numpy().tobytes() for j in shrunk]))
        stream.close()
    assert outcomes[0] == outcomes[1], "the compressed bytes differ"
    return lengths


def flat_cache(data, device):
    """One chunk of one token, whose slice is these bytes."""
    memory = data.to(device, copy=True)
    return PagedKV([memory.view(1, 1, -1)], "block token dim"), memory


def length_of(data, device=CPU, place=CPU, **options):
    call = Region(0, 1, 0, 1, 0), 1, np.zeros(1, np.int32), [0], 1
    return assert_alike(*flat_cache(data, device), place, *call, **options)[0]


@pytest.mark.parametrize(("device", "place"), PLACES)
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
def test_real_shapes_shrink(shape, device, place):
    shape = shape._replace(model=shape.model._replace(layers=2))
    size, ids = shape.model.block_size, np.array([3, 0, 2], dtype=np.int32)
    kv, memory = shape.allocate(4, device)
    as_bytes(memory).copy_(kv_like(memory.nbytes, 0, odd_share=0))
    lengths = assert_alike(kv, memory, place, shape.region, 2 * size, ids, [0, 1], 3 * size - 3)
    assert 2 * size * shape.token_bytes / lengths[0] > 1.38


def check_random_case(seed, device, place):
    draw = random.Random(seed)
    kv, memory = random_cache(draw, device)
    while memory.nbytes < 4 * TILE:
        kv, memory = random_cache(draw, device)
    as_bytes(memory).copy_(kv_like(memory.nbytes, seed, draw.choice([0, 0.001, 0.02, 0.3])))
    layer, head = draw.choice([0, len(kv.layers) // 2]), draw.choice([0, kv.heads // 2])
    offset = draw.choice([0, 0, 0, 64, 8, 2, 1])
    region = Region(layer, len(kv.layers) - layer, head, kv.heads - head, offset)
    end, chunk_tokens = (
        kv.num_blocks * kv.block_size - draw.randrange(3),
        draw.choice([37, 64, 256]),
    )
    first = draw.choice([0, 0, draw.randint(0, end)])
    ids = np.array(draw.sample(range(kv.num_blocks), kv.num_blocks), dtype=np.int32)
    ids[: first // kv.block_size] = -7
    chunks, share = list(range(math.ceil(end / chunk_tokens))), draw.choice([1, 1, 0.9, 0.75])
    assert_alike(kv, memory, place, region, chunk_tokens, ids, chunks, end, first, share=share)


@pytest.mark.parametrize(("device", "place"), PLACES)
@pytest.mark.parametrize("seed", range(60))
def test_random_layouts(seed, device, place):
    check_random_case(seed, device, place)


@pytest.mark.usefixtures("vector_width")
def test_every_vector_width():
    for seed in range(1000, 1010):
        check_random_case(seed, CPU, CPU)
    check_hostile_stream(0, CPU, CPU)


@pytest.mark.parametrize(("device", "place"), PLACES)
def test_a_state(device, place):
    memory = kv_like(3 * 4 * 3 * 11 * 256, 0).to(device).view(torch.bfloat16).view(3, 4, 3, 11, 128)
    state, ids = PagedState(memory.unbind(), "block head row dim", "ssm"), np.int32([2, 0, 3])
    lengths = assert_alike(state, memory, place, Region(0, 3, 0, 3, 16), 8, ids, [0, 1], 11)
    assert lengths[0] < 9 * 8 * 256 and lengths[1] == 9 * 3 * 256


@pytest.mark.parametrize(("device", "place"), [PLACES[0], *PLACES[2:]])
def test_large_slices(device, place):
    """On the host they go to several threads. From a host pool they pass through the GPU's own."""
    layers, chunks = (1, 3) if device == CPU else (4, 12)
    shape = Shape(LLAMA_8B._replace(layers=layers), KV_APART)
    kv, memory = shape.allocate(16 * chunks, device)
    as_bytes(memory).copy_(kv_like(memory.nbytes, 0, odd_share=0.001))
    ids = np.random.default_rng(0).permutation(16 * chunks).astype(np.int32)
    call = shape.region, 256, ids, list(range(chunks)), 256 * chunks - 21
    assert max(assert_alike(kv, memory, place, *call, share=0.75)) < 0.75 * (layers << 20)


@needs_gpu
def test_a_slice_of_more_thread_blocks_than_run_at_once():
    assert length_of(kv_like(96 << 20, 0, odd_share=0), GPU, GPU) < (96 << 20) / 1.38


@pytest.mark.parametrize(("device", "place"), PLACES)
def test_every_value_comes_back_and_what_does_not_shrink_stays_raw(device, place):
    every = torch.arange(1 << 16).to(torch.int16)
    assert length_of(as_bytes(every), device, place) == 1 << 17
    # Each of them as an escape, and each of them as a code.
    rare = torch.full((1 << 16, 16), 0x3F80, dtype=torch.int16)
    rare[every.long() & 0xFFFF, every.long() * 7 % 16] = every
    assert length_of(as_bytes(rare), device, place) < rare.nbytes
    alike = every.view(-1, 1, 32, 8).expand(-1, 16, -1, -1).contiguous()
    assert length_of(as_bytes(alike), device, place) == 256 * LEAST
    for special in SPECIALS:
        same = torch.from_numpy(np.full(TILE, special, np.uint16).view(np.uint8))
        assert length_of(same, device, place) == 2 * LEAST
    assert length_of(kv_like(TILE - 2, 0), device, place) == TILE - 2


@pytest.mark.parametrize(("device", "place"), PLACES)
def test_a_slice_fits_a_room_that_is_longer_than_its_compressed_form(device, place):
    data = kv_like(4 * TILE, 0)
    length = length_of(data, device, place)
    assert length_of(data, device, place, share=(length + 1) / len(data)) == length
    assert length_of(data, device, place, share=length / len(data)) == len(data)


def check_hostile_stream(seed, device, place):
    draw = random.Random(seed)
    data = kv_like(draw.choice([1, 3, 9]) * TILE + draw.choice([0, 16, 333]), seed, 0)
    good, tiles = reference_codec.compress(data, len(data)), len(data) // TILE
    room = draw.choice([len(data), len(good) + 1, len(data) + tiles * (LEAST - TILE)])
    stream = torch.cat([good, data])[:room].clone()
    starts = tiles * (LEAST - 4) + len(data) % TILE
    kind = draw.randrange(4)
    if kind == 0:
        randomize(stream, seed)
    elif kind == 1:  # every value escapes, and far from where the escapes are
        stream.fill_(draw.choice([0xFF, 0x7F]))
    elif kind == 2:
        start = draw.choice([room - tiles * 4 - starts - 1, room, (1 << 32) - 3, 1 << 31])
        stream[starts : starts + 4] = torch.tensor(list((start % (1 << 32)).to_bytes(4, "little")))
    else:
        stream[draw.randrange(min(room, len(good)))] ^= 1 << draw.randrange(8)
    expected = reference_codec.decompress(stream, len(data))
    assert not torch.equal(expected, data)

    memory = torch.full((3, len(data)), POISON, dtype=torch.uint8, device=device)
    kv, ids = PagedKV([memory.view(3, 1, -1)], "block token dim"), np.ones(1, np.int32)
    pool, kernels = poisoned_pool(place, room, 2, device), Stream(device, 1)
    pool.tensor[0] = stream
    kernels.wait_event(kernels.record_event())
    sums = finish(
        kernels.unpack(kv, pool, Region(0, 1, 0, 1, 0), ids, [0], [0], 1, codec_room=room)
    )
    assert torch.equal(memory[1].cpu(), expected) and (memory[::2] == POISON).all()
    assert sums == unsigned(checksum(expected)[None]) != unsigned(checksum(data)[None])


@pytest.mark.parametrize(("device", "place"), PLACES)
@pytest.mark.parametrize("seed", range(60))
def test_a_hostile_stream_stays_inside_its_room_and_fails_its_checksum(seed, device, place):
    check_hostile_stream(seed, device, place)


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(
    ("room", "words"), [(LEAST - 1, "at best"), (-1, "at best"), (7000, "fit")]
)
def test_an_impossible_room_is_refused(reference, room, words):
    (kv, _), pool = flat_cache(kv_like(TILE, 0), CPU), poisoned_pool(CPU, 6000, 1, CPU)
    call = kv, pool, Region(0, 1, 0, 1, 0), np.zeros(1, np.int32), [0], [0], 1
    with pytest.raises(UsageError, match=words):
        Stream(CPU, 1, reference=reference).unpack(*call, codec_room=room)


def test_the_compressed_form_never_changes():
    """It is stored, and crosses the wire between releases."""
    n = torch.arange(2 * 4096 + 5)
    data = as_bytes(
        (n * n * 40503 % 1021 + 0x3C00 + (n % 3 << 15) + n // 8 % 5 * 128).to(torch.int16)
    )
    stream = reference_codec.compress(data, len(data))
    assert (len(stream), hashlib.sha256(stream.numpy()).hexdigest()[:16]) == (
        13006,
        "9c7632b3a0898deb",
    )
    assert length_of(data) == len(stream)
