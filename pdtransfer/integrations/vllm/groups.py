"""vLLM's KV cache groups, as far as their block tables go."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pdtransfer.engine.orders import Blocks
from pdtransfer.integrations.vllm import compat

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

# This id stands in a table for a block that vLLM has freed, or never allocated.
NULL_BLOCK = 0


class Group(NamedTuple):
    # One id of the group's table stands for so many tokens.
    block_tokens: int
    window: int | None
    is_state: bool
    # Under decode context parallelism, so many ranks take turns at the group's tokens.
    context_ranks: int

    def blocks_of(self, ids: list[int], first: int, end: int) -> list[int]:
        """Return the blocks of tokens `first` to `end`, or the one with the state after `end`."""
        if not end:
            return []
        if self.is_state:
            first = end - 1
        return ids[first // self.block_tokens : -(-end // self.block_tokens)]

    def count_blocks(self, tokens: int) -> int:
        """Count the blocks that a prompt of so many tokens keeps after its prefill."""
        if self.is_state:
            return 1
        return -(-min(tokens, self.window or tokens) // self.block_tokens)


def groups_of(vllm: VllmConfig, cache: KVCacheConfig) -> list[Group]:
    groups = []
    for theirs in cache.kv_cache_groups:
        ranks = compat.context_ranks(vllm, theirs)
        group = Group(
            block_tokens=compat.block_size(theirs) * ranks,
            window=compat.window(theirs),
            is_state=compat.is_state(theirs),
            context_ranks=ranks,
        )
        groups.append(group)
    return groups


def for_workers(groups: list[Group], blocks: Blocks, end: int) -> Blocks:
    """Return the tables of a request's first `end` tokens. A state's is cut to its one block."""
    tables = []
    for group, ids in zip(groups, blocks, strict=True):
        if group.is_state:
            tables.append(group.blocks_of(ids, 0, end) or [NULL_BLOCK])
        else:
            tables.append(ids)
    return tuple(tables)
