"""vLLM's GPU worker, which also notes the KV that each prompt ended up with.

It reads vLLM's own block tables and tensors with plain indexing, so it shares nothing with the
code under test. It never waits for the GPU during a step, so it hides no race either.
"""

from dataclasses import dataclass

import torch
from vllm.v1.worker.gpu_worker import Worker

from pdtransfer.integrations.vllm import compat
from pdtransfer.integrations.vllm.connector import PDTransferConnector

_register = PDTransferConnector.register_kv_caches
_layers = {}  # by name: its tensor, its group's number, and the group


def _note_layers(connector, tensors):
    for number, group in enumerate(connector._kv_cache_config.kv_cache_groups):
        _layers.update({name: (tensors[name], number, group) for name in group.layer_names})
    _register(connector, tensors)


PDTransferConnector.register_kv_caches = _note_layers


@dataclass
class _Prompt:
    length: int
    taken: int  # tokens whose KV it did not compute
    computed: int
    tables: list


class WatchedWorker(Worker):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._prompts, self._sums = {}, {}

    def execute_model(self, step):
        self._sum_finished_prefills()
        for new in step.scheduled_new_reqs:
            watched = new.req_id.startswith("cmpl-") and "unwatched" not in new.req_id
            if watched and new.req_id not in self._sums:
                counts = len(new.prompt_token_ids), *[new.num_computed_tokens] * 2
                self._prompts[new.req_id] = _Prompt(*counts, [list(x) for x in new.block_ids])
                if "corrupt" in new.req_id:
                    tensor, number, _ = _layers[min(_layers)]
                    first, second = new.block_ids[number][:2]
                    tensor[first] = tensor[second]
        cached = step.scheduled_cached_reqs
        for name, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            if blocks and name in self._prompts:
                for table, more in zip(self._prompts[name].tables, blocks, strict=True):
                    table += more
        for name, count in step.num_scheduled_tokens.items():
            if name in self._prompts:
                self._prompts[name].computed += count
        return super().execute_model(step)

    def prompt_kv(self, request_id, tokens=None):
        """How many tokens a request took from elsewhere, and a checksum for each layer and each
        token but the last, which a decoder computes for itself."""
        self._sum_finished_prefills()
        name = next(name for name in self._sums if name.startswith(f"cmpl-{request_id}-"))
        taken, sums = self._sums[name]
        return {
            "taken": taken,
            "layers": {
                x: hash(tuple(row[: tokens and int(tokens)].tolist())) for x, row in sums.items()
            },
        }

    def engine_facts(self):
        config, (free, total) = self.vllm_config, torch.cuda.mem_get_info()
        return {
            "runner": type(self.model_runner).__module__,
            "async": config.scheduler_config.async_scheduling,
            "graphs": config.compilation_config.cudagraph_mode.name,
            "windows": sorted({compat.window(group) or 0 for _, _, group in _layers.values()}),
            "layers": len(_layers),
            "used": 1 - free / total,
        }

    def _sum_finished_prefills(self):
        """On the stream, this follows the last step and comes before any reuse of its blocks."""
        for name, prompt in list(self._prompts.items()):
            if prompt.computed >= prompt.length:
                del self._prompts[name]
                sums = {x: _token_sums(*layer, prompt) for x, layer in _layers.items()}
                self._sums[name] = prompt.taken, sums


def _token_sums(tensor, number, group, prompt):
    end, size = prompt.length - 1, compat.block_size(group)
    position = torch.arange(max(end - (compat.window(group) or end), 0), end)
    slots = torch.tensor(prompt.tables[number])[position // size] * size + position % size
    slots = slots.pin_memory().to(tensor.device, non_blocking=True)
    cells = tensor.view(torch.uint8)[slots // tensor.shape[2], :, slots % tensor.shape[2]]
    cells = cells.flatten(1)
    odd = torch.arange(cells.shape[1], device=tensor.device) * 2 + 1
    return (cells * odd * odd).sum(1)
