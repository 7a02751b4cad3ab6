"""How long a request may wait at the sender, and the error with which it then fails."""

from __future__ import annotations

from pdtransfer.core.limits import Limits
from pdtransfer.core.send.outbound import Leg, Outbound
from pdtransfer.errors import DeadlineExceeded, PDError, PeerLost


def overdue(request: Outbound, limits: Limits, advanced_at: float, now: float) -> PDError | None:
    """Return the error of a request that has waited too long, or None if it may go on.

    The sender's own engine last took a step, or was paused, at `advanced_at`.
    """
    if request.awaits_pull:
        if now < limits.renewed(request.moved_at, request.renewed_at, limits.lease_s):
            return None
        return DeadlineExceeded("no receiver pulled it, or renewed its lease, within pd_lease_sec")
    deadline = request.moved_at + limits.progress_s
    if request.awaits_engine():
        deadline = limits.renewed(request.moved_at, advanced_at, limits.progress_s)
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
            deadline = max(deadline, limits.renewed(leg.asked_at, leg.confirmed_at, patience_s))
    if now < deadline:
        return None
    return DeadlineExceeded("it made no progress for pd_progress_timeout_sec")


def _receiver_of(leg: Leg) -> str:
    return f"receiver rank {leg.rank} at {leg.address}"
