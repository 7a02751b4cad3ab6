"""The receiver's view of its senders: handshakes, heartbeats, and who is still there."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import structs

from pdtransfer.core import messages as wire
from pdtransfer.core.limits import Limits
from pdtransfer.core.messages import STALE, STOCK_PEER, Fault
from pdtransfer.core.receive.inbound import IncomingLeg, Session
from pdtransfer.core.receive.requests import Requests
from pdtransfer.core.states import InboundState
from pdtransfer.errors import IncompatiblePeer, PDError, PeerLost, PoolFull
from pdtransfer.model import sharding
from pdtransfer.model.layout import Layout


class Sessions:
    def __init__(
        self,
        *,
        welcome: wire.Welcome,
        metadata: bytes,
        limits: Limits,
        requests: Requests,
        is_gone: Callable[[wire.Process], bool],
    ) -> None:
        """`is_gone` is true only of a process that is known to have ended."""
        self.welcome = welcome
        self._metadata = metadata
        self._limits = limits
        self._requests = requests
        self._is_gone = is_gone
        self.by_boot: dict[str, Session] = {}
        # Whoever asks the receiver to describe itself is told why the latest sender was refused.
        self._last_refusal: Fault | None = None

    def find(self, sender: str, receiver: str, now: float) -> Session | None:
        """Return the session that a message names, and renew its lease."""
        if receiver != self.welcome.boot:
            return None
        session = self.by_boot.get(sender)
        if session is None or session.seen_gone:
            return None
        session.heard_at = now
        return session

    def is_live(self, sender: str, transfer: int, now: float) -> bool:
        session = self.by_boot.get(sender)
        if session is None or session.has_ended(transfer):
            return False
        return now - session.heard_at < self._limits.lease_s

    def reintroduce(self, layout: Layout) -> None:
        """Take a layout with a new fingerprint, which each sender's next transfer must match."""
        self.welcome = structs.replace(self.welcome, layout=layout)

    def greet(self, hello: wire.Hello | None, now: float) -> wire.NixlInitResponse:
        try:
            hello = _checked(hello)
            if hello.layout is not None:
                self._open(hello, hello.layout, now)
        except PDError as error:
            self._requests.note_failure("", error)
            self._last_refusal = Fault.of(error)
            return wire.NixlInitResponse(
                remote_agent_name=str(error), remote_meta_bytes=b"", error=self._last_refusal
            )
        # A hello with no layout only asks the receiver to describe itself.
        is_sender = hello.layout is not None
        if is_sender:
            self._last_refusal = None
        return wire.NixlInitResponse(
            remote_agent_name=self.welcome.boot,
            remote_meta_bytes=self._metadata if is_sender else b"",
            pdtransfer=self.welcome,
            error=self._last_refusal,
        )

    def answer_beat(self, beat: wire.Heartbeat, now: float) -> wire.HeartbeatResponse:
        """Learn which of a sender's transfers have failed or ended, and say which failed here."""
        session = self.find(beat.sender, beat.receiver, now)
        if session is None:
            return wire.HeartbeatResponse(receiver=beat.receiver, beat=beat.beat, error=STALE)
        if beat.beat > session.beat:
            session.beat = beat.beat
            session.next_transfer = beat.next_transfer
            session.live = frozenset(beat.live)
        if beat.is_advancing:
            session.advanced_at = now
        failed = {}
        waiting = self._requests.turnstile.waiting_transfers(session.boot)
        for leg in list(session.legs.values()):
            inbound = leg.inbound
            if leg.transfer in beat.failed and inbound.state is InboundState.OPEN:
                self._requests.fail(inbound, beat.failed[leg.transfer].error(), now)
            if session.has_ended(leg.transfer):
                self._stop(leg)
            elif inbound.fault:
                failed[leg.transfer] = inbound.fault
            elif leg.ask or leg.waiter:
                waiting.append(leg.transfer)
            elif beat.is_advancing and inbound.load and not inbound.load.busy:
                # The load waits for a sender that advances, so its blocks will come back.
                self._requests.pulse.at = now
        return wire.HeartbeatResponse(
            receiver=beat.receiver, beat=beat.beat, failed=failed, waiting=waiting
        )

    def tick(self, now: float) -> None:
        limits = self._limits
        for session in list(self.by_boot.values()):
            silent_s = now - session.heard_at
            rank = session.layout.ranks.rank
            if session.seen_gone:
                # A tick has passed since it was seen gone, so its last bytes have landed.
                self._forget(session)
            elif silent_s > limits.heartbeat_s and self._has_exited(session):
                session.seen_gone = True
                self._lose(session, PeerLost(f"the process of sender rank {rank} ended"), now)
            elif silent_s >= limits.lease_s:
                error = PeerLost(f"sender rank {rank} was silent for pd_lease_sec")
                self._lose(session, error, now)
                if silent_s >= limits.lease_s + limits.quarantine_s:
                    del self.by_boot[session.boot]

    def _open(self, hello: wire.Hello, layout: Layout, now: float) -> None:
        plan = sharding.plan(layout, self.welcome.layout, hello.bands)
        if known := self.by_boot.get(hello.boot):
            # The sender's fingerprint may be new.
            known.layout = layout
            return
        if len(self.by_boot) >= wire.MAX_SENDERS:
            self._drop_idlest()
        self.by_boot[hello.boot] = Session(
            boot=hello.boot,
            layout=layout,
            plan=plan,
            process=hello.process,
            heard_at=now,
            first_transfer=hello.next_transfer,
        )

    def _drop_idlest(self) -> None:
        idle = [session for session in self.by_boot.values() if not session.legs]
        if not idle:
            raise PoolFull(f"the receiver is busy with {wire.MAX_SENDERS} other senders")
        idlest = min(idle, key=lambda session: session.heard_at)
        del self.by_boot[idlest.boot]

    def _has_exited(self, session: Session) -> bool:
        return session.process is not None and self._is_gone(session.process)

    def _stop(self, leg: IncomingLeg) -> None:
        """The leg's sender has no write under way for it, and will post none."""
        inbound = leg.inbound
        del leg.session.legs[leg.transfer]
        leg.stopped = True
        leg.ask = None
        leg.waiter = None
        if inbound.state is InboundState.ENDED:
            self._requests.review_quarantine(inbound)
        if inbound.all_joined and all(each.stopped for each in inbound.legs):
            # This breaks a cycle, which would be left to the garbage collector.
            inbound.legs = []

    def _lose(self, session: Session, error: PDError, now: float) -> None:
        for leg in session.legs.values():
            if leg.inbound.state is InboundState.OPEN:
                self._requests.fail(leg.inbound, error, now)

    def _forget(self, session: Session) -> None:
        for leg in list(session.legs.values()):
            self._stop(leg)
        del self.by_boot[session.boot]


def _checked(hello: wire.Hello | None) -> wire.Hello:
    if hello is None:
        raise IncompatiblePeer(STOCK_PEER)
    if hello.version != wire.VERSION:
        raise IncompatiblePeer(
            f"the sender speaks protocol {hello.version} and the receiver {wire.VERSION}: "
            "upgrade the older one"
        )
    return hello
