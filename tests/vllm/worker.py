"""vLLM's CPU worker, watched."""

from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.vllm.watching import Watching

# With prefix caching it asks for a state from the middle of a step, which the CPU cannot write.
del MambaMixer2.get_kv_cache_spec


class WatchedWorker(Watching, CPUWorker):
    sums_loads_at_once = True
