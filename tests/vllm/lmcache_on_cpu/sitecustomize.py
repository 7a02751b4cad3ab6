"""Lets LMCache's own connector run under vLLM's CPU build, in each process with this on its path.

The CPU's worker cannot start beside the real numba, and LMCache copies only to and from a GPU.
"""

import importlib.abc
import importlib.util
import sys
import types

COPIERS = "lmcache.inprocess.v1.gpu_connector"


class Copier:
    """In float32 a block has each head's keys by dimension, and then its values by token."""

    def __init__(self, config, metadata, *_, **__):
        self._metadata = metadata

    def get_shape(self, tokens):
        return self._metadata.get_shapes(tokens)[0]

    def batched_from_gpu(self, chunks, starts, ends, **engine):
        for paged, slots, staged in self._places(chunks, starts, ends, engine):
            staged.copy_(paged[slots])

    def batched_to_gpu(self, chunks, starts, ends, **engine):
        with sys.modules["torch"].inference_mode():
            for paged, slots, staged in self._places(chunks, starts, ends, engine):
                paged[slots] = staged

    def _places(self, chunks, starts, ends, engine):
        layers = engine["kvcaches"]
        blocks, heads, size, _ = layers[0].shape
        for chunk, start, end in zip(chunks, starts, ends, strict=True):
            slots = engine["slot_mapping"][start:end]
            slots = slots // size, slots % size
            by_layer = chunk.tensor.view(len(layers), 2, end - start, heads, -1)
            for layer, staged in zip(layers, by_layer, strict=True):
                keys = layer.view(blocks, heads, 2, -1, size)[:, :, 0]
                values = layer.view(blocks, heads, 2, size, -1)[:, :, 1]
                yield keys.permute(0, 3, 1, 2), slots, staged[0]
                yield values.permute(0, 2, 1, 3), slots, staged[1]


class Replacer(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != COPIERS:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_replace(module):
            execute(module)
            module.CreateGPUConnector = Copier

        spec.loader.exec_module = execute_and_replace
        return spec


sys.meta_path.insert(0, Replacer())
sys.modules["numba"] = types.ModuleType("numba")
sys.modules["numba"].__spec__ = importlib.machinery.ModuleSpec("numba", None)
sys.modules["numba"].njit = lambda function=None, **_: (
    function if callable(function) else lambda f: f
)
