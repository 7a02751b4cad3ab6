"""Namespaces. What one rank stores is kept apart from all that differs in model, dtype or shape."""

from __future__ import annotations

import functools
from hashlib import sha256

import msgspec

from pdtransfer.cache.messages import ALIGNMENT, MAX_KEYS
from pdtransfer.errors import ConfigError
from pdtransfer.model import sharding
from pdtransfer.model.keys import KEY_BYTES, KeySpace, Prompt
from pdtransfer.model.layout import Layout

# A chunk is always stored as this many layer groups, so that engines with and without
# use_layerwise share it. Like everything in this file, it is part of the SSD format.
LAYER_GROUPS = 4


def shard_id(layout: Layout) -> str:
    """Ranks that hold the same bytes, as under MLA, get the same id, and store them once."""
    if layout.windows:
        raise ConfigError(
            "the cache cannot keep sliding-window layers, whose blocks the engine frees early: "
            "turn the cache off, or start vLLM with --disable-hybrid-kv-cache-manager"
        )
    ranks = layout.ranks
    groups = [
        [
            list(group.layer_ids),
            group.first_head(ranks.tp_rank, ranks.tp_size),
            group.heads,
            group.total_heads,
            group.cell_bytes,
            group.dtype,
            group.block_size if group.opaque else 0,
        ]
        for group in layout.groups
    ]
    described = ["pdtransfer-shard-1", layout.model, layout.chunk_tokens, groups]
    return sha256(msgspec.msgpack.encode(described)).hexdigest()[:32]


@functools.lru_cache(maxsize=64)
def namespace(layout: Layout, model: str | None = None) -> tuple[str, KeySpace]:
    """A rank's shard and its keys, under its model's own name or under another."""
    named = msgspec.structs.replace(layout, model=model or layout.model)
    return shard_id(named), KeySpace(named)


def keys_of(prompt: Prompt) -> bytes:
    """Those of its whole chunks, as many as a message takes."""
    return prompt.packed_keys()[: MAX_KEYS * KEY_BYTES]


def page_bytes(layout: Layout) -> int:
    return -(-layout.chunk_bytes // ALIGNMENT) * ALIGNMENT


def slices(layout: Layout) -> tuple[sharding.Slice, ...]:
    return sharding.plan(layout, layout, min(LAYER_GROUPS, len(layout.layer_ids))).slices
