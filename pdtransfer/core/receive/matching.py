"""Whether chunks belong to a prompt. KV loads only into a request that has its key."""

from __future__ import annotations

from pdtransfer.core.ledger import Chunk, Ledger
from pdtransfer.core.receive.inbound import Inbound, Load
from pdtransfer.model.keys import Prompt
from pdtransfer.model.layout import Layout
from pdtransfer.model.parts import Run, cut
from pdtransfer.model.sharding import Slice

Matched = tuple[list[tuple[int, Chunk]], int]


def agrees(layout: Layout, load: Load, inbound: Inbound, first: int = 0) -> bool:
    """Whether a request's keys, from `first` on, are those of a load's prompt.

    Either prompt may be the longer one. Chunks that the load cannot check are not loaded.
    """
    prompt = load.prompt if inbound.has_fingerprint else load.prompt.by_lora_name()
    for index in range(first, len(inbound.keys)):
        if inbound.chunk_end(index) > len(prompt):
            return not layout.windows  # a shorter prompt needs a window that was not sent
        key = prompt.key(index, inbound.tokens_in(index), inbound.total_tokens)
        if key != inbound.keys[index]:
            return False
    return True


def arrived(layout: Layout, ledger: Ledger, prompt: Prompt, start: int) -> Matched:
    """The readable (index, chunk) pairs from token `start` on, and the token at which they end."""
    found = [_arrived(layout, ledger, each, start) for each in keyings(prompt)]
    return max(found, key=lambda each: each[1])


def keyings(prompt: Prompt) -> list[Prompt]:
    """A prompt as each kind of sender keys it: one with a fingerprint, and one without."""
    return list(dict.fromkeys([prompt, prompt.by_lora_name()]))


def runs_of(layout: Layout, chunks: list[tuple[int, Chunk]], start: int, total: int) -> list[Run]:
    """The parts of these (index, chunk) pairs, in the slices in which they were committed."""
    by_slice: dict[Slice, list[tuple[str, int, int, int]]] = {}
    for index, chunk in chunks:
        for piece, checksum in chunk.checksums.items():
            by_slice.setdefault(piece, []).append((chunk.key, index, chunk.page, checksum))
    index, last = chunks[-1]
    tokens = range(start, index * layout.chunk_tokens + last.tokens)
    return [cut(layout, piece, piece.target, x, tokens, total) for piece, x in by_slice.items()]


def _arrived(layout: Layout, ledger: Ledger, prompt: Prompt, start: int) -> Matched:
    size = layout.chunk_tokens
    if layout.windows:
        return _arrived_whole(layout, ledger, prompt, start)
    found, end = [], start
    for index in range(start // size, len(prompt) // size):
        chunk = ledger.chunks.get(prompt.key(index, size))
        if chunk is None:
            break
        found.append((index, chunk))
        end = (index + 1) * size
    index = end // size
    for key, tokens in prompt.candidates(index, sorted(ledger.lengths, reverse=True)):
        if index * size + tokens > start and (chunk := ledger.chunks.get(key)):
            return [*found, (index, chunk)], index * size + tokens
    return found, end


def _arrived_whole(layout: Layout, ledger: Ledger, prompt: Prompt, start: int) -> Matched:
    """With a sliding window a prefix is of no use. A proxy may have added one token, though."""
    first = start // layout.chunk_tokens
    for total in (len(prompt), len(prompt) - 1):
        keys = prompt.keys(first, total, total)
        if total > start and all(key in ledger.chunks for key in keys):
            return [(first + i, ledger.chunks[key]) for i, key in enumerate(keys)], total
    return [], start
