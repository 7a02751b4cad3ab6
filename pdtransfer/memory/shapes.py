"""The caches of real models, in engines' layouts. One list feeds the tests and the benchmark."""

from __future__ import annotations

from typing import NamedTuple

import torch

from pdtransfer.memory.paged import PagedKV, PagedState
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
    # The parts are K and V, or MLA's one latent.
    parts: int
    block_size: int


class Shape(NamedTuple):
    model: Model
    layout: str
    # The range is the first head, and the number of heads.
    head_range: tuple[int, int] | None = None

    @property
    def name(self) -> str:
        name = f"{self.model.name} {self.layout}"
        if self.head_range is None:
            return name
        first, count = self.head_range
        return f"{name} heads {first}:{first + count}"

    @property
    def region(self) -> Region:
        first_head, heads = self.head_range or (0, self.model.heads)
        return Region(
            first_layer=0, layers=self.model.layers, first_head=first_head, heads=heads, offset=0
        )

    @property
    def token_bytes(self) -> int:
        """The packed size of one token in bfloat16."""
        model = self.model
        return model.layers * self.region.heads * model.parts * model.head_size * 2

    def allocate(self, blocks: int, device: torch.device) -> tuple[PagedKV, torch.Tensor]:
        """Return an uninitialised bfloat16 cache, and the int64 memory that its layers view."""
        model = self.model
        apart = "K" in self.layout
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


class StateShape(NamedTuple):
    """Gated DeltaNet layers as vLLM keeps them: a convolution's inputs, and then the SSM state."""

    name: str
    layers: int
    key_heads: int
    value_heads: int
    head_size: int = 128
    inputs: int = 3

    def allocate(self, blocks: int, device: torch.device) -> tuple[list[PagedState], torch.Tensor]:
        """Return the state's uninitialised pieces, and the int64 memory that they view."""
        size = self.head_size
        heads = [self.key_heads, self.key_heads, self.value_heads]
        sizes = [2 * self.inputs * sum(heads) * size, 4 * self.value_heads * size * size]
        whole = torch.empty(self.layers, blocks, sum(sizes), dtype=torch.uint8, device=device)
        conv, ssm = whole.split(sizes, dim=2)
        parts = conv.view(torch.bfloat16).unflatten(2, (self.inputs, -1, size)).split(heads, dim=3)
        pieces = [
            PagedState(part.unbind(), "block row head dim", f"conv {name}")
            for name, part in zip("qkv", parts, strict=True)
        ]
        ssm = ssm.view(torch.float32).unflatten(2, (-1, size, size))
        pieces.append(PagedState(ssm.unbind(), "block head row dim", "ssm"))
        return pieces, whole.view(torch.int64)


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
STATES = (
    StateShape("Qwen3.5-9B state", layers=24, key_heads=16, value_heads=32),
    StateShape("Qwen3.5-27B state", layers=48, key_heads=16, value_heads=48),
)
