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
TARGET = ""  # It begins the facts of the model itself, as DRAFT begins those of its draft.
DUMMY = "dummy"  # It is the origin of vLLM's dummy weights.


class RequestPrompt(NamedTuple):
    tokens: Sequence[int]
    extras: KeyExtras | None
    adapter: int = 0  # vLLM's id of its LoRA adapter


class AwaitedTransfer(NamedTuple):
    """The transfer that a request waits for. In the held flow, `sources` must be asked for it."""

    req_id: str
    sources: tuple[tuple[str, int], ...] = ()


class StoredAs(NamedTuple):
    """What names a prompt's chunks in the cache, besides its tokens."""

    model: str
    extras: KeyExtras | None


class LoadOrder(NamedTuple):
    store: str
    source: AwaitedTransfer | StoredAs | None  # None is whatever lies in the pool.
    prompt: RequestPrompt
    start: int
    blocks: Blocks
    by_layer_blocks: Sequence[int] = ()  # of a load by layer: the blocks that are wrong if it fails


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


class Naming(NamedTuple):
    """The facts that name the whole engine's weights, as of each rank's generation."""

    facts: dict[str, str]
    generations: list[int]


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
    # The ranks answer a question with a greeting. vLLM's own handshake comes only once, and has
    # room for only one of MultiConnector's connectors.
    question: int = 0
    naming: Naming | None = None
    # These two come with the first step.
    cache_address: str | None = None
    staged_flag: str | None = None  # its name
    reset: bool = False
    has_work: bool = False  # a request is unfinished


@dataclass
class Ports:
    """Where one rank listens. A side that it does not play is None."""

    sender: tuple[str, int] | None
    receiver: tuple[str, int, int] | None


class Weights(NamedTuple):
    """What a rank knows of its share of one model's weights."""

    origin: str | None  # It is None once they are no longer those that were loaded.
    checksum: str | None  # It is None where it could not cover them.
    began_as: str | None  # This is the origin of those that were last loaded.
    changes: int
    is_whole: bool  # They are not whole while asleep or half replaced.

    def unknown(self) -> Weights:
        return self._replace(origin=None, checksum=None, is_whole=False)


class Identity(NamedTuple):
    """What a rank computes."""

    name: str
    facts: dict[str, str]  # This is its fingerprint, as far as it can tell by itself.
    weights: dict[str, Weights]  # It has TARGET's, and any DRAFT's.
    generation: int  # It rises whenever its weights or an adapter change.


class Greeting(NamedTuple):
    """A rank sends one when it is asked, and whenever its identity changes."""

    rank: int
    world: int
    question: int  # This is the latest that it has been asked.
    ports: Ports
    identity: Identity
    layout: Layout | None  # of its chunks in the cache
    earlier_fingerprints: Sequence[str]  # Only pd_cache_migrate needs them.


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
