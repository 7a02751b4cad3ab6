"""What `/health?engines` says: the proxy's view of each engine, which `doctor` reads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import msgspec

from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.fleet.fleet import Fleet


class EngineRow(msgspec.Struct, kw_only=True):
    name: str
    side: Literal["prefiller", "decoder"]
    state: str
    models: list[str]
    version: str | None
    # So many engines of the other side may exchange KV with it.
    partners: int


class Survey(msgspec.Struct, kw_only=True):
    engines: list[EngineRow]
    problems: list[str] = []


def rows(fleet: Fleet, is_paused: Callable[[Engine], bool]) -> list[EngineRow]:
    roster = fleet.roster
    found = []
    for engine in roster.prefillers:
        partners = sum(fleet.pairing.allows(engine, decoder) for decoder in roster.decoders)
        found.append(_row(engine, "prefiller", partners, is_paused(engine)))
    for engine in roster.decoders:
        partners = sum(fleet.pairing.allows(prefiller, engine) for prefiller in roster.prefillers)
        found.append(_row(engine, "decoder", partners, is_paused(engine)))
    return found


def _row(
    engine: Engine, side: Literal["prefiller", "decoder"], partners: int, is_paused: bool
) -> EngineRow:
    troubles = {
        "down": not engine.is_healthy,
        "frozen": engine.is_frozen,
        "starting": not engine.is_introduced,
        "locked": engine.is_locked,
        "failing": engine.breaker.is_open,
        "paused": is_paused,
    }
    return EngineRow(
        name=engine.name,
        side=side,
        state=next((state for state, holds in troubles.items() if holds), "ready"),
        models=sorted(engine.models),
        version=engine.description.version,
        partners=partners,
    )
