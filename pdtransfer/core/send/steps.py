"""The life of a step: when its KV may be packed, when its blocks are free, and when it ends."""

from __future__ import annotations

import functools
from typing import Any

from pdtransfer.core.actions import Await, Resolve
from pdtransfer.core.send.outbound import Batch, Leg, Outbound, Step
from pdtransfer.core.send.requests import Requests
from pdtransfer.errors import PDError
from pdtransfer.stats import Stats


class Steps:
    def __init__(self, *, requests: Requests, stats: Stats, out: list[Any]) -> None:
        self._requests = requests
        self._stats = stats
        self._out = out
        # So many steps, of all requests, have not freed their blocks.
        self._unfreed = 0

    def add(self, request: Outbound, step: Step, now: float) -> None:
        step.started_at = now
        request.steps.append(step)
        self._unfreed += 1
        self._requests.touch(request)

    def allow_packing(self, request: Outbound, step: Step, now: float) -> None:
        """Let a step's KV be packed, now or when the engine has computed it."""
        if step.event is None:
            self._computed(request, step, None, now)
        elif request.in_place or self._unfreed == 1:
            # No other step's chunks are left to hold up, so the pack is launched behind the event
            # now, and starts the moment that the step ends.
            request.events.append(step.event)
            self._computed(request, step, None, now)
        else:
            # If packs waited for this event, the chunks of earlier steps would wait with them.
            done = functools.partial(self._computed, request, step)
            self._out.append(Await(event=step.event, done=done))

    def settle(self, request: Outbound, now: float) -> None:
        """End the Futures of the steps that are over."""
        unsettled = []
        for step in request.steps:
            if request.is_over or _is_launched(request, step):
                self._free_blocks(request, step)
                self._end(request, step, now)
            if step.freed and step.ended:
                # The latest step is kept, and its Future's callbacks may lead back to it.
                del step.future
            else:
                unsettled.append(step)
        request.steps = unsettled
        if request.is_over and not unsettled:
            # Cycles would be left to the garbage collector, whose full passes stop the engine.
            request.legs = []
            request.turn = None

    def _computed(self, request: Outbound, step: Step, error: PDError | None, now: float) -> None:
        """The KV that a step covers is in its blocks, or will be before its pack runs."""
        if error:
            self._requests.fail(request, error, now)
            return
        for group in range(step.layer_groups):
            request.computed[group] = max(request.computed[group], step.chunks)
        if step.is_last:
            request.is_computed = True
        self._requests.touch(request)

    def _free_blocks(self, request: Outbound, step: Step) -> None:
        if step.freed or any(_is_within(batch, step) for batch in request.reading):
            return
        step.freed = True
        request.any_freed = True
        self._unfreed -= 1
        self._out.append(Resolve(step.future.blocks_free, None))

    def _end(self, request: Outbound, step: Step, now: float) -> None:
        if step.ended:
            return
        if request.error or all(_has_landed(leg, step) for leg in request.legs):
            step.ended = True
            self._out.append(Resolve(step.future, request.error))
            if step.is_last and not request.error:
                self._stats.observe("send", now - step.started_at)


def _is_within(batch: Batch, step: Step) -> bool:
    """Whether a batch has any of the KV that a step covers."""
    if step.is_last:
        return True
    if batch.chunks[0] >= step.chunks:
        return False
    return any(run.piece.layer_group < step.layer_groups for run in batch.runs)


def _is_launched(request: Outbound, step: Step) -> bool:
    """Whether all that a step covers has been put into batches, or skipped."""
    return bool(request.legs) and all(_is_launched_on(leg, step) for leg in request.legs)


def _is_launched_on(leg: Leg, step: Step) -> bool:
    if leg.closed or leg.peer is None:
        return leg.closed
    end_of_state = step.chunks
    if step.is_last and step.chunks:
        end_of_state += leg.peer.welcome.layout.state_chunks
    for cursor, piece in zip(leg.launched, leg.peer.plan.slices, strict=True):
        end = end_of_state if piece.is_state else step.chunks
        if cursor < end and piece.layer_group < step.layer_groups:
            return False
    return True


def _has_landed(leg: Leg, step: Step) -> bool:
    if step.is_last and not (leg.closed or leg.asked_all):
        return False
    return not any(_is_within(batch, step) for batch in leg.batches.values())
