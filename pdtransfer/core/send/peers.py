"""The sender's view of its receivers: handshakes, heartbeats, and who is still there."""

from __future__ import annotations

from typing import Any

from msgspec import structs

from pdtransfer.core import messages as wire
from pdtransfer.core.actions import Disconnect, Send
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import Address, Fault
from pdtransfer.core.send.compression import CompressionChoice
from pdtransfer.core.send.outbound import Leg, Peer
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
        self.by_boot: dict[str, Peer] = {}
        self.by_address: dict[Address, Peer] = {}
        self.greeting: dict[Address, float] = {}  # handshakes under way, and when last sent
        self.legs: dict[int, Leg] = {}  # live at any peer, by transfer
        self._next_transfer = 1
        self._next_beat = 1

    def find(self, address: Address, now: float) -> Peer | None:
        """The peer at an address, or None while we are shaking hands with it."""
        peer = self.by_address.get(address)
        if peer is None and now >= self.greeting.get(address, -1e18) + self._limits.heartbeat_s:
            self.greeting[address] = now
            hello = structs.replace(self._hello, next_transfer=self._next_transfer)
            greeting = wire.NixlInitRequest(self._metadata, hello)
            self._out.append(Send(address.host, address.init_port, greeting))
        return peer

    def welcome(self, address: Address, response: wire.NixlInitResponse, now: float) -> Peer:
        del self.greeting[address]
        if response.error:
            raise response.error.error()
        welcome = response.pdtransfer
        if welcome is None:
            raise IncompatiblePeer(f"{address} is not pdtransfer: {wire.STOCK_PEER}")
        # Planned anew for a known peer too, since either fingerprint may have changed.
        plan = sharding.plan(self._layout, welcome.layout, self._hello.bands)
        peer = self.by_boot.get(welcome.boot)
        if peer is None:
            space = KeySpace(self._layout, welcome.layout)
            choice = CompressionChoice(self._compression, welcome.compression)
            peer = Peer(
                welcome=welcome,
                plan=plan,
                space=space,
                address=address,
                heard_at=now,
                beat_at=now,
                compression=choice,
            )
            self.by_boot[welcome.boot] = peer
        peer.address = address
        peer.heard_at = now
        peer.replaced = False
        peer.first_beat = self._next_beat
        self.by_address[address] = peer
        return peer

    def unlink(self, peer: Peer) -> None:
        """Shake hands again before the next request.

        Ranks that we send nothing to could change unnoticed, so they are asked again too.
        """
        for address, other in list(self.by_address.items()):
            if other is peer or not (other.plan.slices or other.plan.notifies):
                del self.by_address[address]

    def reintroduce(self, layout: Layout) -> None:
        """Our fingerprint has changed: shake hands again before the next request to anyone."""
        self._layout, self._hello = layout, structs.replace(self._hello, layout=layout)
        self.by_address.clear()
        self.greeting.clear()

    def begin(self, leg: Leg, peer: Peer, now: float) -> None:
        if not peer.live and not peer.owed_beat:
            peer.beat_at = now
        leg.peer = peer
        leg.transfer = self._next_transfer
        leg.started_at = now
        self._next_transfer += 1
        peer.live[leg.transfer] = self.legs[leg.transfer] = leg

    def report(self, leg: Leg, peer: Peer, fault: Fault) -> None:
        peer.failed[leg.transfer] = fault, None

    def end(self, leg: Leg, peer: Peer) -> None:
        """The leg has no write under way, and will post none."""
        del peer.live[leg.transfer], self.legs[leg.transfer]
        peer.owed_beat = self._next_beat
        if leg.transfer in peer.failed:
            peer.failed[leg.transfer] = peer.failed[leg.transfer][0], self._next_beat

    def write_began(self, peer: Peer, nbytes: int, now: float) -> None:
        if not peer.unwritten_bytes:
            peer.wrote_at = now
            peer.compression.link_busy(now)
        peer.unwritten_bytes += nbytes

    def write_ended(self, peer: Peer, nbytes: int, now: float) -> None:
        peer.unwritten_bytes = peer.unwritten_bytes - nbytes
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

    def beat(self, peer: Peer, now: float) -> None:
        if peer.replaced:
            return
        failed = {transfer: fault for transfer, (fault, _) in peer.failed.items()}
        names = self._hello.boot, peer.welcome.boot
        live = list(peer.live)
        self.send(peer, wire.Heartbeat(*names, self._next_beat, self._next_transfer, live, failed))
        self._next_beat += 1
        peer.beat_at = now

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
        for address, sent_at in list(self.greeting.items()):
            if now >= sent_at + limits.allocation_s + limits.heartbeat_s:
                del self.greeting[address]
        for peer in list(self.by_boot.values()):
            memory_s = limits.lease_s + limits.quarantine_s
            silent = now >= peer.heard_at + memory_s
            # An idle peer is asked now and then, and dropped only if it does not answer: UCX keeps
            # the sockets of each healthy connection that we drop.
            busy = peer.live or peer.owed_beat
            interval_s = self.interval_s(peer) if busy else memory_s / 4
            if not peer.live and (silent or peer.replaced):
                self.unlink(peer)
                del self.by_boot[peer.welcome.boot]
                self._out.append(Disconnect(peer.welcome.boot))
            elif now >= peer.beat_at + interval_s:
                self.beat(peer, now)
