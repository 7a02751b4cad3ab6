"""Recurrent layers for the rig. Each knows its whole state, and cuts a rank's page out of that."""

from math import prod
from types import SimpleNamespace
from typing import NamedTuple

import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from tests.vllm import versions

INPUTS = 3  # that a convolution keeps
ALIGNMENT = 256 if versions.ALIGNS_STATES else 1


class Recurrent(NamedTuple):
    base: str  # the name of vLLM's class
    projections: tuple  # of its convolution: the heads of each, and a head's channels
    ssm: tuple = ()
    tp: int = 1
    drafts: int = 0

    def module(self):
        groups = self.projections[-1][0] if self.projections else 0
        fields = {"conv_kernel_size": INPUTS + 1, "norm": SimpleNamespace(n_groups=groups)}
        return type(self.base, (), fields)()

    def spec(self, block, page_bytes, caches_prefixes):
        states = self._states([], 0, 0)
        fields = {"shapes": tuple(tuple(x.shape) for x in states), "page_size_padded": page_bytes}
        fields["dtypes"] = tuple(x.dtype for x in states)
        return versions.state(block, caches_prefixes, self.drafts, ALIGNMENT, **fields)

    def write(self, page, *truth):
        for view, state in self._pairs(page, *truth):
            view.copy_(state)

    def holds(self, page, *truth):
        """A draft's rows of the convolution count for nothing."""
        return all(((x == state) | state.isnan()).all() for x, state in self._pairs(page, *truth))

    def _pairs(self, page, tokens, seed, rank):
        offset = 0
        for state in self._states(tokens, seed, rank):
            nbytes = prod(state.shape) * state.element_size()
            yield page.view(-1)[offset : offset + nbytes].view(state.dtype).view(state.shape), state
            offset += -(-nbytes // ALIGNMENT) * ALIGNMENT

    def _states(self, tokens, seed, rank):
        random = torch.Generator().manual_seed(hash((*tokens, seed)) % (1 << 31))

        def share(*shape):
            whole, first = torch.rand(shape, generator=random), rank * shape[0] // self.tp
            return whole[first : first + max(shape[0] // self.tp, 1)]

        states = []
        if self.projections:
            conv = torch.cat([share(*x, INPUTS).flatten(0, 1) for x in self.projections])
            conv = torch.cat([conv, torch.full((len(conv), self.drafts), torch.nan)], 1).bfloat16()
            states.append(conv if is_conv_state_dim_first() else conv.T)
        return [*states, share(*self.ssm)] if self.ssm else states


KINDS = {
    "mamba2": Recurrent("MambaMixer2", ((4, 4), (2, 8), (2, 8)), (4, 4, 8)),
    "mamba2, one group": Recurrent("MambaMixer2", ((4, 4), (1, 8), (1, 8)), (4, 4, 8)),
    "gdn": Recurrent("GatedDeltaNetAttention", ((2, 8), (2, 8), (4, 4)), (4, 4, 8)),
    "kda": Recurrent("GatedDeltaNetAttention", ((2, 8),) * 3, (2, 8, 8)),
    "short conv": Recurrent("ShortConv", ((40, 1),)),
    "mamba1": Recurrent("MambaMixer", ((40, 1),), (40, 4)),
    "lightning": Recurrent("LinearAttention", (), (4, 4, 4)),
}
UNKNOWN = KINDS["gdn"]._replace(base="NextYearsMixer")
