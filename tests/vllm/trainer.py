"""A worker extension, by which a test changes a real engine's weights as a trainer would."""

from pathlib import Path

from safetensors.torch import load_file


class Trainer:
    def shift_norm(self, amount):
        """Write to a parameter, which vLLM never hears of."""
        parameters = self.get_model().named_parameters()
        weight = next(x for name, x in parameters if name.endswith("input_layernorm.weight"))
        weight.data += float(amount)

    def push(self, folder, factor):
        """Load tensors from an iterator, of which one is scaled that the CPU's kernels pack."""
        tensors = load_file(Path(folder, "model.safetensors"))
        tensors["model.layers.1.self_attn.v_proj.weight"] *= float(factor)
        self.reload_weights(weights_iterator=iter(tensors.items()))
