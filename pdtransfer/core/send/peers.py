"""The sender's view of its receivers: handshakes, heartbeats, and who is still there."""

from __future__ import annotations

import itertools
from collections import Counter
from math import inf
from typing import Any

from msgspec import structs

from pdtransfer.core import messages as wire
from pdtransfer.core.actions import Disconnect, Send
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import Address, Fault
from pdtransfer.core.send.compression import CompressionChoice
from pdtransfer.core.send.outbound import Leg, Peer
from pdtransfer.core.waiting import Pulse
from pdtransfer.errors import IncompatiblePeer, TransferFailed
from pdtransfer.model import sharding
from pdtransfer.model.keys import KeySpace
from pdtransfer.model.layout import Layout

# Writes count as stalled when they have taken so long, plus their time at so slow a rate.
STALL_S = 3.0
_SLOWEST_BYTES_PER_S = 12.5e6


class Peers:
    def __init__(
        self,
        hello: wire.Hello,
        metadata: bytes,
        limits: Limits,
        out: list[Any],
        compression: wire.Compression | None,
    ) -> None:
        assert hello.layout is not None
        self._hello = hello
        self._layout = hello.layout
        self._limits = limits
        self._out = out
        self._metadata = metadata
        self._compression = compression
        self.boot = hello.boot
        self.by_boot: dict[str, Peer] = {}
        self.by_address: dict[Address, Peer] = {}
        # Each handshake that is under way has the time at which it was last sent.
        self.greeting: dict[Address, float] = {}
        # These legs are live at any peer. The key is the transfer's number.
        self.legs: dict[int, Leg] = {}
        # New prompts are keyed as for the latest receiver, so that few are hashed twice.
        self.latest_space = KeySpace(self._layout)
        # The engine's queue has requests with these ids for each address.
        self.promised: dict[Address, Counter[str]] = {}
        # Our engine advances while it takes steps, or is paused. Heartbeats say so.
        self.pulse = Pulse()
        # These peers get a heartbeat at once.
        self._urgent: dict[Peer, None] = {}
        self._next_transfer = 1
        self._next_beat = 1

    # ---- handshakes

    def find(self, address: Address, now: float) -> Peer | None:
        """Return the peer at an address, or None while we are shaking hands with it."""
        peer = self.by_address.get(address)
        if peer is None and now >= self.greeting.get(address, -inf) + self._limits.heartbeat_s:
            self.greeting[address] = now
            hello = structs.replace(self._hello, next_transfer=self._next_transfer)
            greeting = wire.NixlInitRequest(local_meta_bytes=self._metadata, pdtransfer=hello)
            self._out.append(Send(address.host, address.init_port, greeting))
        return peer

    def welcome(self, address: Address, response: wire.NixlInitResponse, now: float) -> Peer:
        del self.greeting[address]
        if response.error:
            raise response.error.error()
        welcome = response.pdtransfer
        if welcome is None:
            raise IncompatiblePeer(f"{address} is not pdtransfer: {wire.STOCK_PEER}")
        # A known peer is planned anew too, since either fingerprint may have changed.
        plan = sharding.plan(self._layout, welcome.layout, self._hello.bands)
        peer = self.by_boot.get(welcome.boot)
        if peer is None:
            peer = Peer(
                welcome=welcome,
                plan=plan,
                space=KeySpace(self._layout, welcome.layout),
                address=address,
                heard_at=now,
                beat_at=now,
                compression=CompressionChoice(self._compression, welcome.compression),
            )
            self.by_boot[welcome.boot] = peer
        peer.address = address
        peer.heard_at = now
        peer.replaced = False
        peer.first_beat = self._next_beat
        self.by_address[address] = peer
        return peer

    def unlink(self, peer: Peer) -> None:
        """Shake hands again before the next request."""
        self._forget_addresses(peer)
        # A rank that we send nothing to could change unnoticed, so it is asked again too.
        for other in list(self.by_address.values()):
            if not (other.plan.slices or other.plan.notifies):
                self._forget_addresses(other)

    def reintroduce(self, layout: Layout) -> None:
        """Shake hands again before the next request to anyone, if our fingerprint has changed."""
        if layout == self._layout:
            return
        self._layout = layout
        self._hello = structs.replace(self._hello, layout=layout)
        self.by_address.clear()
        self.greeting.clear()

    def _forget_addresses(self, peer: Peer) -> None:
        for address, other in list(self.by_address.items()):
            if other is peer:
                del self.by_address[address]

    # ---- legs and their writes

    def begin(self, leg: Leg, peer: Peer, now: float) -> None:
        if not self._is_busy(peer):
            peer.beat_at = now
        leg.peer = peer
        leg.transfer = self._next_transfer
        leg.started_at = now
        self._next_transfer += 1
        peer.live[leg.transfer] = leg
        self.legs[leg.transfer] = leg

    def report(self, leg: Leg, peer: Peer, fault: Fault) -> None:
        """Tell a peer, with a heartbeat, that a leg has failed."""
        peer.failed[leg.transfer] = fault, None
        self._urgent[peer] = None

    def end_if_quiet(self, leg: Leg, peer: Peer) -> None:
        """Show a closed leg as ended in the heartbeats, unless a write of it is under way."""
        if leg.is_writing():
            return
        del peer.live[leg.transfer]
        del self.legs[leg.transfer]
        peer.owed_beat = self._next_beat
        if leg.transfer in peer.failed:
            fault, _ = peer.failed[leg.transfer]
            peer.failed[leg.transfer] = fault, self._next_beat
            self._urgent[peer] = None

    def write_began(self, peer: Peer, nbytes: int, now: float) -> None:
        if not peer.unwritten_bytes:
            peer.wrote_at = now
            peer.compression.link_busy(now)
        peer.unwritten_bytes += nbytes

    def write_ended(self, peer: Peer, nbytes: int, now: float) -> None:
        peer.unwritten_bytes -= nbytes
        peer.wrote_at = now

    def why_stalled(self, peer: Peer, now: float) -> TransferFailed | None:
        """A firewall lets a write hang, while the peer's own ports go on answering."""
        waited_s = now - peer.wrote_at
        usual_s = peer.unwritten_bytes / _SLOWEST_BYTES_PER_S
        if not peer.unwritten_bytes or waited_s < STALL_S + min(usual_s, self._limits.lease_s):
            return None
        return TransferFailed(
            f"the data path to {peer.address} is down: no write has ended for {waited_s:.0f} s. "
            "Open UCX's ports in the firewall, and check UCX_TLS and UCX_NET_DEVICES."
        )

    def send(self, peer: Peer, message: wire.Message) -> None:
        self._out.append(Send(peer.address.host, peer.address.alloc_port, message))

    # ---- heartbeats

    @property
    def has_unheard_failures(self) -> bool:
        return any(peer.failed for peer in self.by_boot.values())

    def hurry_owed_beats(self) -> None:
        for peer in self.by_boot.values():
            if peer.owed_beat:
                self._urgent[peer] = None

    def send_urgent_beats(self, now: float) -> None:
        for peer in self._urgent:
            self._beat(peer, now)
        self._urgent.clear()

    def _is_busy(self, peer: Peer) -> bool:
        return bool(peer.live or peer.owed_beat or peer.address in self.promised)

    def _beat(self, peer: Peer, now: float) -> None:
        if peer.replaced:
            return
        heartbeat = wire.Heartbeat(
            sender=self.boot,
            receiver=peer.welcome.boot,
            beat=self._next_beat,
            next_transfer=self._next_transfer,
            live=list(peer.live),
            failed={transfer: fault for transfer, (fault, _) in peer.failed.items()},
            is_advancing=self.pulse.at > peer.beat_at,
            promised=self._promised_to(peer),
        )
        self.send(peer, heartbeat)
        self._next_beat += 1
        peer.beat_at = now

    def _promised_to(self, peer: Peer) -> list[str]:
        """A request that has begun stays promised until it asks for its first page."""
        begun = [
            leg.request.spec.req_id
            for leg in peer.live.values()
            if leg.request.streamed and leg.is_unannounced()
        ]
        queued = self.promised.get(peer.address, ())
        return list(itertools.islice(itertools.chain(begun, queued), wire.MAX_QUEUED))

    def acknowledge(self, peer: Peer, beat: int) -> None:
        if beat >= peer.owed_beat:
            peer.owed_beat = 0
        for transfer, (_, shown_from) in list(peer.failed.items()):
            if shown_from is not None and beat >= shown_from:
                del peer.failed[transfer]

    def interval_s(self, peer: Peer) -> float:
        return min(self._limits.heartbeat_s, peer.welcome.heartbeat_s)

    def tick(self, now: float) -> None:
        limits = self._limits
        for address in self.promised:
            self.find(address, now)
        for address, sent_at in list(self.greeting.items()):
            if now >= sent_at + limits.allocation_s + limits.heartbeat_s:
                del self.greeting[address]
        for peer in list(self.by_boot.values()):
            memory_s = limits.lease_s + limits.quarantine_s
            is_silent = now >= peer.heard_at + memory_s
            # An idle peer is asked now and then, and dropped only if it does not answer: UCX keeps
            # the sockets of each healthy connection that we drop.
            interval_s = self.interval_s(peer) if self._is_busy(peer) else memory_s / 4
            if not peer.live and (is_silent or peer.replaced):
                self.unlink(peer)
                del self.by_boot[peer.welcome.boot]
                self._out.append(Disconnect(peer.welcome.boot))
            elif now >= peer.beat_at + interval_s:
                self._beat(peer, now)
