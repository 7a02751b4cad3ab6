"""Pack, unpack and the checksum in plain torch: the kernels' oracle, and their fallback."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from pdtransfer.memory.kernels import reference_codec
from pdtransfer.memory.kernels.backend import Copy
from pdtransfer.memory.paged import PagedKV
from pdtransfer.model.layout import ceil_div

_STEP = 0x9E3779B97F4A7C15
_LENGTH = 0xD6E8FEB86659FD93
_MULTIPLIERS = (0xD2511F52, 0xCD9E8D56, 0x85EBCA6A, 0xC2B2AE36)
_LOW = (1 << 32) - 1
_ALL = (1 << 64) - 1


def _signed(value: int) -> int:
    return ((value + (1 << 63)) & _ALL) - (1 << 63)


def unsigned(sums: torch.Tensor) -> list[int]:
    return [value & _ALL for value in sums.tolist()]


def checksum(data: torch.Tensor) -> torch.Tensor:
    """Return the checksum of a row of bytes, as an int64: torch has no unsigned arithmetic."""
    nbytes = data.numel()
    words = torch.zeros(ceil_div(nbytes, 8), dtype=torch.int64, device=data.device)
    if nbytes:
        words.view(torch.uint8)[:nbytes] = data
    # Each word is mixed with its place, so the sum does not depend on the order of adding.
    mixed = words + torch.arange(1, len(words) + 1, device=data.device) * _signed(_STEP)
    for turn, multiplier in enumerate(_MULTIPLIERS):
        if turn:
            # The word's halves change places.
            mixed = (mixed << 32) | ((mixed >> 32) & _LOW)
        mixed = mixed ^ ((mixed & _LOW) * multiplier)
    return mixed.sum() + _signed((nbytes + 1) * _LENGTH)


def scan(
    pool: torch.Tensor, pages: Sequence[int], lengths: Sequence[int], device: torch.device
) -> torch.Tensor:
    sums = torch.empty(len(pages), dtype=torch.int64, device=device)
    for j, (page, length) in enumerate(zip(pages, lengths, strict=True)):
        sums[j] = checksum(pool[page, :length].to(device, non_blocking=True))
    return sums


def copy_chunks(copy: Copy) -> torch.Tensor:
    """Carry out a copy that has been checked, and return its checksums and any lengths."""
    kv = copy.kv
    region = copy.region
    heads = slice(region.first_head, region.first_head + region.heads)
    layers = kv.layers[region.first_layer : region.first_layer + region.layers]
    views = [_as_bytes(kv, layer)[heads] for layer in layers]
    sums = torch.empty(copy.results, dtype=torch.int64, device=kv.device)
    for j, (chunk, page) in enumerate(zip(copy.chunks, copy.pages, strict=True)):
        start = chunk * copy.chunk_tokens
        end = min(start + copy.chunk_tokens, copy.end_token)
        # The blocks before this token are neither read nor written.
        live = min(end, max(start, copy.first_token // kv.block_size * kv.block_size))
        tokens = torch.arange(live, end, device="cpu")
        slots = (tokens % kv.block_size).to(kv.device, non_blocking=True)
        blocks = _blocks(copy, tokens).to(kv.device, non_blocking=True)

        shape = (region.layers, region.heads, end - start, *views[0].shape[3:])
        packed = torch.zeros(shape, dtype=torch.uint8, device=kv.device)
        flat = packed.view(-1)
        room = min(len(flat), copy.codec_room or len(flat))
        place = copy.pool.tensor[page, region.offset : region.offset + room]
        if copy.unpack:
            flat[:room].copy_(place, non_blocking=True)
            if copy.codec_room:
                flat.copy_(reference_codec.decompress(flat[:room], len(flat)))
            for view, ids, source in zip(views, blocks, packed, strict=True):
                view[:, ids, slots] = source[:, live - start :]
        else:
            for view, ids, target in zip(views, blocks, packed, strict=True):
                target[:, live - start :] = view[:, ids, slots]
            sent = reference_codec.compress(flat, room) if copy.codec_room else flat
            place[: len(sent)].copy_(sent[:room], non_blocking=True)
            if copy.codec_room:
                sums[len(copy.chunks) + j] = len(sent)
        sums[j] = checksum(flat)
    return sums


def _blocks(copy: Copy, tokens: torch.Tensor) -> torch.Tensor:
    """Return each token's block, for each of the region's layers."""
    table = np.asarray(copy.block_ids, np.int64)
    region = copy.region
    if copy.kv.state:
        ids = table[region.first_layer : region.first_layer + region.layers, None]
    else:
        ids = table[None, tokens.numpy() // copy.kv.block_size]
    return torch.tensor(ids, device="cpu").expand(region.layers, len(tokens))


def _as_bytes(kv: PagedKV, layer: torch.Tensor) -> torch.Tensor:
    """View a layer as [head, block, token, kv, dim, byte], which any dtype and strides allow."""
    item = layer.element_size()
    names = kv.dims.split()
    sizes = dict(zip(names, layer.shape, strict=True))
    strides = dict(zip(names, layer.stride(), strict=True))
    order = ("head", "block", "token", "kv", "dim")
    return torch.empty(0, dtype=torch.uint8, device=layer.device).set_(
        layer.untyped_storage(),
        layer.storage_offset() * item,
        (*(sizes.get(name, 1) for name in order), item),
        (*(strides.get(name, 0) * item for name in order), 1),
    )
