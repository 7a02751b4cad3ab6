"""When a step is over, for its caller's blocks and for its Future."""

from __future__ import annotations

from typing import Any

from pdtransfer.core.actions import Resolve
from pdtransfer.core.send.outbound import Batch, Leg, Outbound, Step
from pdtransfer.stats import Stats


def settle(request: Outbound, out: list[Any], stats: Stats, now: float) -> int:
    """End the Futures of the steps that are over. Returns how many have freed their blocks now."""
    error = request.error
    freed = 0
    for step in request.steps:
        if not (request.is_over or _all_launched(request, step)):
            continue
        if not step.freed and not any(_within(batch, step) for batch in request.reading):
            step.freed = request.any_freed = True
            freed += 1
            out.append(Resolve(step.future.blocks_free, None))
        if not step.ended and (error or all(_landed(leg, step) for leg in request.legs)):
            step.ended = True
            out.append(Resolve(step.future, error))
            if step.is_last and not error:
                stats.observe("send", now - step.started_at)
    request.steps = [step for step in request.steps if not (step.freed and step.ended)]
    if not request.steps and request.is_over:
        # Cycles would be left to the garbage collector, whose full passes stop the engine.
        request.legs = []
        request.turn = None
    return freed


def _within(batch: Batch, step: Step) -> bool:
    groups = (run.piece.layer_group for run in batch.runs)
    return step.is_last or (batch.chunks[0] < step.chunks and min(groups) < step.layer_groups)


def _all_launched(request: Outbound, step: Step) -> bool:
    return bool(request.legs) and all(_launched(leg, step) for leg in request.legs)


def _launched(leg: Leg, step: Step) -> bool:
    """Whether all that a step covers has been put into batches, or skipped."""
    if leg.closed or leg.peer is None:
        return leg.closed
    states = leg.peer.welcome.layout.state_chunks if step.is_last and step.chunks else 0
    return all(
        cursor >= step.chunks + states * piece.is_state or piece.layer_group >= step.layer_groups
        for cursor, piece in zip(leg.launched, leg.peer.plan.slices, strict=True)
    )


def _landed(leg: Leg, step: Step) -> bool:
    if step.is_last and not (leg.closed or leg.asked_all):
        return False
    return not any(_within(batch, step) for batch in leg.batches.values())
