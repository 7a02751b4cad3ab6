"""Checkpoints and adapters, as tests change them."""

import json

import torch
from safetensors.torch import load_file, save_file
from vllm.lora.request import LoRARequest


def edit(folder, name="model.layers.2.input_layernorm.weight"):
    """Change one number of a checkpoint."""
    tensors = load_file(folder / "model.safetensors")
    tensors[name].view(-1)[5] += 1
    save_file(tensors, folder / "model.safetensors")
    return folder


def adapter(folder, content, number=1, **config):
    """Write an adapter, and return the fields of a request for it."""
    (folder / "adapter_backups").mkdir(parents=True, exist_ok=True)
    save_file({"lora_A": torch.full((8,), content)}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8} | config))
    return {"lora_request": LoRARequest("policy", number, str(folder))}


def make_adapter(folder):
    """Write an adapter that a real server can load onto the tiny model."""
    folder.mkdir()
    config = '{"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}'
    (folder / "adapter_config.json").write_text(config)
    name = "base_model.model.model.layers.1.self_attn.v_proj.lora_{}.weight"
    halves = {name.format("A"): torch.randn(8, 128), name.format("B"): torch.randn(128, 8)}
    save_file(halves, folder / "adapter_model.safetensors")
    return folder
