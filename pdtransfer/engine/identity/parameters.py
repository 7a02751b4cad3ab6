"""A checksum of the weights that one rank has in memory.

It tells whether weights have changed, by whatever means, and names those that came from no files.
The kernel that guards the KV computes it, so it takes one pass over the device's memory.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from hashlib import sha256
from time import monotonic
from typing import NamedTuple

import torch

from pdtransfer.errors import DeadlineExceeded
from pdtransfer.memory.job import Job
from pdtransfer.memory.pool import Pool
from pdtransfer.memory.stream import Stream

_DEVICE_TIMEOUT_S = 60.0
_SCRATCH = ("workspace", "counter")  # A tensor with such a name changes as the model runs.
_PACKED_AWAY = "pd_weight_checksum"


class Checksum(NamedTuple):
    value: str
    gap: str | None  # The gap says why equal values do not prove equal weights.


class Gap(NamedTuple):
    """What an engine's settings keep a checksum from covering."""

    reason: str
    # The engine moves the tensors whose names have one of these words, so they are left out.
    moving: Sequence[str] = ()


def checksum_of(
    model: torch.nn.Module | None,
    *,
    shares_with: torch.nn.Module | None = None,
    known_gap: Gap | None = None,
) -> Checksum:
    """Sum a model's tensors, but for those that it `shares_with` another. A rank may have none."""
    if model is None:
        model = torch.nn.Module()
    gap = known_gap.reason if known_gap else None
    moving = known_gap.moving if known_gap else ()
    shared = set()
    if shares_with is not None:
        shared = {id(tensor) for _, tensor in _tensors(shares_with)}
    tensors = {}
    for name, tensor in _tensors(model):
        if id(tensor) in shared or any(word in name for word in (*_SCRATCH, *moving)):
            continue
        if _is_plain(tensor):
            tensors[f"{name} {tensor.dtype} {list(tensor.shape)}"] = tensor
        else:
            gap = gap or f"{name} is no plain tensor"
    sums = dict(zip(tensors, _sums(list(tensors.values())), strict=True))
    for name, layer in model.named_modules():
        if hasattr(layer, _PACKED_AWAY):
            sums[_without_lora(f"{name}.")] = getattr(layer, _PACKED_AWAY)
        elif _hides_its_weights(layer):
            gap = gap or f"{name} keeps its weights outside its parameters"
    value = sha256(json.dumps(sums, sort_keys=True).encode()).hexdigest()[:32]
    return Checksum(value=value, gap=gap)


def note_before_packing(layer: torch.nn.Module) -> None:
    """Sum a linear layer's weight before a CPU's kernel takes it where no other can read it."""
    weight = layer.get_parameter("weight")
    if weight.is_cpu and weight.numel():
        setattr(layer, _PACKED_AWAY, _sums([weight])[0])


def _tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the parameters, and the buffers that a checkpoint can fill, such as the KV's scales."""
    for prefix, module in model.named_modules():
        buffers = dict(module.named_buffers(recurse=False))
        for name in module._non_persistent_buffers_set:
            buffers.pop(name, None)
        for name, tensor in (*module.named_parameters(recurse=False), *buffers.items()):
            yield _without_lora(f"{prefix}.{name}"), tensor


def _without_lora(name: str) -> str:
    """An engine that serves adapters wraps the same layers in others."""
    return name.replace(".base_layer.", ".")


def _is_plain(tensor: torch.Tensor) -> bool:
    has_inner_tensors = hasattr(tensor, "__tensor_flatten__") or hasattr(tensor, "partitions")
    return not has_inner_tensors and (tensor.is_cpu or tensor.is_cuda)


def _hides_its_weights(layer: torch.nn.Module) -> bool:
    """Some quantization methods replace a layer's parameters with objects of their own."""
    if getattr(layer, "quant_method", None) is None or hasattr(layer, "kv_cache_dtype"):
        return False
    if any(hasattr(each, _PACKED_AWAY) for each in layer.modules()):
        return False
    return not any(
        "weight" in name and "scale" not in name and parameter.numel()
        for name, parameter in layer.named_parameters()
    )


def _sums(tensors: Sequence[torch.Tensor]) -> list[int]:
    deadline = monotonic() + _DEVICE_TIMEOUT_S
    streams: dict[torch.device, Stream] = {}
    jobs: list[Job | None] = []
    with contextlib.ExitStack() as stack:
        for tensor in tensors:
            if tensor.device not in streams:
                if tensor.is_cuda:  # An update may have come on a stream of its own.
                    torch.cuda.synchronize(tensor.device)
                stream = Stream(tensor.device, chunk_tokens=1)
                streams[tensor.device] = stack.enter_context(contextlib.closing(stream))
            stream = streams[tensor.device]
            if not tensor.numel():
                jobs.append(None)
                continue
            pool = Pool.of(_bytes_of(tensor))
            stream.wait_event(stream.record_event())
            jobs.append(stream.checksum(pool, [0], [pool.nbytes]))
        for job in filter(None, jobs):
            job.wait(-1, max(deadline - monotonic(), 0))
            if not job.done():
                raise DeadlineExceeded("the GPU did not finish the checksum of the weights")
    return [job.checksums()[0] if job else 0 for job in jobs]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Axes go in the order of memory, so that a transposed weight is not copied."""
    axes = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.data.permute(axes).contiguous().view(-1).view(torch.uint8)
