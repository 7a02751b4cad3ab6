"""Real text, and a real model's KV for it. Random numbers say nothing about compression."""

from __future__ import annotations

import functools
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS = 1024


@functools.cache
def text_ids(model: str) -> list[int]:
    """Python's language reference, which every Python has."""
    text = "\n".join(dict.fromkeys(topics.values()))
    return AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids


def real_kv(model: str) -> torch.Tensor:
    """bfloat16 [layer, head, token, K then V], for a passage from the middle of that text."""
    ids = text_ids(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).base_model
    with torch.no_grad():
        prompt = torch.tensor([ids[len(ids) // 2 :][:TOKENS]])
        layers = network(prompt, use_cache=True).past_key_values.layers
    return torch.stack([torch.cat([x.keys[0], x.values[0]], -1) for x in layers]).bfloat16()
