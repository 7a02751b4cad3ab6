"""What makes one of vLLM's workers note the KV and the states that each prompt ended up with.

It reads vLLM's own block tables and tensors with plain indexing, so it shares nothing with the
code under test. It never waits for the GPU during a step, so it hides no race either.

A request's id can ask for more: "unwatched", "corrupt" to ruin a loaded block, or "overshoot" to
load the state that the worker has noted for one token more.
"""

from dataclasses import dataclass

import torch

from pdtransfer.integrations.vllm import compat
from pdtransfer.integrations.vllm.connector import PDTransferConnector

_register = PDTransferConnector.register_kv_caches
LAYERS, STATES = {}, {}  # by name: its tensor, its group's number, and the group


def _note_layers(connector, tensors):
    for number, group in enumerate(connector._kv_cache_config.kv_cache_groups):
        kind = STATES if compat.is_state(group) else LAYERS
        kind.update({name: (tensors[name], number, group) for name in group.layer_names})
    _register(connector, tensors)


PDTransferConnector.register_kv_caches = _note_layers


@dataclass
class _Prompt:
    length: int
    taken: int  # tokens whose KV it did not compute
    computed: int
    tables: list


class Watching:
    # Where a new token changes other tokens' bytes in its block, a load is summed before any.
    sums_loads_at_once = False

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._prompts, self._sums, self._states, self._last_state = {}, {}, {}, {}

    def execute_model(self, step):
        self._sum_prefills()
        for new in step.scheduled_new_reqs:
            watched = new.req_id.startswith("cmpl-") and "unwatched" not in new.req_id
            if watched and new.req_id not in self._sums:
                counts = len(new.prompt_token_ids), *[new.num_computed_tokens] * 2
                self._begin(new.req_id, _Prompt(*counts, [list(x) for x in new.block_ids]))
        cached = step.scheduled_cached_reqs
        for name, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            if name in getattr(cached, "resumed_req_ids", ()):  # the V1 runner's way
                self._prompts.pop(name, None)
            elif blocks and name in self._prompts:
                for table, more in zip(self._prompts[name].tables, blocks, strict=True):
                    table += more
        for name, count in step.num_scheduled_tokens.items():
            if name in self._prompts:
                self._prompts[name].computed += count
        return super().execute_model(step)

    def prompt_kv(self, request_id, tokens=None):
        """How many tokens a request took from elsewhere, and a checksum for each layer: of its
        first `tokens`, or of all but the last, which a decoder computes for itself."""
        self._sum_prefills()
        name = next(name for name in self._sums if name.startswith(f"cmpl-{request_id}-"))
        taken, length, sums = self._sums[name]
        end = int(tokens or length - 1)
        sums = {x: row[: len(row) - (length - end)] for x, row in sums.items()}
        if end == length:  # A decoder that has all tokens needs one fewer at a window's start.
            sums = {x: row[-(compat.window(LAYERS[x][2]) or end) :] for x, row in sums.items()}
        sums |= self._states[name][end] if STATES else {}
        return {"taken": taken, "layers": {x: hash(tuple(y.tolist())) for x, y in sums.items()}}

    def _begin(self, name, prompt):
        self._prompts[name], self._states[name] = prompt, {}
        if "corrupt" in name:
            tensor, number, _ = LAYERS[min(LAYERS)]
            first, second = prompt.tables[number][:2]
            tensor[first] = tensor[second]
        if "overshoot" in name:
            for layer, state in _states(prompt, prompt.taken).items():
                state.copy_(self._last_state[layer])
        if prompt.taken:
            self._sum_state(name, prompt.taken)
        if prompt.taken and self.sums_loads_at_once:
            self._sum_tokens(name, prompt.taken)

    def _sum_prefills(self):
        """On the stream, this follows the last step and comes before any reuse of its blocks."""
        for name, prompt in list(self._prompts.items()):
            if prompt.computed > prompt.taken:
                self._sum_state(name, prompt.computed)
            if prompt.computed >= prompt.length:
                if name not in self._sums:
                    self._sum_tokens(name, prompt.length)
                self._last_state = {x: y.clone() for x, y in _states(prompt, prompt.length).items()}
                del self._prompts[name]

    def _sum_tokens(self, name, end):
        prompt = self._prompts[name]
        sums = {x: _token_sums(*layer, prompt, end) for x, layer in LAYERS.items()}
        self._sums[name] = prompt.taken, end, sums

    def _sum_state(self, name, end):
        """Also the one at the last block's end, which a step may write on its way."""
        size = next((compat.block_size(group) for _, _, group in STATES.values()), 1)
        for tokens in {end, end // size * size} - {0, *self._states[name]}:
            states = _states(self._prompts[name], tokens)
            self._states[name][tokens] = {x: _row_sums(y[0]) for x, y in states.items()}


def _states(prompt, tokens):
    return {
        name: tensor.view(torch.uint8)[prompt.tables[number][(tokens - 1) // compat.block_size(x)]]
        for name, (tensor, number, x) in STATES.items()
    }


def _token_sums(tensor, number, group, prompt, end):
    size = compat.block_size(group)
    position = torch.arange(max(end - 1 - (compat.window(group) or end), 0), end)
    slots = torch.tensor(prompt.tables[number])[position // size] * size + position % size
    slots = slots.pin_memory().to(tensor.device, non_blocking=True) if tensor.is_cuda else slots
    cells = tensor.view(torch.uint8)[slots // tensor.shape[2], :, slots % tensor.shape[2]]
    return _row_sums(cells.flatten(1))


def _row_sums(rows):
    odd = torch.arange(rows.shape[1], device=rows.device) * 2 + 1
    return (rows * odd * odd).sum(1)
