"""What an engine's scheduler and its ranks tell each other, once a step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from pdtransfer.contract import AwaitedTransfer, HostPort, RankPorts
from pdtransfer.core.messages import Room
from pdtransfer.core.receive.inbound import Begun
from pdtransfer.core.spec import TransferSpec
from pdtransfer.engine.identity.records import Identity, Naming
from pdtransfer.model.keys import KeyExtras
from pdtransfer.model.layout import Layout

T = TypeVar("T")

# A request has a list of block ids for each of the engine's KV cache groups.
Blocks = tuple[list[int], ...]

# These are the names of the stores.
PEERS = "peers"
CACHE = "cache"


class RequestPrompt(NamedTuple):
    tokens: Sequence[int]
    extras: KeyExtras | None
    # This is the engine's id of the request's LoRA adapter, or 0.
    adapter: int = 0


class StoredAs(NamedTuple):
    """What names a prompt's chunks in the cache, besides its tokens."""

    model: str
    extras: KeyExtras | None


class LoadOrder(NamedTuple):
    store: str
    # With no source, the load takes whatever lies in the receiver's pool.
    source: AwaitedTransfer | StoredAs | None
    prompt: RequestPrompt
    start: int
    blocks: Blocks
    # A load by layer lists the blocks that are wrong if it fails.
    by_layer_blocks: Sequence[int] = ()


# A claim names its transfer. That of a staged request has only its prompt.
ClaimOrder = AwaitedTransfer | RequestPrompt


class SaveOrder(NamedTuple):
    """One step of one save. Each rank answers with its number once it has read the blocks."""

    number: int
    store: str
    # The target is a decoder, or the cache's name for the model.
    target: TransferSpec | str
    request_id: str
    # This prompt has only the tokens that earlier steps did not bring.
    fresh: RequestPrompt
    blocks: Blocks
    # The KV was computed before this step, so the save need not wait for it.
    is_computed: bool
    # For the cache, this has the first token that each group's blocks still hold.
    kept_from: Sequence[int] = ()
    # For the cache, a state's block stands after so many tokens. With 0, no state is saved.
    state_at: int = 0


@dataclass
class Orders:
    """One step's orders. Strings are the engine's request ids, and numbers are those of saves."""

    loads: dict[str, LoadOrder] = field(default_factory=dict)
    saves: list[SaveOrder] = field(default_factory=list)
    # Each save ends in a cancel or a close.
    cancels: list[int] = field(default_factory=list)
    closes: list[int] = field(default_factory=list)
    # These of the cancels are preemptions, whose requests will be sent again.
    preemptions: set[int] = field(default_factory=set)
    # A request that waits in the queue is promised to its decoder, until it begins or is withdrawn.
    promises: list[TransferSpec] = field(default_factory=list)
    withdrawals: list[TransferSpec] = field(default_factory=list)
    # A request that waits in the queue claims its KV, until the claim is dropped.
    claims: dict[str, ClaimOrder] = field(default_factory=dict)
    dropped_claims: list[str] = field(default_factory=list)
    # A lookup asks what lies in the receiver's pool. The other two give up KV that is on offer.
    lookups: dict[str, RequestPrompt] = field(default_factory=dict)
    declines: list[tuple[RequestPrompt, AwaitedTransfer | None]] = field(default_factory=list)
    releases: list[AwaitedTransfer] = field(default_factory=list)
    # These requests run for the first time, and have the prefiller's token already.
    first_tokens: dict[str, int] = field(default_factory=dict)
    # The ranks answer a question with a greeting. An engine's own handshake would come only once.
    question: int = 0
    naming: Naming | None = None
    # The first step brings the cache's address, and the name of the staged flag.
    cache_address: str | None = None
    staged_flag: str | None = None
    reset: bool = False
    # The engine has work while any request is unfinished.
    has_work: bool = False
    room: Room | None = None
    # The step computes tokens.
    computes: bool = False


@dataclass
class Ports:
    """Where one rank listens. A side that it does not play is None."""

    sender: HostPort | None = None
    receiver: RankPorts | None = None


class Greeting(NamedTuple):
    """A rank sends one when it is asked, and whenever its identity changes."""

    rank: int
    world: int
    # This is the latest question that the rank has been asked.
    question: int
    ports: Ports
    identity: Identity
    # This is the layout of the rank's chunks in the cache, if it uses one.
    layout: Layout | None
    # Only pd_cache_migrate needs the fingerprints of earlier releases.
    earlier_fingerprints: Sequence[str]


@dataclass
class WorkerReport:
    """What one rank has to say after a step, or what several have."""

    # Each lookup has one answer from each rank.
    found: dict[str, list[int]] = field(default_factory=dict)
    # This is the change in the number of ranks that need more steps.
    busy: int = 0
    greetings: list[Greeting] = field(default_factory=list)
    # A save's number stands here once for each step whose blocks a rank has read.
    saved: list[int] = field(default_factory=list)
    failed_loads: set[str] = field(default_factory=set)
    # These loads have ended because their prefillers preempted them.
    preempted_loads: set[str] = field(default_factory=set)
    # Each rank answers a streamed request's claim with what has begun, or None if nothing will.
    begun: dict[str, list[Begun | None]] = field(default_factory=dict)
    # A held request was of no use to its decoder, since that refused its first token.
    is_token_refused: bool = False

    def aggregate(self, other: WorkerReport) -> WorkerReport:
        return WorkerReport(
            found=_joined(self.found, other.found),
            busy=self.busy + other.busy,
            greetings=self.greetings + other.greetings,
            saved=self.saved + other.saved,
            failed_loads=self.failed_loads | other.failed_loads,
            preempted_loads=self.preempted_loads | other.preempted_loads,
            begun=_joined(self.begun, other.begun),
            is_token_refused=self.is_token_refused or other.is_token_refused,
        )


def _joined(one: dict[str, list[T]], other: dict[str, list[T]]) -> dict[str, list[T]]:
    return {name: one.get(name, []) + other.get(name, []) for name in one.keys() | other.keys()}
