"""An engine's paged KV cache, described by byte strides so that one kernel serves every layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral

import torch

from pdtransfer.errors import UsageError

AXES = ("kv", "block", "token", "head", "dim")
_OPTIONAL = ("kv", "head")


class PagedKV:
    """One tensor for each layer, all of one shape, dtype and device, with any strides.

    `dims` names the axes in any order, out of "kv block token head dim"; kv and head are optional.
    `layer_ids` are these layers' numbers in the whole model and `total_heads` its KV heads on all
    ranks. `window` is a sliding window in tokens. `opaque` says that the bytes of one head of one
    block are in an order that only the engine knows. With `tokens_per_entry`, each place on the
    token axis stands for so many tokens, and blocks move whole.
    """

    # Only a PagedState has a name here.
    state = ""

    def __init__(
        self,
        layers: Sequence[torch.Tensor],
        dims: str,
        *,
        layer_ids: Sequence[int] | None = None,
        total_heads: int | None = None,
        window: int | None = None,
        opaque: bool = False,
        tokens_per_entry: int = 1,
    ) -> None:
        names = _parse_dims(dims)
        self.layers = _check_layers(layers, names)
        self.dims = " ".join(names)
        first = self.layers[0]
        sizes = dict(zip(names, first.shape, strict=True))
        self.device = first.device
        self.dtype = first.dtype
        self.dtype_name = str(first.dtype).removeprefix("torch.")
        self.num_blocks = sizes["block"]
        self.block_size = sizes["token"]
        self.has_heads = "head" in sizes
        self.heads = sizes.get("head", 1)
        self._parts = sizes.get("kv", 1)
        if self._parts > 2:
            raise UsageError(
                f"the kv axis has size {self._parts}, but holds only K and V; "
                f"check the order of dims={self.dims!r} against the shape {tuple(first.shape)}"
            )
        self.cell_bytes = self._parts * sizes["dim"] * first.element_size()
        self.layer_ids = _check_layer_ids(layer_ids, len(self.layers))
        self.total_heads = _check_at_least("total_heads", total_heads, self.heads)
        self.window = _check_at_least("window", window, 1)
        self.tokens_per_entry = _check_at_least("tokens_per_entry", tokens_per_entry, 1) or 1
        self.opaque = bool(opaque) or self.tokens_per_entry > 1
        self._describe(names)

    def _describe(self, names: tuple[str, ...]) -> None:
        """Lay out the PdtLayer and PdtCache structs of csrc/api.h, once."""
        item = self.layers[0].element_size()
        rows = []
        for layer in self.layers:
            axes = zip(names, layer.shape, layer.stride(), strict=True)
            strides = {name: stride * item for name, size, stride in axes if size > 1}
            rows.append([layer.data_ptr(), *(strides.get(name, 0) for name in AXES)])
        part_bytes = self.cell_bytes // self._parts
        dense = all(row[-1] in (0, item) for row in rows)
        run_bytes = part_bytes if dense else item
        alignment = math.gcd(16, run_bytes, *(value for row in rows for value in row[:-1]))
        self._layer_table = torch.tensor(rows, dtype=torch.int64, device=self.device)
        fields = [
            self._layer_table.data_ptr(),
            len(rows),
            self.num_blocks,
            self.block_size,
            self.heads,
            self._parts,
            part_bytes,
            run_bytes,
            alignment,
            bool(self.state),
        ]
        self._struct = torch.tensor(fields, dtype=torch.int64, device="cpu")
        self.descriptor = self._struct.data_ptr()

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({len(self.layers)} x {tuple(self.layers[0].shape)}, "
            f"dims={self.dims!r}, {self.dtype_name}, {self.device})"
        )


class PagedState(PagedKV):
    """One recurrent state of some layers, such as Mamba's SSM state or a part of its convolution.

    Each block holds one request's whole state. `dims` names the axes in any order, out of
    "block head row dim". Ranks split it by head, and without that axis each holds a copy. `name`
    tells apart a layer's states, and must be the same in both engines.
    """

    def __init__(
        self,
        layers: Sequence[torch.Tensor],
        dims: str,
        name: str,
        *,
        layer_ids: Sequence[int] | None = None,
        total_heads: int | None = None,
    ) -> None:
        if not (isinstance(name, str) and 0 < len(name) <= 64 and name.isprintable()):
            raise UsageError(f"a state's name must be 1 to 64 printable characters: {name!r:.80}")
        names = dims.split() if isinstance(dims, str) else []
        if sorted(names) not in (["block", "dim", "row"], ["block", "dim", "head", "row"]):
            raise UsageError(
                f'a state\'s dims are {dims!r}; write them like "block head row dim", '
                "of which only head is optional"
            )
        self.state = name
        # To the kernels, a state's rows are the tokens of one block.
        as_tokens = " ".join("token" if axis == "row" else axis for axis in names)
        super().__init__(layers, as_tokens, layer_ids=layer_ids, total_heads=total_heads)


def _parse_dims(dims: str) -> tuple[str, ...]:
    example = 'write it like "kv block token head dim"'
    if not isinstance(dims, str):
        raise UsageError(f"dims is {dims!r}, not a string; {example}")
    names = tuple(dims.split())
    for name in names:
        if name not in AXES:
            raise UsageError(f"dims has the unknown axis {name!r}; {example}")
        if names.count(name) > 1:
            raise UsageError(f"dims names {name!r} twice; {example}")
    for name in AXES:
        if name not in names and name not in _OPTIONAL:
            raise UsageError(f"dims lacks {name!r}, and only kv and head are optional; {example}")
    return names


def _check_layers(
    layers: Sequence[torch.Tensor], names: tuple[str, ...]
) -> tuple[torch.Tensor, ...]:
    try:
        tensors = tuple(layers)
    except TypeError:
        tensors = ()
    if not tensors:
        raise UsageError("layers holds no tensors; pass a list with one tensor for each layer")
    first = tensors[0]
    for index, layer in enumerate(tensors):
        if not isinstance(layer, torch.Tensor) or layer.layout != torch.strided:
            raise UsageError(
                f"layer {index} is a {type(layer).__name__}, not a dense tensor; "
                "pass a list with one tensor for each layer"
            )
        for what in ("shape", "dtype", "device"):
            if getattr(layer, what) != getattr(first, what):
                raise UsageError(
                    f"layer {index} has {what} {getattr(layer, what)}, but layer 0 has "
                    f"{getattr(first, what)}; make a PagedKV for each kind of layer"
                )
        if any(n > 1 and step == 0 for n, step in zip(layer.shape, layer.stride(), strict=True)):
            raise UsageError(
                f"layer {index} has a stride of 0, so its elements share memory; "
                "pass the cache itself, not an expanded view"
            )
    if first.dim() != len(names):
        raise UsageError(
            f"dims names {len(names)} axes, but the layers have shape {tuple(first.shape)}; "
            "name each axis once"
        )
    if first.numel() == 0:
        raise UsageError(f"the layers have the empty shape {tuple(first.shape)}; allocate blocks")
    if first.device.type not in ("cpu", "cuda"):
        raise UsageError(f"the layers are on {first.device}; put them on cpu or cuda")
    return tensors


def _check_layer_ids(layer_ids: Sequence[int] | None, count: int) -> tuple[int, ...]:
    if layer_ids is None:
        return tuple(range(count))
    ids = tuple(layer_ids)
    if len(ids) != count:
        raise UsageError(f"layer_ids has {len(ids)} ids for {count} layers; give one for each")
    are_integers = all(isinstance(layer, Integral) for layer in ids)
    if not are_integers or any(earlier >= later for earlier, later in pairwise((-1, *ids))):
        raise UsageError(f"layer_ids must be integers that rise from 0 or more, not {ids}")
    return tuple(map(int, ids))


def _check_at_least(name: str, value: int | None, least: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
        raise UsageError(f"{name} must be None or an integer of {least} or more, not {value!r}")
    return int(value)
