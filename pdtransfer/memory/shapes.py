"""The caches of real models, in engines' layouts. One list feeds the tests and the benchmark."""

from __future__ import annotations

from typing import NamedTuple

import torch

from pdtransfer.memory.paged import PagedKV
from pdtransfer.model.parts import Region

# The order in memory of Layer, Block, Head, token (N) and Channel. In vLLM's six layouts, K and V
# share the channel axis; with a K in the name they have an axis of their own.
VLLM_LAYOUTS = ("LBNHC", "LBHNC", "BLHNC", "BLNHC", "BHLNC", "LHBNC")
KV_APART = "LKBNHC"
_NAMES = {"K": "kv", "B": "block", "H": "head", "N": "token", "C": "dim"}


class Model(NamedTuple):
    name: str
    layers: int
    heads: int
    head_size: int
    parts: int  # K and V, or MLA's one latent
    block_size: int


class Shape(NamedTuple):
    model: Model
    layout: str
    head_range: tuple[int, int] | None = None  # the first, and how many

    @property
    def name(self) -> str:
        name = f"{self.model.name} {self.layout}"
        if self.head_range is None:
            return name
        first, count = self.head_range
        return f"{name} heads {first}:{first + count}"

    @property
    def region(self) -> Region:
        return Region(0, self.model.layers, *(self.head_range or (0, self.model.heads)), 0)

    @property
    def token_bytes(self) -> int:
        """The packed size of one token in bfloat16."""
        model = self.model
        return model.layers * self.region.heads * model.parts * model.head_size * 2

    def allocate(self, blocks: int, device: torch.device) -> tuple[PagedKV, torch.Tensor]:
        """An uninitialised bfloat16 cache, and the int64 memory of which its layers are views."""
        model, apart = self.model, "K" in self.layout
        sizes = {
            "L": model.layers,
            "K": model.parts,
            "B": blocks,
            "H": model.heads,
            "N": model.block_size,
            "C": model.head_size * (1 if apart else model.parts),
        }
        whole = torch.empty([sizes[a] for a in self.layout], dtype=torch.bfloat16, device=device)
        axes = "KBNHC" if apart else "BHNC"
        layers = whole.permute([self.layout.index(axis) for axis in "L" + axes]).unbind()
        return PagedKV(layers, " ".join(map(_NAMES.__getitem__, axes))), whole.view(torch.int64)


LLAMA_8B = Model("8B", layers=32, heads=8, head_size=128, parts=2, block_size=16)
LLAMA_70B_RANK = Model("70B/8", layers=80, heads=1, head_size=128, parts=2, block_size=16)
MLA = Model("MLA", layers=61, heads=1, head_size=576, parts=1, block_size=64)

SHAPES = (
    *(Shape(LLAMA_8B, layout) for layout in (*VLLM_LAYOUTS, KV_APART)),
    *(Shape(LLAMA_70B_RANK, layout) for layout in (*VLLM_LAYOUTS, KV_APART)),
    *(Shape(MLA, layout) for layout in VLLM_LAYOUTS),
    *(
        Shape(LLAMA_8B, layout, heads)
        for layout in ("LBNHC", "LBHNC", KV_APART)
        for heads in ((4, 4), (3, 1))
    ),
)
