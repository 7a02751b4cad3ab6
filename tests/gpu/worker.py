"""vLLM's GPU worker, watched."""

import torch
from vllm.v1.worker.gpu_worker import Worker

from pdtransfer.integrations.vllm import compat
from tests.vllm.trainer import Trainer
from tests.vllm.watching import LAYERS, STATES, Watching


class WatchedWorker(Watching, Trainer, Worker):
    def engine_facts(self):
        config, (free, total) = self.vllm_config, torch.cuda.mem_get_info()
        return {
            "runner": type(self.model_runner).__module__,
            "async": config.scheduler_config.async_scheduling,
            "graphs": config.compilation_config.cudagraph_mode.name,
            "windows": sorted({compat.window(group) or 0 for _, _, group in LAYERS.values()}),
            "layers": len(LAYERS),
            "states": len(STATES),
            "block": max(compat.block_size(group) for _, _, group in LAYERS.values()),
            "used": 1 - free / total,
        }
