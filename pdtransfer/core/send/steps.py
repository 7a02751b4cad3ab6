"""When a call of `send` is over, for its caller's blocks and for its Future."""

from __future__ import annotations

from typing import Any

from pdtransfer.core.send.outbound import Batch, BlocksFree, Leg, Outbound, Step, StepEnded
from pdtransfer.stats import Stats


def settle(request: Outbound, is_over: bool, out: list[Any], stats: Stats, now: float) -> None:
    """Tell each call of `send` whether its blocks are free, and whether it has ended."""
    error = request.error
    for step in request.steps:
        if not (error or request.over or _all_launched(request, step)):
            continue
        if not step.freed and not any(_within(batch, step) for batch in request.reading):
            step.freed = request.any_freed = True
            out.append(BlocksFree(step))
        if not step.ended and (error or all(_landed(leg, step) for leg in request.legs)):
            step.ended = True
            out.append(StepEnded(step, error))
            if step.last and not error:
                stats.observe("send", now - step.started_at)
    request.steps = [step for step in request.steps if not (step.freed and step.ended)]
    if not request.steps and is_over:
        # Cycles would be left to the garbage collector, whose full passes stop the engine.
        request.legs, request.turn, request.over = [], None, True


def _within(batch: Batch, step: Step) -> bool:
    return batch.chunks[0] < step.chunks and any(x.layer_group < step.bands for x in batch.slices)


def _all_launched(request: Outbound, step: Step) -> bool:
    return bool(request.legs) and all(_launched(leg, step) for leg in request.legs)


def _launched(leg: Leg, step: Step) -> bool:
    """Whether all that a step covers has been put into batches, or skipped."""
    if leg.closed or leg.peer is None:
        return leg.closed
    return all(
        cursor >= step.chunks or piece.layer_group >= step.bands
        for cursor, piece in zip(leg.launched, leg.peer.plan.slices, strict=True)
    )


def _landed(leg: Leg, step: Step) -> bool:
    if step.last and not (leg.closed or leg.asked_all):
        return False
    return not any(_within(batch, step) for batch in leg.batches.values())
