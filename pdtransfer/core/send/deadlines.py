"""How long a request may wait at the sender, and the error with which it then fails."""

from __future__ import annotations

from pdtransfer.core.limits import Limits
from pdtransfer.core.send.outbound import Leg, Outbound
from pdtransfer.errors import DeadlineExceeded, PDError, PeerLost


def renew(request: Outbound, limits: Limits, now: float) -> None:
    """Move the deadline of a request that has made progress."""
    wait_s = limits.lease_s if request.awaits_pull else limits.progress_s
    request.deadline = now + wait_s


def overdue(request: Outbound, limits: Limits, now: float) -> PDError | None:
    """Return the error of a request that has waited too long, or None if it may go on."""
    deadline = request.deadline
    for leg in request.legs_and_turn():
        if leg.closed:
            continue
        if leg.peer is None:
            if now >= leg.started_at + limits.allocation_s:
                return PeerLost(
                    f"{_receiver_of(leg)} did not answer within pd_allocation_timeout_sec: "
                    "check that it is up, its ports, and that both sides have one secret"
                )
            deadline = max(deadline, now + limits.tick_s)
        elif now >= max(leg.peer.heard_at, leg.started_at) + limits.lease_s:
            return PeerLost(f"{_receiver_of(leg)} was silent for pd_lease_sec")
        elif leg.asking:
            # The receiver knows why it makes us wait, so it gets the first word.
            patience_s = max(limits.allocation_s, limits.progress_s) + 2 * limits.heartbeat_s
            deadline = max(deadline, leg.asked_at + patience_s)
    if now < deadline:
        return None
    if request.awaits_pull:
        return DeadlineExceeded("no receiver pulled it within pd_lease_sec")
    return DeadlineExceeded("it made no progress for pd_progress_timeout_sec")


def _receiver_of(leg: Leg) -> str:
    return f"receiver rank {leg.rank} at {leg.address}"
