"""Small models with random weights, made on the spot so that nothing is downloaded."""

import json

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

VOCABULARY = 8192
WINDOW = 512
_WIDTH = 1024
# The weights are large enough for the logprobs to depend on every token's KV.
_SMALL = {
    "hidden_size": _WIDTH,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "initializer_range": 0.05,
}
_8B = _SMALL | {"hidden_size": 4096, "intermediate_size": 14336}
_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
# The attention and the recurrent states of Qwen3.5-4B and -9B. Every fourth layer has attention.
_QWEN = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
_QWEN |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "mamba_ssm_dtype": "float32"}
_4B = {"hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 32}
_LONG = {"max_position_embeddings": 40960}
SHAPES = {
    "llama": ("Llama", _SMALL),
    "window": (
        "Llama",
        _SMALL
        | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2},
    ),
    "mla": (
        "DeepseekV3",
        _SMALL
        | {"num_attention_heads": 16, "num_key_value_heads": 16, "initializer_range": 0.03}
        | {"first_k_dense_replace": 4, "num_nextn_predict_layers": 0},
    ),
    "eagle": ("Llama", _SMALL | {"num_hidden_layers": 1}),
    "hybrid": ("Qwen3_5", _SMALL | _QWEN | {"initializer_range": 0.03}),
    # This has an 8B model's KV, and a twentieth of its weights.
    "deep": (
        "Llama",
        _SMALL | {"num_hidden_layers": 32, "num_key_value_heads": 8, "initializer_range": 0.03},
    ),
    # These run with dummy weights. Four layers of an 8B model have activations as large as all.
    "wide": ("Llama", _8B),
    "tiny": ("Llama", _SMALL | {"hidden_size": 256, "intermediate_size": 256}),  # for a CPU
    "8b": ("Llama", _8B | _LONG | {"num_hidden_layers": 32}),
    "qwen3.5-4b": ("Qwen3_5", _QWEN | _4B | _LONG),
}


def make_model(folder, shape, seed=0, has_weights=True):
    family, sizes = SHAPES[shape]
    model_class = getattr(transformers, f"{family}ForCausalLM")
    config = model_class.config_class(
        vocab_size=VOCABULARY,
        dtype="bfloat16",
        architectures=[f"{family}ForCausalLM"],
        **{"max_position_embeddings": 32768} | sizes,
    )
    config.save_pretrained(folder)
    vocabulary = {f"t{i}": i for i in range(VOCABULARY)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "t0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    if not has_weights:
        return folder
    torch.manual_seed(seed)
    model = model_class(config).bfloat16()
    weights = model.state_dict()
    if shape == "eagle":  # no head and no norms at its ends, and a projection of two inputs
        weights = model.model.state_dict()
        del weights["norm.weight"], weights["layers.0.input_layernorm.weight"]
        weights["fc.weight"] = (torch.randn(_WIDTH, 2 * _WIDTH) * 0.05).bfloat16()
    save_file(weights, folder / "model.safetensors")
    return folder


def make_adapter(folder, seed=0, rank=8):
    """A LoRA adapter for the model "llama", on the projections that make its KV."""
    folder.mkdir(exist_ok=True)
    modules, random = ["k_proj", "v_proj"], torch.Generator().manual_seed(seed)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{half}.weight": (
            torch.randn(shape, generator=random) * 0.1
        ).bfloat16()
        for layer in range(_SMALL["num_hidden_layers"])
        for module in modules
        for half, shape in [("A", (rank, _WIDTH)), ("B", (_WIDTH // 2, rank))]
    }
    save_file(weights, folder / "adapter_model.safetensors")
    return folder
