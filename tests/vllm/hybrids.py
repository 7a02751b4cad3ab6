"""Tiny models with recurrent layers. Their weights are random, and large enough for the logprobs
to depend on the state."""

import shutil

import torch
import transformers

_COMMON = {"vocab_size": 49152, "hidden_size": 128, "intermediate_size": 128}
_COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 4}
_COMMON |= {"initializer_range": 0.1, "max_position_embeddings": 1024}
_GRANITE = {"layer_types": ["mamba", "mamba", "attention", "mamba"], "num_local_experts": 0}
_GRANITE |= {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 32, "mamba_n_groups": 1}
_GRANITE |= {"position_embedding_type": "nope", "shared_intermediate_size": 128}
_QWEN = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 64}
_QWEN |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
_QWEN |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN |= {"shared_expert_intermediate_size": 64}
_NEMOTRON = {"hybrid_override_pattern": "M-M*M-", "num_hidden_layers": 6, "head_dim": 32}
_NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 32, "n_groups": 2}
_LFM2 = {"layer_types": ["conv", "conv", "full_attention", "conv"]}
_LFM2 |= {"conv_dim": 128, "block_dim": 128}
MODELS = {
    "granite": ("GraniteMoeHybrid", _GRANITE),
    "nemotron": ("NemotronH", _NEMOTRON),
    "qwen": ("Qwen3Next", _QWEN),
    "lfm2": ("Lfm2", _LFM2),
}


def make_hybrid(name, folder, tokenizer):
    family, sizes = MODELS[name]
    config = getattr(transformers, f"{family}Config")(**_COMMON | sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / file, folder)
    return folder
