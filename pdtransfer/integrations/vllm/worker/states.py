"""A recurrent layer's page, cut into the pieces that tensor parallelism splits.

vLLM gives a connector the page as bytes: the convolution's last inputs, and then the state proper.
The convolution's channels are several projections side by side, each of which is split on its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd, prod
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from pdtransfer.integrations.vllm import compat

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import MambaSpec

# Channels that belong to no head are cut into as many equal runs as they have in common with this.
# Then any tensor parallelism that divides it gets whole runs.
_RUNS = 192


class Piece(NamedTuple):
    name: str
    tensor: torch.Tensor  # Its axes are block, head, row and dim.
    total_heads: int


class _Projection(NamedTuple):
    name: str
    heads: int  # This rank has so many.
    width: int  # One head has so many channels.
    total_heads: int


def pieces_of(layer: Any, spec: MambaSpec, page: torch.Tensor, tp_size: int) -> list[Piece]:
    """A layer that we do not know moves whole, so both engines need one tensor parallelism."""
    states = list(_states(spec, page))
    known = _known_pieces(layer, states, tp_size) if not spec.tp_replicated else None
    if known is not None:
        return known
    # Nothing says which state is a convolution, so its order becomes a part of each name.
    order = "DS" if compat.conv_channels_first() else "SD"
    total = 1 if spec.tp_replicated else tp_size
    return [
        Piece(f"state {number} {order}", state.reshape(len(state), 1, state.shape[1], -1), total)
        for number, state in enumerate(states)
    ]


def _states(spec: MambaSpec, page: torch.Tensor) -> Iterator[torch.Tensor]:
    offset = 0
    alignment = compat.state_alignment(spec)
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
        nbytes = prod(shape) * dtype.itemsize
        yield page[:, 0, 0, offset : offset + nbytes].view(dtype).unflatten(1, shape)
        offset += -(-nbytes // alignment) * alignment


def _known_pieces(layer: Any, states: list[torch.Tensor], tp_size: int) -> list[Piece] | None:
    classes = {each.__name__ for each in type(layer).__mro__}
    axes = [x.dim() - 1 for x in states]
    if "LinearAttention" in classes and axes == [3]:
        return [Piece("ssm", states[0], states[0].shape[1] * tp_size)]
    if axes not in ([2], [2, 2], [2, 3]):
        return None
    conv = states[0].transpose(1, 2) if compat.conv_channels_first() else states[0]
    channels = conv.shape[2]
    ssm = states[-1]
    if "MambaMixer2" in classes and axes == [2, 3]:
        # The layer's own n_groups counts the copies that ranks get of a single group.
        _, heads, head_size, state_size = ssm.shape
        groups = layer.norm.n_groups
        own_groups = max(groups // tp_size, 1)
        projections = [
            _Projection(name="x", heads=heads, width=head_size, total_heads=heads * tp_size),
            _Projection(name="B", heads=own_groups, width=state_size, total_heads=groups),
            _Projection(name="C", heads=own_groups, width=state_size, total_heads=groups),
        ]
    elif "GatedDeltaNetAttention" in classes and axes == [2, 3]:  # KDA is one too.
        _, heads, value_size, key_size = ssm.shape
        key_heads = (channels - heads * value_size) // (2 * key_size)
        total_keys = key_heads * tp_size
        projections = [
            _Projection(name="q", heads=key_heads, width=key_size, total_heads=total_keys),
            _Projection(name="k", heads=key_heads, width=key_size, total_heads=total_keys),
            _Projection(name="v", heads=heads, width=value_size, total_heads=heads * tp_size),
        ]
    elif ("ShortConv" in classes and axes == [2]) or ("MambaMixer" in classes and axes == [2, 2]):
        runs = gcd(channels * tp_size, _RUNS)
        if runs % tp_size:
            return None
        projections = [
            _Projection(
                name="x", heads=runs // tp_size, width=channels * tp_size // runs, total_heads=runs
            )
        ]
        ssm = ssm.unflatten(1, (runs // tp_size, -1)) if len(states) == 2 else ssm
    else:
        return None
    if sum(x.heads * x.width for x in projections) != channels:
        return None
    pieces = list(_conv_pieces(conv[:, : _inputs_kept(layer)], projections))
    if len(states) == 2:
        pieces.append(Piece(name="ssm", tensor=ssm, total_heads=ssm.shape[1] * tp_size))
    return pieces


def _conv_pieces(conv: torch.Tensor, projections: list[_Projection]) -> Iterator[Piece]:
    """`conv` is [block, input, channel]."""
    parts = conv.split([x.heads * x.width for x in projections], dim=2)
    for (name, heads, width, total_heads), part in zip(projections, parts, strict=True):
        yield Piece(f"conv {name}", part.unflatten(2, (heads, width)).transpose(1, 2), total_heads)


def _inputs_kept(layer: Any) -> int | None:
    """Return one less than the kernel's width. Speculation adds rows, which no prefill uses."""
    widths = (getattr(layer, name, None) for name in ("conv_kernel_size", "conv_size", "L_cache"))
    return next((width - 1 for width in widths if width), None)
