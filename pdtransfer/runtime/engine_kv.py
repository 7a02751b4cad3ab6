"""The engine's KV cache as a sender or a receiver sees it, and checks on what the engine passes."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from pdtransfer.config import PDConfig
from pdtransfer.errors import UsageError
from pdtransfer.memory.paged import PagedKV
from pdtransfer.model.fingerprint import checked
from pdtransfer.model.keys import Tokens
from pdtransfer.model.layout import KVGroup, Layout, Ranks, ceil_div

# Block ids are a sequence of ints, an array or a tensor, or one of those for each PagedKV.
BlockIds = Any
# A table is our own copy of one PagedKV's block ids.
Table: TypeAlias = "array[int]"

# From cold processor caches, one call of numpy costs as much as a loop over so many.
_FEW_IDS = 1024


class EngineKV:
    def __init__(
        self,
        config: PDConfig,
        kv: PagedKV | Sequence[PagedKV],
        model: str,
        ranks: Ranks | None,
        total_layers: int | None,
        fingerprint: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(config, PDConfig):
            raise UsageError("config must be a PDConfig, such as PDConfig.load('file.yaml')")
        self._single = isinstance(kv, PagedKV)
        self.groups = list(kv) if isinstance(kv, Sequence) else [kv]
        if not self.groups or not all(isinstance(group, PagedKV) for group in self.groups):
            raise UsageError("kv must be a PagedKV, or a list of them: PagedKV(layers, dims=...)")
        self.device: torch.device = self.groups[0].device
        if any(group.device != self.device for group in self.groups):
            raise UsageError("all of a rank's KV must be on one device")
        if not isinstance(model, str) or not 0 < len(model) <= 1024:
            raise UsageError(f"model must be a name of at most 1,024 characters, not {model!r:.80}")
        ranks = ranks or Ranks()
        groups = tuple(_describe(group, ranks) for group in self.groups)
        self.layout = Layout(
            model=model,
            chunk_tokens=config.chunk_size,
            groups=groups,
            ranks=ranks,
            total_layers=total_layers,
            fingerprint=checked(fingerprint),
        )

    def tables(self, block_ids: BlockIds, start: int, end: int, total: int | None) -> list[Table]:
        """Return a private, checked copy of each group's block ids, for tokens `start` to `end`.

        `total` places the sliding windows. Where it is not known yet, their ids are checked
        only at the launch.
        """
        given = [block_ids] if self._single else block_ids
        if len(given) != len(self.groups):
            raise UsageError(
                f"block_ids must hold a list for each of the {len(self.groups)} PagedKV"
            )
        tables = []
        for kv, group, ids in zip(self.groups, self.layout.groups, given, strict=True):
            table = _int32(ids)
            if group.state:
                table = _for_each_layer(table, kv)
                used = table
            else:
                needed = ceil_div(end, group.block_tokens)
                if len(table) < needed:
                    raise UsageError(
                        f"{end} tokens need {needed} blocks of {group.block_tokens}, "
                        f"but block_ids has {len(table)}"
                    )
                first = max(start, group.first_token(end if total is None else total))
                used = table[first // group.block_tokens : needed]
            if used:
                _check_range(used, kv.num_blocks)
            tables.append(table)
        return tables


def snapshot(tokens: Tokens, first: int = 0) -> Tokens:
    """Copy tokens[first:], so that the caller cannot change them. Hashing is left for later."""
    if isinstance(tokens, (list, tuple, range, array)):
        return tokens[first:]
    if isinstance(tokens, torch.Tensor):
        tokens = tokens.cpu().numpy()
    if isinstance(tokens, np.ndarray) and tokens.ndim == 1:
        return tokens[first:].copy()
    if isinstance(tokens, Sequence) and not isinstance(tokens, (str, bytes)):
        return list(tokens[first:])
    raise UsageError(f"tokens must be a flat sequence of token ids, not {type(tokens).__name__}")


def _for_each_layer(ids: Table, kv: PagedKV) -> Table:
    if len(ids) not in (1, len(kv.layers)):
        raise UsageError(
            f"the state {kv.state!r} lies in one block: give its id in a list, or one id for each "
            f"of its {len(kv.layers)} layers, not {len(ids)} ids"
        )
    return ids * (len(kv.layers) // len(ids))


def _check_range(ids: Table, num_blocks: int) -> None:
    # A negative id is the largest when all are read as unsigned, so one pass checks both ends.
    if len(ids) <= _FEW_IDS:
        largest = max(array("I", ids.tobytes()))
    else:
        largest = int(np.frombuffer(ids, np.uint32).max())
    if largest >= num_blocks:
        signed = largest - (1 << 32) if largest >= 1 << 31 else largest
        raise UsageError(f"block id {signed} is outside this cache's {num_blocks} blocks")


def _int32(ids: BlockIds) -> array[int]:
    try:
        if isinstance(ids, (list, tuple, range)):
            return array("i", struct.pack(f"{len(ids)}i", *ids))
        given = np.asarray(ids.cpu() if isinstance(ids, torch.Tensor) else ids)
        table = given.astype(np.int32)
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise TypeError(f"got {given.dtype} of shape {given.shape}")
        if given.dtype != table.dtype and (table != given).any():
            raise TypeError("one is far out of range")
    except (struct.error, TypeError, ValueError) as error:
        raise UsageError(f"block_ids must be a flat sequence of block ids: {error}") from None
    return array("i", table.tobytes())


def _describe(kv: PagedKV, ranks: Ranks) -> KVGroup:
    # A cache with no head axis is MLA's, of which every rank holds a copy.
    on_all_ranks = kv.heads * ranks.tp_size if kv.has_heads else 1
    return KVGroup(
        layer_ids=kv.layer_ids,
        heads=kv.heads,
        total_heads=kv.total_heads or on_all_ranks,
        cell_bytes=kv.cell_bytes,
        dtype=kv.dtype_name,
        block_size=kv.block_size,
        window=kv.window,
        opaque=kv.opaque,
        state=kv.state,
        tokens_per_entry=kv.tokens_per_entry,
    )
