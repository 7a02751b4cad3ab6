"""A Hugging Face model whose KV lives in shuffled blocks, as a serving engine's does."""

from __future__ import annotations

import inspect
import random
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from pdtransfer.errors import ConfigError
from pdtransfer.memory.paged import PagedKV

BLOCK_TOKENS = 16
_KV_BYTES = 512 << 20
_KV_TOKENS = (4096, 32768)  # The least and the most, whatever that comes to in bytes.


class PagedModel:
    """The model runs greedily in float32, where a loaded and a computed prefix answer alike."""

    def __init__(self, name: str, device: str) -> None:
        self.device = _device(device)
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(name)
            model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"--model: cannot load {name}; give the name of a causal language model on "
                f"Hugging Face, or a folder with one ({str(error).strip().splitlines()[0]})"
            ) from None
        self._model = model.to(self.device).eval()
        # transformers renamed this argument within version 5.
        renamed = "cache" in inspect.signature(model.forward).parameters
        self._cache_argument = "cache" if renamed else "past_key_values"
        ends = model.generation_config.eos_token_id
        self.end_tokens = {*(ends if isinstance(ends, list) else [ends])} - {None}

        heads, dim, layers = self._kv_shape(name)
        tokens = _KV_BYTES // (layers * 2 * heads * dim * 4)
        blocks = min(max(tokens, _KV_TOKENS[0]), _KV_TOKENS[1]) // BLOCK_TOKENS
        self._kv = torch.empty(layers, 2, blocks, BLOCK_TOKENS, heads, dim, device=self.device)
        self.kv = PagedKV(list(self._kv), dims="kv block token head dim")
        self.free_blocks = random.sample(range(blocks), blocks)
        positions = getattr(model.config, "max_position_embeddings", None)
        self.max_tokens: int = min(positions or tokens, blocks * BLOCK_TOKENS)
        self.vocabulary: int = model.get_input_embeddings().num_embeddings

    def _kv_shape(self, name: str) -> tuple[int, int, int]:
        cache: Any = DynamicCache()
        try:
            self._forward([0], cache)
            shapes = {t.shape for layer in cache.layers for t in (layer.keys, layer.values)}
            ((_, heads, _, dim),) = shapes
        except (AttributeError, IndexError, TypeError, ValueError):
            raise ConfigError(
                f"--model: the demo needs K and V of one shape in every layer, and {name} has "
                "not; choose another model"
            ) from None
        return heads, dim, len(cache.layers)

    @torch.no_grad()
    def _forward(self, tokens: Sequence[int], cache: Any) -> torch.Tensor:
        ids = torch.tensor([tokens], device=self.device)
        output = self._model(ids, use_cache=True, logits_to_keep=1, **{self._cache_argument: cache})
        return output.logits[0, -1]

    def poison(self, blocks: Sequence[int]) -> None:
        """Spoil blocks, so that KV left by an earlier request cannot pass for a transfer."""
        self._kv[:, :, list(blocks)] = torch.nan
        self._synchronize()

    def step(self, tokens: Sequence[int], start: int, blocks: Sequence[int]) -> torch.Tensor:
        """Compute `tokens[start:]` over the KV in `blocks`, and return the next token's logits."""
        positions = torch.arange(len(tokens), device=self.device)
        table = torch.tensor(blocks, device=self.device)
        slots = table[positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
        layers = self._kv.flatten(2, 3)  # Its dimensions are layer, kv, slot, head and dim.
        cache: Any = DynamicCache()
        if start:
            for index, layer in enumerate(layers):
                keys, values = layer.index_select(1, slots[:start]).transpose(1, 2)
                cache.update(keys[None], values[None], index)
        logits = self._forward(tokens[start:], cache)
        for layer, computed in zip(layers, cache.layers, strict=True):
            new = torch.cat([computed.keys[:, :, start:], computed.values[:, :, start:]])
            layer.index_copy_(1, slots[start:], new.transpose(1, 2))
        self._synchronize()
        return logits

    def likeliest(self, logits: torch.Tensor, count: int) -> dict[str, float]:
        """Return so many of the likeliest tokens, each with its logprob."""
        top = logits.log_softmax(0).topk(count)
        names = self.tokenizer.convert_ids_to_tokens(top.indices.tolist())
        return dict(zip(names, top.values.tolist(), strict=True))

    def reference(self, prompt: Sequence[int], max_tokens: int) -> list[int]:
        """Return the answer from transformers' own cache, with no blocks and no transfer."""
        cache = DynamicCache()
        answer = [int(self._forward(prompt, cache).argmax())]
        while len(answer) < max_tokens and answer[-1] not in self.end_tokens:
            answer.append(int(self._forward(answer[-1:], cache).argmax()))
        return answer

    def _synchronize(self) -> None:
        # A step's time is then real, and its blocks may go to another stream's load.
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


def _device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    kind, _, index = name.partition(":")
    if kind != "cuda" or int(index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"--device: this torch sees no {name}; use --device cpu")
    return torch.device(kind, int(index or 0))
