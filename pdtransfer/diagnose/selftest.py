"""Tries a live receiver as a sender would: its ports, its secret, its model, and a real write."""

from __future__ import annotations

import dataclasses
import time
import uuid
from collections.abc import Iterator

import torch
from msgspec import structs

from pdtransfer.config import PDConfig
from pdtransfer.core import messages as wire
from pdtransfer.core.messages import HOST
from pdtransfer.core.spec import TransferSpec
from pdtransfer.diagnose.speed import SLOW_BYTES_PER_S, SLOW_WARNING
from pdtransfer.errors import ConfigError, IncompatiblePeer, NotAllowed
from pdtransfer.memory.paged import PagedKV, PagedState
from pdtransfer.memory.pool import Pool
from pdtransfer.model.keys import KeyExtras
from pdtransfer.model.layout import KVGroup, Layout
from pdtransfer.runtime.agent import Agent
from pdtransfer.runtime.network import probe
from pdtransfer.sender import Sender

TIMEOUT_S = 3.0
_TEST_BYTES = 256 << 20
_TRANSFERS = 3  # The quickest counts, since the first also pays for the connection.
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def try_receiver(ours: PDConfig, theirs: PDConfig, model: str | None) -> Iterator[str]:
    """Yield a line for each finding, and raise at the first thing that is wrong."""
    host = theirs.pd_advertised_host or theirs.pd_peer_host
    host = _LOOPBACK_OF_WILDCARD.get(host, host)
    init = theirs.pd_peer_init_port
    alloc = theirs.pd_peer_alloc_port
    if not (init and alloc and all(init + alloc)):
        raise ConfigError("--connect needs the receiver's pd_peer_init_port and pd_peer_alloc_port")
    spec = TransferSpec(
        req_id="-", receiver_host=host, receiver_init_port=init, receiver_alloc_port=alloc
    )
    with probe.ucx_choices() as transports:
        greeting = _greeting(ours)
        welcomes = []
        for rank, ports in enumerate(zip(init, alloc, strict=True)):
            address = wire.Address(host, *ports)
            welcome, refused = _describe(ours, address, greeting)
            _compare(ours, model, welcome.layout, rank, len(init))
            welcomes.append(welcome)
            yield f"rank {rank} at {address}: {_summary(welcome)}"
            if refused:
                yield f"warning: the last sender to call on it was refused: {refused.message}"
        nbytes, seconds = _time_a_transfer(ours, spec, welcomes)
        used = ", ".join(transports())
    backends = ", ".join(ours.nixl_backends)
    yield f"transport: {backends} over {used}" if used else f"transport: {backends}"
    speed = nbytes / seconds
    yield f"speed: {speed / 1e9:.3g} GB/s, for {nbytes / 2**20:.3g} MiB"
    if speed < SLOW_BYTES_PER_S:
        yield SLOW_WARNING


def _greeting(config: PDConfig) -> bytes:
    """Return valid NIXL metadata, without which a stock LMCache receiver would stop answering."""
    pool = Pool(torch.device("cpu"), 4096, 1)
    agent = Agent(config.nixl_backends, pool.address, pool.nbytes, HOST)
    agent.close()
    return agent.greeting


def _describe(
    ours: PDConfig, address: wire.Address, greeting: bytes
) -> tuple[wire.Welcome, wire.Fault | None]:
    """Greet one rank. Return its welcome, and why it refused its last sender, if it did."""
    secret = ours.pd_secret
    has_secret = bool(secret)
    probe.check_port(address.host, address.init_port, "pd_peer_init_port", has_secret, TIMEOUT_S)
    probe.check_port(address.host, address.alloc_port, "pd_peer_alloc_port", has_secret, TIMEOUT_S)
    hello = wire.NixlInitRequest(greeting, wire.Hello(wire.VERSION, "check", None))
    reply = probe.ask(address.host, address.init_port, hello, secret, TIMEOUT_S)
    if isinstance(reply, wire.ErrorResponse) and reply.error.code == NotAllowed.code:
        raise reply.error.error()
    if not isinstance(reply, wire.NixlInitResponse):
        raise IncompatiblePeer(f"port: what listens at {address} is no receiver")
    if reply.pdtransfer is None:
        raise reply.error.error() if reply.error else IncompatiblePeer(wire.STOCK_PEER)
    return reply.pdtransfer, reply.error


def _compare(ours: PDConfig, model: str | None, layout: Layout, rank: int, world: int) -> None:
    if model not in (None, layout.model):
        raise IncompatiblePeer(f"model: the receiver serves {layout.model!r}, not {model!r}")
    if ours.chunk_size != layout.chunk_tokens:
        raise IncompatiblePeer(
            f"layout: the receiver's chunk_size is {layout.chunk_tokens}, not {ours.chunk_size}"
        )
    if (layout.ranks.rank, layout.ranks.world) != (rank, world):
        raise IncompatiblePeer(
            f"layout: the ports make this rank {rank} of {world}, but it is rank "
            f"{layout.ranks.rank} of {layout.ranks.world}. List one port for each rank."
        )


def _summary(welcome: wire.Welcome) -> str:
    layout = welcome.layout
    where = "host memory" if welcome.device == HOST else "a GPU"
    groups = " and ".join(_group_summary(group) for group in layout.groups)
    return f"{layout.model}, {groups}, {welcome.pages} pages in {where}"


def _group_summary(group: KVGroup) -> str:
    summary = f"{len(group.layer_ids)} layers of {group.heads} heads"
    summary += f" of {group.cell_bytes} bytes ({group.dtype})"
    if group.state:
        summary += f" in {group.block_size} rows of the state {group.state!r}"
    return summary


def _mirror(group: KVGroup, device: torch.device) -> PagedKV:
    """Make KV that has one random block, with all of a group's heads."""
    shape = 1, group.total_heads, group.block_size, group.cell_bytes
    block = torch.randint(256, shape, dtype=torch.uint8, device=device)
    ids = group.layer_ids
    heads = group.total_heads
    layers = [block.view(getattr(torch, group.dtype))] * len(ids)
    if group.state:
        return PagedState(
            layers, "block head row dim", group.state, layer_ids=ids, total_heads=heads
        )
    return PagedKV(
        layers,
        "block head token dim",
        layer_ids=ids,
        total_heads=heads,
        window=group.window,
        opaque=group.opaque,
        tokens_per_entry=group.tokens_per_entry,
    )


def _time_a_transfer(
    ours: PDConfig, spec: TransferSpec, welcomes: list[wire.Welcome]
) -> tuple[int, float]:
    """Send random bytes under a salt that no prompt has, from a one-rank mirror of the receiver.

    The mirror has the receiver's own fingerprint, since the receiver refuses any other. Return the
    bytes of one transfer, and its seconds.
    """
    on_gpu = ours.pd_buffer_device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    layout = welcomes[0].layout
    groups: list[KVGroup] = []
    for welcome in welcomes:
        if welcome.layout.ranks.tp_rank == 0:  # One rank of each pipeline stage names its layers.
            groups += welcome.layout.groups
    kv = [_mirror(group, device) for group in groups]
    whole = tuple(structs.replace(group, heads=group.total_heads) for group in groups)
    page_bytes = Layout(layout.model, layout.chunk_tokens, whole).page_bytes
    # The transfer takes at most a quarter of the smallest pool, since the receiver is live.
    smallest_pool = min(welcome.pages for welcome in welcomes)
    chunks = max(1, min(_TEST_BYTES // page_bytes, smallest_pool // 4))
    config = dataclasses.replace(
        ours,
        pd_role="sender",
        pd_buffer_size=2 * chunks * page_bytes,
        pd_buffer_device=None if on_gpu else "cpu",
        pd_skip_proxy_notification=True,
    )
    tokens = [0] * (chunks * layout.chunk_tokens)
    # Each table names the one block again and again. A state has just one.
    tables = [[0] if each.state else [0] * len(tokens) for each in kv]
    times = []
    with Sender(config, kv, layout.model, fingerprint=dict(layout.fingerprint)) as sender:
        for _ in range(_TRANSFERS):
            name = f"check-{uuid.uuid4().hex}"
            began = time.monotonic()
            try:
                request = dataclasses.replace(spec, req_id=name)
                sender.send(request, tokens, tables, extras=KeyExtras(salt=name)).result()
                times.append(time.monotonic() - began)
            finally:
                for host, _, port in spec.addresses:
                    probe.ask(host, port, wire.CancelRequest(name), ours.pd_secret, TIMEOUT_S)
        return sender.stats().sent_bytes // len(times), min(times)
