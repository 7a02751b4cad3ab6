"""vLLM's KV cache groups, as far as their block tables go."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from pdtransfer.integrations.vllm import compat

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

NULL_BLOCK = 0  # in a table, in the place of a block that vLLM has freed or never allocated


class Group(NamedTuple):
    block_tokens: int  # that one id of its table stands for
    window: int | None
    is_state: bool
    context_ranks: int  # that take turns at its tokens, under decode context parallelism

    def blocks_of(self, ids: list[int], first: int, end: int) -> list[int]:
        """Those of tokens `first` to `end`, or the one that has the state after `end` tokens."""
        first = end - 1 if self.is_state else first
        return ids[first // self.block_tokens : -(-end // self.block_tokens)] if end else []


def groups_of(vllm: VllmConfig, cache: KVCacheConfig) -> list[Group]:
    groups = []
    for group in cache.kv_cache_groups:
        ranks = compat.context_ranks(vllm, group)
        shape = compat.block_size(group) * ranks, compat.window(group), compat.is_state(group)
        groups.append(Group(*shape, ranks))
    return groups


def for_workers(
    groups: list[Group], blocks: tuple[list[int], ...], end: int
) -> tuple[list[int], ...]:
    """The tables of a request's first `end` tokens. A state's is cut down to its one block."""
    return tuple(
        (group.blocks_of(ids, 0, end) or [NULL_BLOCK]) if group.is_state else ids
        for group, ids in zip(groups, blocks, strict=True)
    )
