"""Which bytes go from one sender rank to one receiver rank. Both ends work this out alike."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pdtransfer.errors import IncompatiblePeer
from pdtransfer.model import fingerprint
from pdtransfer.model.layout import KVGroup, Layout, Ranks


class Place(NamedTuple):
    """Where a slice starts on one side: in that rank's tensors, and in its page."""

    group: int
    layer: int
    head: int
    offset: int


class Slice(NamedTuple):
    """A range of layers and of heads, which is contiguous in both pools."""

    source: Place
    target: Place
    layers: int
    heads: int
    # The slice has so much room in a page.
    nbytes: int
    # The slice can leave when this layer group of the sender is computed.
    layer_group: int
    # The slice is in the state's chunks, and not in those of the tokens.
    is_state: bool = False


class Plan(NamedTuple):
    slices: tuple[Slice, ...]
    # This sender rank speaks to the proxy for that receiver rank.
    notifies: bool

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.slices)


def notifier(sender: Ranks, receiver_rank: int, receiver_world: int) -> int:
    """Return the sender rank that reports a receiver rank's outcome.

    It follows from the counts alone, so the ranks agree even when the receiver never answered.
    """
    return receiver_rank * sender.world // receiver_world


def layer_groups_done(layers_done: int, layers: int, layer_groups: int) -> int:
    """How many layer groups lie wholly within a rank's first `layers_done` layers."""
    return min(layers_done, layers) * layer_groups // max(layers, 1)


def plan(sender: Layout, receiver: Layout, layer_groups: int = 1) -> Plan:
    """Map one rank onto another, or say why they cannot work together."""
    _check_engines(sender, receiver)
    of_tokens = _slices(sender, receiver, layer_groups, of_state=False)
    of_state = _slices(sender, receiver, layer_groups, of_state=True)
    speaker = notifier(sender.ranks, receiver.ranks.rank, receiver.ranks.world)
    return Plan(slices=(*of_tokens, *of_state), notifies=speaker == sender.ranks.rank)


def check_model(sender: Layout, receiver: Layout) -> None:
    """Fingerprints decide, and names only where neither side has one."""
    if sender.fingerprint or receiver.fingerprint:
        fingerprint.compare(sender.fingerprint, receiver.fingerprint)
    else:
        _same("model", sender.model, receiver.model, "Serve the same model on both sides.")


def possible_senders(sender: Layout, receiver: Layout) -> list[int]:
    """List the sender ranks whose heads this receiver rank needs, in any pipeline stage."""
    tp_size = sender.ranks.tp_size
    pp_size = sender.ranks.pp_size
    return [
        stage * tp_size + tp_rank
        for stage in range(pp_size)
        for tp_rank in range(tp_size)
        if any(
            _heads(source, Ranks(tp_rank, tp_size), target, receiver.ranks)
            for source in sender.groups
            for target in receiver.groups
            if (source.state, source.total_heads) == (target.state, target.total_heads)
        )
    ]


def overlap(one: Plan, other: Plan) -> bool:
    """Whether two sender ranks would write the same bytes of a page."""
    return any(
        a.is_state == b.is_state
        and a.target.offset < b.target.offset + b.nbytes
        and b.target.offset < a.target.offset + a.nbytes
        for a in one.slices
        for b in other.slices
    )


def _slices(
    sender: Layout, receiver: Layout, layer_groups: int, *, of_state: bool
) -> Iterator[Slice]:
    """Yield the slices of one kind of chunk."""
    ids = sender.layer_ids
    ours = sender.ranks
    theirs = receiver.ranks
    group_of = {layer: layer_groups_done(i, len(ids), layer_groups) for i, layer in enumerate(ids)}
    if of_state:
        # A state is final only after the last layer, so it is in the last layer group.
        group_of = {layer: layer_groups - 1 for layer, _ in sender.caches}
    source_offset = 0
    group_offset = 0
    for target_index, target in enumerate(receiver.groups):
        if bool(target.state) != of_state:
            continue
        rows = target.chunk_rows(receiver.chunk_tokens)
        for source_index, source in enumerate(sender.groups):
            if source.state != target.state:
                continue
            runs = list(_runs(source, target, group_of))
            if not runs:
                continue
            _check_groups(source, target)
            heads = _heads(source, ours, target, theirs)
            if not heads:
                continue
            source_head = heads[0] - source.first_head(ours.tp_rank, ours.tp_size)
            target_head = heads[0] - target.first_head(theirs.tp_rank, theirs.tp_size)
            for source_layer, target_layer, layers in runs:
                # A page holds each sender rank's heads together, so a slice is one descriptor.
                cells = target_head * len(target.layer_ids) + target_layer * len(heads)
                target_offset = group_offset + cells * target.cell_bytes * rows
                nbytes = layers * len(heads) * target.cell_bytes * rows
                yield Slice(
                    source=Place(
                        group=source_index,
                        layer=source_layer,
                        head=source_head,
                        offset=source_offset,
                    ),
                    target=Place(
                        group=target_index,
                        layer=target_layer,
                        head=target_head,
                        offset=target_offset,
                    ),
                    layers=layers,
                    heads=len(heads),
                    nbytes=nbytes,
                    layer_group=group_of[source.layer_ids[source_layer]],
                    is_state=of_state,
                )
                source_offset += nbytes
        group_offset += target.nbytes(rows)


def _heads(source: KVGroup, sender: Ranks, target: KVGroup, receiver: Ranks) -> range:
    """Return the heads, numbered over the whole model, that this sender rank supplies."""
    have = source.first_head(sender.tp_rank, sender.tp_size)
    want = target.first_head(receiver.tp_rank, receiver.tp_size)
    copies = sender.tp_size // source.total_heads
    if copies > 1:
        # Of the ranks that hold the same head, only the one nearest to the receiver sends it.
        nearest = receiver.tp_rank * sender.tp_size // receiver.tp_size
        first_holder = have * copies
        last_holder = first_holder + copies - 1
        if sender.tp_rank != min(max(nearest, first_holder), last_holder):
            return range(0)
    return range(max(have, want), min(have + source.heads, want + target.heads))


def _runs(
    source: KVGroup, target: KVGroup, group_of: dict[int, int]
) -> Iterator[tuple[int, int, int]]:
    """Yield (first source layer, first target layer, count) for each run of layers that is
    unbroken on both sides, and lies within one layer group."""
    in_target = {layer: index for index, layer in enumerate(target.layer_ids)}
    start = 0
    count = 0
    for index, layer in enumerate(source.layer_ids):
        if count:
            first = source.layer_ids[start]
            is_next = in_target.get(layer) == in_target[first] + count
            if not is_next or group_of[layer] != group_of[first]:
                yield start, in_target[first], count
                count = 0
        if layer in in_target:
            if not count:
                start = index
            count += 1
    if count:
        yield start, in_target[source.layer_ids[start]], count


def _same(what: str, sender: object, receiver: object, fix: str) -> None:
    if sender != receiver:
        raise IncompatiblePeer(
            f"the {what} differs: the sender has {sender!r}, the receiver {receiver!r}. {fix}"
        )


def _check_engines(sender: Layout, receiver: Layout) -> None:
    check_model(sender, receiver)
    _same("chunk_size", sender.chunk_tokens, receiver.chunk_tokens, "Set it alike on both sides.")
    _same("layout's sliding window", sender.windows, receiver.windows, _SAME_FLAGS)
    if sender.ranks.pp_size == 1:
        missing = sorted({layer for layer, _ in receiver.caches - sender.caches})
    else:
        total = sender.total_layers
        missing = sorted({layer for layer, _ in receiver.caches if total and layer >= total})
    if missing:
        raise IncompatiblePeer(
            f"the layout differs: the receiver needs layers {missing}, which the sender lacks. "
            "Run the same model, and the same speculative draft model, on both sides."
        )


_SAME_FLAGS = "Start both engines with the same model and KV cache settings."
_SAME_STATE = "Give both engines one dtype for it and, if its heads differ, one tensor parallelism."


def _shape_of(state: KVGroup) -> str:
    return (
        f"{state.total_heads} heads of {state.block_size} rows of {state.cell_bytes} bytes "
        f"in {state.dtype}"
    )


def _check_groups(source: KVGroup, target: KVGroup) -> None:
    if source.state:
        _same(f"layout's state {source.state!r}", _shape_of(source), _shape_of(target), _SAME_STATE)
        return
    _same("layout's tokens an entry", source.tokens_per_entry, target.tokens_per_entry, _SAME_FLAGS)
    _same("layout's KV dtype", source.dtype, target.dtype, _SAME_FLAGS)
    _same("layout's number of KV heads", source.total_heads, target.total_heads, _SAME_FLAGS)
    _same("layout's bytes for a token and head", source.cell_bytes, target.cell_bytes, _SAME_FLAGS)
    _same("layout's sliding window", source.window, target.window, _SAME_FLAGS)
    _same("layout's opaque flag", source.opaque, target.opaque, "Use one attention back end.")
    if source.opaque or source.window:
        fix = "Opaque and sliding-window blocks move whole: use one block size on both sides."
        _same("layout's block size", source.block_size, target.block_size, fix)
