"""How the answers to a load become its row."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from figures import Row
from load.client import Answer, Targets
from load.scenarios import FLOODER, HIGH_PRIORITY, OTHER_TENANT


def summary(answers: Sequence[Answer], targets: Targets, seconds: float) -> Row:
    statuses = [answer.status for answer in answers if answer.status is not None]
    gaps = [
        answer.second_token_s - answer.first_token_s
        for answer in answers
        if answer.first_token_s is not None and answer.second_token_s is not None
    ]
    row = {
        "offered_per_s": round(len(answers) / seconds, 2),
        "good_per_s": round(sum(answer.is_good(targets) for answer in answers) / seconds, 2),
        "200": statuses.count(200),
        "429": statuses.count(429),
        "5xx": sum(status >= 500 for status in statuses),
        "other": sum(status < 500 and status not in (200, 429) for status in statuses),
        "closed": len(answers) - len(statuses),
    }
    row |= _percentiles("first_ms", _first_tokens(answers))
    row |= _percentiles("per_token_ms", (answer.per_token_s for answer in answers))
    row |= _percentiles("second_gap_ms", gaps)
    row["client_late_ms"] = round(1e3 * max(answer.late_s for answer in answers))
    return row | _of_priorities(answers, targets) | _of_tenants(answers)


def of_rush(answers: Sequence[Answer], targets: Targets, start_s: float, end_s: float) -> Row:
    """Count the good answers that began between those times."""
    good = [answer for answer in answers if answer.is_good(targets)]
    begun_at = [answer.request.at_s + (answer.first_token_s or 0.0) for answer in good]
    in_rush = sum(start_s <= at_s < end_s for at_s in begun_at)
    return {"rush_good_per_s": round(in_rush / (end_s - start_s), 2)}


def details(answers: Sequence[Answer]) -> list[Row]:
    """Describe each answer, for a closer look at a load."""
    return [
        vars(answer)
        | {"request": answer.request._asdict() | {"prompt": len(answer.request.prompt)}}
        for answer in answers
    ]


def _of_priorities(answers: Sequence[Answer], targets: Targets) -> Row:
    high = [answer for answer in answers if answer.request.priority == HIGH_PRIORITY]
    if not high:
        return {}
    row = {"high": len(high), "high_good": sum(answer.is_good(targets) for answer in high)}
    return row | _percentiles("high_first_ms", _first_tokens(high))


def _of_tenants(answers: Sequence[Answer]) -> Row:
    """Count the prompts' and the outputs' tokens of each tenant's whole answers."""
    served = {FLOODER: 0, OTHER_TENANT: 0}
    for answer in answers:
        request = answer.request
        if request.tenant and answer.status == 200:
            served[request.tenant] += len(request.prompt) + request.output_tokens
    if not any(served.values()):
        return {}
    fair_share = sum(served.values()) / len(served)
    row: Row = {f"{tenant}_tokens": tokens for tenant, tokens in served.items()}
    return row | {"other_of_fair_share": round(served[OTHER_TENANT] / fair_share, 3)}


def _first_tokens(answers: Sequence[Answer]) -> list[float | None]:
    """A request that was closed before its first token counts with the time that it had waited."""
    return [
        answer.ended_s
        if answer.status is None and answer.first_token_s is None
        else answer.first_token_s
        for answer in answers
    ]


def _percentiles(name: str, seconds: Iterable[float | None]) -> Row:
    known = [1e3 * each for each in seconds if each is not None]
    if not known:
        return {}
    median, p99 = np.percentile(known, [50, 99])
    return {name: round(float(median), 1), f"{name}_p99": round(float(p99), 1)}
