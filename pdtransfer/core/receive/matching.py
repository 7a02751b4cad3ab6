"""Whether chunks belong to a prompt. KV loads only into a request that has its key."""

from __future__ import annotations

from pdtransfer.core.ledger import Chunk, Ledger
from pdtransfer.core.receive.inbound import Inbound, Load
from pdtransfer.model.keys import Prompt
from pdtransfer.model.layout import Layout
from pdtransfer.model.parts import Run, cut
from pdtransfer.model.sharding import Slice

# A match has (index, chunk) pairs, and the token at which they end.
Matched = tuple[list[tuple[int, Chunk]], int]


def agrees(layout: Layout, load: Load, inbound: Inbound, first: int = 0) -> bool:
    """Whether a request's keys, from `first` on, are those of a load's prompt.

    Either prompt may be the longer one. Chunks that the load cannot check are not loaded.
    """
    prompt = load.prompt
    for index in range(first, len(inbound.keys)):
        if inbound.chunk_end(index) > len(prompt):
            return layout.has_prefixes
        tokens = inbound.tokens_in(index)
        if not tokens:
            # All chunks from here on are the state's.
            keys = prompt.state_keys(inbound.total_tokens, inbound.state_chunks)
            sent = inbound.keys[layout.chunks(inbound.total_tokens) :]
            return sent == keys[: len(sent)]
        if prompt.key(index, tokens, inbound.total_tokens) != inbound.keys[index]:
            return False
    return True


def runs_of(layout: Layout, chunks: list[tuple[int, Chunk]], start: int, total: int) -> list[Run]:
    """Cut these (index, chunk) pairs into runs, by the slices in which they were committed.
    A slice's compressed parts make one run, and its raw ones another."""
    alike: dict[tuple[Slice, bool], list[tuple[str, int, int, int]]] = {}
    for index, chunk in chunks:
        for piece, checksum in chunk.checksums.items():
            parts = alike.setdefault((piece, piece in chunk.compressed), [])
            parts.append((chunk.key, index, chunk.page, checksum))
    tokens = range(start, _end_token(layout, chunks))
    runs = []
    for (piece, is_compressed), parts in alike.items():
        run = cut(layout, piece, piece.target, parts, tokens, total)
        runs.append(run.compressed() if is_compressed else run)
    return runs


def _end_token(layout: Layout, chunks: list[tuple[int, Chunk]]) -> int:
    for index, chunk in reversed(chunks):
        if chunk.tokens:
            return index * layout.chunk_tokens + chunk.tokens
    return 0


def arrived(layout: Layout, ledger: Ledger, prompt: Prompt, start: int) -> Matched:
    """Find the readable chunks of a prompt, from token `start` on."""
    size = layout.chunk_tokens
    if not layout.has_prefixes:
        return _arrived_whole(layout, ledger, prompt, start)
    found = []
    end = start
    for index in range(start // size, len(prompt) // size):
        chunk = ledger.chunks.get(prompt.key(index, size))
        if chunk is None:
            break
        found.append((index, chunk))
        end = (index + 1) * size
    # A short chunk may follow. Only the lengths that the pool holds are tried, the longest first.
    index = end // size
    for key, tokens in prompt.candidates(index, sorted(ledger.lengths, reverse=True)):
        short_end = index * size + tokens
        if short_end > start and key in ledger.chunks:
            return [*found, (index, ledger.chunks[key])], short_end
    return found, end


def _arrived_whole(layout: Layout, ledger: Ledger, prompt: Prompt, start: int) -> Matched:
    """A window or a state serves one length alone. A proxy may have added one token, though."""
    first = start // layout.chunk_tokens
    for total in (len(prompt), len(prompt) - 1):
        if total <= start:
            break
        keys: dict[int, str] = {}
        if layout.chunk_bytes:
            keys.update(enumerate(prompt.keys(first, total, total), first))
        keys.update(enumerate(prompt.state_keys(total, layout.state_chunks), layout.chunks(total)))
        if all(key in ledger.chunks for key in keys.values()):
            return [(index, ledger.chunks[key]) for index, key in keys.items()], total
    return [], start
