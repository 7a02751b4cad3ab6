"""Parts: the units that are packed, checksummed, written and verified.

A part states its size. Only `cut` knows how sizes follow from tokens, so the mover and the state
machines need no case for a sliding window, a recurrent state or a last chunk that is not full.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from pdtransfer.model.layout import KVGroup, Layout
from pdtransfer.model.sharding import Place, Slice


class Region(NamedTuple):
    """A range of a PagedKV's layers and heads, and the byte in a page where its slice starts."""

    first_layer: int
    layers: int
    first_head: int
    heads: int
    offset: int


class Part(NamedTuple):
    """One slice of one chunk, in one page."""

    key: str
    # This is the chunk's index in the prompt.
    chunk: int
    page: int
    # The size is 0 if nothing of the part moves, as before a sliding window.
    nbytes: int
    # This is the checksum that the part had when it was packed, once that is known.
    checksum: int | None


class Run(NamedTuple):
    """The parts of one slice in several chunks. One kernel launch moves them all."""

    piece: Slice
    # This is this rank's end of the slice.
    place: Place
    parts: list[Part]
    # These rows move. They are counted from the start of the prompt or of the state.
    rows: range
    chunk_rows: int
    # This chunk begins with row 0. For a state, it is the one after the tokens' chunks.
    first_chunk: int = 0
    # If the parts are compressed, each may take at most so many bytes in its page.
    codec_room: int = 0

    @property
    def region(self) -> Region:
        piece = self.piece
        place = self.place
        return Region(
            first_layer=place.layer,
            layers=piece.layers,
            first_head=place.head,
            heads=piece.heads,
            offset=place.offset,
        )

    def compressed(self) -> Run:
        """Return this run with its parts compressed in the room that they have when raw."""
        return self._replace(codec_room=self.piece.nbytes)

    def keyed(self, part: Part, checksum: int) -> int:
        return keyed(checksum, part.key, self.piece)


def is_compressible(group: KVGroup, piece: Slice) -> bool:
    """The codec knows where bfloat16 has its exponent, and counts a slice's bytes in 31 bits."""
    return group.dtype == "bfloat16" and piece.nbytes < 1 << 31


def least_compressed_bytes(nbytes: int) -> int:
    """Return the size of a part with no escape. A tile of 8,192 bytes becomes 5,668, and the tail
    stays as it is."""
    return nbytes // 8192 * 5668 + nbytes % 8192


def keyed(checksum: int, key: str, piece: Slice) -> int:
    """Mix a part's key and place into its checksum, so that good bytes in the wrong page fail.
    The result is what crosses the wire and what the SSD stores."""
    return checksum ^ xxh3_64_intdigest(key.encode(), piece.target.offset)


def cut(
    layout: Layout,
    piece: Slice,
    place: Place,
    chunks: Iterable[tuple[str, int, int, int | None]],
    tokens: range,
    total_tokens: int,
) -> Run:
    """Cut one slice of these (key, index, page, checksum) chunks, as far as `tokens` need it.

    `total_tokens`, the length of the whole prompt, says where a sliding window lies, and
    which chunk is the state's first.
    """
    group = layout.groups[place.group]
    rows = group.rows(tokens, total_tokens)
    size = group.chunk_rows(layout.chunk_tokens)
    first_chunk = layout.chunks(total_tokens) if group.state else 0
    row_bytes = piece.nbytes // size
    parts = []
    for key, index, page, checksum in chunks:
        start = (index - first_chunk) * size
        is_before_rows = start + size <= rows.start
        count = 0 if is_before_rows else max(min(size, rows.stop - start), 0)
        parts.append(
            Part(
                key=key,
                chunk=index,
                page=page,
                nbytes=count * row_bytes,
                checksum=checksum,
            )
        )
    return Run(
        piece=piece, place=place, parts=parts, rows=rows, chunk_rows=size, first_chunk=first_chunk
    )
