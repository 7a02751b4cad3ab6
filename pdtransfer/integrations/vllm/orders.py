"""What the scheduler's side and the workers tell each other, once a step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from pdtransfer.core.spec import TransferSpec
from pdtransfer.integrations.vllm.compat import KVConnectorMetadata, KVConnectorWorkerMetadata
from pdtransfer.model.keys import KeyExtras
from pdtransfer.model.layout import Layout

Blocks = tuple[list[int], ...]  # the scheduler's block ids, for each of vLLM's KV cache groups


class Prompt(NamedTuple):
    tokens: list[int]
    extras: KeyExtras | None
    adapter: int = 0  # vLLM's id of its LoRA adapter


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


class CacheLoad(NamedTuple):
    model: str  # the name under which the chunks were found
    prompt: Prompt
    start: int
    blocks: Blocks
    at_stake: list[int]  # of a layer-wise load: the blocks that are wrong if it fails


class CacheSave(NamedTuple):
    number: int
    name: str
    model: str
    prompt: Prompt
    blocks: Blocks
    is_computed: bool  # before this step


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
    # The first step's. vLLM's own handshake has room for only one of MultiConnector's connectors.
    greet: bool = False
    cache_address: str | None = None
    generation: int = 0  # of the workers' weights, as far as the scheduler has heard
    cache_loads: dict[str, CacheLoad] = field(default_factory=dict)
    cache_saves: list[CacheSave] = field(default_factory=list)
    cache_cancels: list[str] = field(default_factory=list)
    reset: bool = False


@dataclass
class Ports:
    """Where one rank listens. A side that it does not play is None."""

    sender: tuple[str, int] | None
    receiver: tuple[str, int, int] | None


class Identity(NamedTuple):
    """What a rank computes."""

    name: str
    facts: dict[str, str]  # its fingerprint
    generation: int  # how often its weights or an adapter have changed
    has_new_weights: bool  # they are not those that the engine started with
    names_its_weights: bool  # False after an update that we could only count


class Greeting(NamedTuple):
    """A rank sends one in the first step, and again whenever its identity changes."""

    rank: int
    world: int
    ports: Ports
    identity: Identity
    layout: Layout | None  # of its chunks in the cache


@dataclass
class Report(KVConnectorWorkerMetadata):
    found: dict[str, list[int]] = field(default_factory=dict)  # each rank's answer to a lookup
    busy: int = 0  # the change in the number of ranks that need more steps
    greetings: list[Greeting] = field(default_factory=list)
    saved: list[int] = field(default_factory=list)  # the cache's saves that ended, in any way
    failed_loads: set[str] = field(default_factory=set)  # from the cache

    def aggregate(self, other: Report) -> Report:
        names = self.found.keys() | other.found.keys()
        return Report(
            {name: self.found.get(name, []) + other.found.get(name, []) for name in names},
            self.busy + other.busy,
            self.greetings + other.greetings,
            self.saved + other.saved,
            self.failed_loads | other.failed_loads,
        )
