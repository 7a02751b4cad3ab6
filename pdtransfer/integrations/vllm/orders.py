"""What the scheduler's side and the workers tell each other, once a step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from pdtransfer.keys import KeyExtras
from pdtransfer.spec import TransferSpec

Blocks = tuple[list[int], ...]  # the scheduler's block ids, for each of vLLM's KV cache groups


class Prompt(NamedTuple):
    tokens: list[int]
    extras: KeyExtras | None


class Origin(NamedTuple):
    """The transfer that a request waits for. In the held flow, `sources` must be asked for it."""

    req_id: str
    sources: tuple[tuple[str, int], ...] = ()


class Load(NamedTuple):
    prompt: Prompt
    origin: Origin | None  # None loads what a lookup found
    start: int
    blocks: Blocks


class Save(NamedTuple):
    """One prefill step. `fresh` has only the tokens that earlier steps did not bring."""

    spec: TransferSpec
    fresh: Prompt
    blocks: Blocks


@dataclass
class Orders(KVConnectorMetadata):
    """Strings are vLLM's request ids."""

    lookups: dict[str, Prompt] = field(default_factory=dict)
    loads: dict[str, Load] = field(default_factory=dict)
    # KV that is on offer, to a request that runs without it.
    declines: list[tuple[Prompt, Origin | None]] = field(default_factory=list)
    releases: list[Origin] = field(default_factory=list)
    saves: dict[str, Save] = field(default_factory=dict)
    # Each request that was saved ends in just one of these two.
    cancels: list[str] = field(default_factory=list)
    awaited: list[str] = field(default_factory=list)


@dataclass
class Report(KVConnectorWorkerMetadata):
    found: dict[str, list[int]]  # each rank's answer to a lookup
    busy: int  # the change in the number of ranks that need more steps

    def aggregate(self, other: Report) -> Report:
        names = self.found.keys() | other.found.keys()
        found = {name: self.found.get(name, []) + other.found.get(name, []) for name in names}
        return Report(found, self.busy + other.busy)


@dataclass
class Ports(KVConnectorHandshakeMetadata):
    """Where one rank listens. A side that it does not play is None."""

    sender: tuple[str, int] | None
    receiver: tuple[str, int, int] | None
