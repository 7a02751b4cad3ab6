"""Lets LMCache's own connector run under vLLM's CPU build, in each process with this on its path.

The CPU's worker cannot start beside the real numba, LMCache has no copies of its own for a CPU, and
the CPU's blocks are not as their shape says.
"""

import importlib.abc
import importlib.util
import sys
import types


def plain_layers(kv_caches):
    """In float32 a block has each head's keys by dimension, and then its values by token."""
    views = []
    for layer in kv_caches.values():
        blocks, heads, size, _ = layer.shape
        views.append(layer.view(blocks, heads, 2, -1, size)[:, :, 0].transpose(2, 3))
        views.append(layer.view(blocks, heads, 2, size, -1)[:, :, 1])
    return views


STAND_INS = {
    "lmcache.inprocess.v1.gpu_connector": {"CreateGPUConnector": lambda *_, **__: None},
    "pdtransfer.integrations.lmcache.under_vllm": {"plain_layers": plain_layers},
}


class Replacer(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if not (stand_ins := STAND_INS.pop(name, None)):
            return None
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_replace(module):
            execute(module)
            vars(module).update(stand_ins)

        spec.loader.exec_module = execute_and_replace
        return spec


sys.meta_path.insert(0, Replacer())
sys.modules["numba"] = types.ModuleType("numba")
sys.modules["numba"].__spec__ = importlib.machinery.ModuleSpec("numba", None)
sys.modules["numba"].njit = lambda function=None, **_: (
    function if callable(function) else lambda f: f
)
