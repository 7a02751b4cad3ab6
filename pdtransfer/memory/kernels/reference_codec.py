"""The codec in plain torch, as csrc/codec.h defines it. On a GPU it waits for the device."""

from __future__ import annotations

import torch

TILE_BYTES = 8192
_BODY_BYTES = 5632
_COLUMNS = 32
_ESCAPE = 7


def compress(raw: torch.Tensor, room: int) -> torch.Tensor:
    """Compress a row of bytes. Return it as it is, unless the result is shorter than `room`."""
    tiles = len(raw) // TILE_BYTES
    halves = raw[: tiles * TILE_BYTES].long().view(tiles, 8, 2, 256, 2)
    # The axes are [tile][pair][column][16 values], in which a pair's two rows take turns.
    low, high = halves.transpose(2, 3).reshape(tiles, 8, _COLUMNS, 16, 2).unbind(4)
    exponents = (high & 127) << 1 | low >> 7
    # A rest is a value's sign and mantissa.
    rests = high & 128 | low & 127
    # A column's base lies three below the mean of its 128 exponents.
    bases = (exponents.sum((1, 3), keepdim=True) // 128 - 3) % 256
    codes = ((exponents - bases) % 256).clamp(max=_ESCAPE)
    # The eight pairs' codes, of three bits each, fill three rows of bytes.
    c = codes.unbind(1)
    code_rows = [
        c[0] | c[1] << 3 | (c[6] & 3) << 6,
        c[2] | c[3] << 3 | (c[7] & 3) << 6,
        c[4] | c[5] << 3 | c[6] >> 2 << 6 | c[7] >> 2 << 7,
    ]
    bodies = torch.cat([rests, torch.stack(code_rows, 1)], 1)
    counts = (codes == _ESCAPE).sum((1, 2, 3))
    # Each tile has the index of its first escape, as four bytes.
    starts = (counts.cumsum(0) - counts)[:, None] >> _byte_shifts(raw) & 255
    areas = bodies, bases, raw[tiles * TILE_BYTES :], starts, exponents[codes == _ESCAPE]
    stream = torch.cat([area.flatten().to(torch.uint8) for area in areas])
    return stream if len(stream) < room else raw


def decompress(room: torch.Tensor, raw_bytes: int) -> torch.Tensor:
    """Decompress what `room` begins with. Escapes that lie beyond it are zero."""
    tiles, tail_bytes = divmod(raw_bytes, TILE_BYTES)
    sizes = [tiles * _BODY_BYTES, tiles * _COLUMNS, tail_bytes, tiles * 4]
    bodies, bases, tail, starts, escapes = room.long().split([*sizes, len(room) - sum(sizes)])
    rests, code_rows = bodies.view(tiles, 11, _COLUMNS, 16).split([8, 3], 1)
    a, b, c = code_rows.unbind(1)
    last_two = [a >> 6 | (c >> 6 & 1) << 2, b >> 6 | c >> 7 << 2]
    codes = torch.stack([a, a >> 3, b, b >> 3, c, c >> 3, *last_two], 1) & 7
    escaped = codes == _ESCAPE
    first = (starts.view(tiles, 4) << _byte_shifts(room)).sum(1, keepdim=True)
    # An escaped value's exponent is the next in its tile's part of the list.
    index = (first + escaped.flatten(1).cumsum(1) - 1).clamp(0, len(escapes)).view(codes.shape)
    listed = torch.cat([escapes, escapes.new_zeros(1)])[index]
    exponents = torch.where(escaped, listed, (bases.view(tiles, 1, _COLUMNS, 1) + codes) % 256)
    halves = torch.stack([(exponents & 1) << 7 | rests & 127, rests & 128 | exponents >> 1], 4)
    whole = halves.view(tiles, 8, 256, 2, 2).transpose(2, 3).flatten()
    return torch.cat([whole, tail]).to(torch.uint8)


def _byte_shifts(like: torch.Tensor) -> torch.Tensor:
    return torch.arange(0, 32, 8, device=like.device)
