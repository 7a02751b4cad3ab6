"""What the scheduler's side and the workers tell each other, once a step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pdtransfer.core.spec import TransferSpec
from pdtransfer.integrations.vllm.compat import KVConnectorMetadata, KVConnectorWorkerMetadata
from pdtransfer.model.keys import KeyExtras
from pdtransfer.model.layout import Layout

Blocks = tuple[list[int], ...]  # the scheduler's block ids, for each of vLLM's KV cache groups

PEERS, CACHE = "peers", "cache"  # the stores


class RequestPrompt(NamedTuple):
    tokens: Sequence[int]
    extras: KeyExtras | None
    adapter: int = 0  # vLLM's id of its LoRA adapter


class AwaitedTransfer(NamedTuple):
    """The transfer that a request waits for. In the held flow, `sources` must be asked for it."""

    req_id: str
    sources: tuple[tuple[str, int], ...] = ()


class LoadOrder(NamedTuple):
    store: str
    source: AwaitedTransfer | str | None  # a transfer; the cache's name for the model; or the pool
    prompt: RequestPrompt
    start: int
    blocks: Blocks
    by_layer_blocks: Sequence[int] = ()  # of a load by layer: the blocks that are wrong if it fails
    hides_failure: bool = False  # from vLLM, which would fail the request


class SaveOrder(NamedTuple):
    """One step of one save. Each rank answers with its number once it has read the blocks."""

    number: int
    store: str
    target: TransferSpec | str  # a decoder, or the cache's name for the model
    name: str
    fresh: RequestPrompt  # with only the tokens that earlier steps did not bring
    blocks: Blocks
    is_computed: bool  # before this step
    # For the cache: by group, the first token that a window's blocks still hold; and after how
    # many tokens a state's block stands, or 0 if it is not to be saved.
    kept_from: Sequence[int] = ()
    state_at: int = 0


@dataclass
class Orders(KVConnectorMetadata):
    """Strings are vLLM's request ids, and numbers are those of saves."""

    loads: dict[str, LoadOrder] = field(default_factory=dict)
    saves: list[SaveOrder] = field(default_factory=list)
    # Each save ends in one of these two.
    cancels: list[int] = field(default_factory=list)
    closes: list[int] = field(default_factory=list)
    # For the receiver's pool: questions, and KV that is on offer but is not needed.
    lookups: dict[str, RequestPrompt] = field(default_factory=dict)
    declines: list[tuple[RequestPrompt, AwaitedTransfer | None]] = field(default_factory=list)
    releases: list[AwaitedTransfer] = field(default_factory=list)
    # The first step's. vLLM's own handshake has room for only one of MultiConnector's connectors.
    greet: bool = False
    cache_address: str | None = None
    staged_flag: str | None = None  # its name
    generation: int = 0  # of the workers' weights, as far as the scheduler has heard
    reset: bool = False
    has_work: bool = False  # a request is unfinished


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
class WorkerReport(KVConnectorWorkerMetadata):
    found: dict[str, list[int]] = field(default_factory=dict)  # each rank's answer to a lookup
    busy: int = 0  # the change in the number of ranks that need more steps
    greetings: list[Greeting] = field(default_factory=list)
    saved: list[int] = field(default_factory=list)  # the steps of saves that are answered
    failed_loads: set[str] = field(default_factory=set)

    def aggregate(self, other: WorkerReport) -> WorkerReport:
        names = self.found.keys() | other.found.keys()
        return WorkerReport(
            {name: self.found.get(name, []) + other.found.get(name, []) for name in names},
            self.busy + other.busy,
            self.greetings + other.greetings,
            self.saved + other.saved,
            self.failed_loads | other.failed_loads,
        )
