"""Announces the cache's chunks among vLLM's KV events, by which routers find a prompt's prefix."""

from __future__ import annotations

import functools
import logging
from array import array
from typing import TYPE_CHECKING, Any

from msgspec import structs
from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored

from pdtransfer.cache.format.messages import Tier
from pdtransfer.engine.scheduler.cache_link import CacheLink
from pdtransfer.engine.scheduler.whereabouts import Move, Whereabouts
from pdtransfer.integrations.vllm import seams
from pdtransfer.integrations.vllm.compat import token_ids
from pdtransfer.integrations.vllm.groups import Group
from pdtransfer.model.keys import KeyExtras

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import Request

log = logging.getLogger("pdtransfer.vllm")

_MEDIA = {Tier.RAM: MEDIUM_CPU, Tier.DISK: MEDIUM_STORAGE}
# Dynamo ignores blocks that are not local.
_LOCALITY = "LOCAL"
# An event's lists of these names have an item for each block.
_BY_BLOCK = "block_hashes", "extra_keys", "lookahead_token_ids"


class Announcer:
    def __init__(
        self, manager: KVCacheManager, link: CacheLink, *, group: int, block_tokens: int
    ) -> None:
        """Routers go by the blocks of one KV cache `group`, which has full attention."""
        self._manager = manager
        self._link = link
        self._group = group
        self._block_tokens = block_tokens
        self.whereabouts: Whereabouts[BlockStored] = Whereabouts(link.tiers_of)

    def follow(self, request: Request, extras: KeyExtras | None, chunk_tokens: int) -> None:
        """Only a request knows vLLM's hashes of its chunks, so they are noted as it ends."""
        # The last token has no KV, and vLLM may not have hashed the blocks just before it.
        hashed = len(request.block_hashes) * self._manager.block_pool.hash_block_size
        end = min(request.num_computed_tokens, request.num_tokens, hashed)
        end -= end % chunk_tokens

        @functools.cache
        def whole() -> BlockStored:
            blocks = end // self._block_tokens
            return seams.event_of(self._manager, request, blocks, self._block_tokens, self._group)

        size = chunk_tokens // self._block_tokens
        keys = self._link.keys_of(token_ids(request, end), extras)
        self.whereabouts.follow(keys, lambda chunk: _cut(whole(), chunk * size, (chunk + 1) * size))

    def take_events(self) -> list[BlockStored | BlockRemoved]:
        return [_event_for(move) for move in self.whereabouts.take_moves()]


def announcer_for(
    manager: KVCacheManager, link: CacheLink, groups: list[Group]
) -> Announcer | None:
    """Return None unless the engine publishes KV events, and ours can be among them."""
    if not manager.block_pool.enable_kv_cache_events:
        return None
    full = [n for n, group in enumerate(groups) if not (group.window or group.is_state)]
    if full and seams.can_describe_blocks(manager):
        return Announcer(manager, link, group=full[0], block_tokens=groups[full[0]].block_tokens)
    cause = "this vLLM describes blocks in a new way" if full else "no layer has full attention"
    log.warning("the cache's chunks are not among the KV events, since %s", cause)
    return None


def _cut(whole: BlockStored, first: int, end: int) -> BlockStored:
    """Return the event for some of the blocks. Its tokens are an array, which takes less memory."""
    lists: dict[str, Any] = {name: getattr(whole, name, None) for name in _BY_BLOCK}
    return structs.replace(
        whole,
        parent_block_hash=whole.block_hashes[first - 1] if first else None,
        token_ids=array("i", whole.token_ids[first * whole.block_size : end * whole.block_size]),
        locality=_LOCALITY,
        **{name: items[first:end] for name, items in lists.items() if items is not None},
    )


def _event_for(move: Move) -> BlockStored | BlockRemoved:
    blocks: Any = move.about
    medium = _MEDIA[move.tier]
    if move.is_stored:
        return structs.replace(blocks, token_ids=blocks.token_ids.tolist(), medium=medium)
    return BlockRemoved(
        block_hashes=blocks.block_hashes,
        medium=medium,
        group_idx=blocks.group_idx,
        locality=_LOCALITY,
    )
