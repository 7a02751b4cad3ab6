"""Which engines the proxy has now, and on which side."""

from __future__ import annotations

from dataclasses import dataclass, field

from pdtransfer.proxy.fleet.engine import Engine


@dataclass
class Roster:
    """The `Fleet` writes this record, and the fleet's parts read it."""

    # An engine's key is its URL, with a suffix from data-parallel rank 1 on.
    engines: dict[str, Engine] = field(default_factory=dict)
    prefillers: list[Engine] = field(default_factory=list)
    decoders: list[Engine] = field(default_factory=list)
    # One of the decoders has said that it runs our connector.
    has_connector: bool = False

    def may_describe(self, engine: Engine) -> bool:
        """Tell whether an engine may be sent the completion that asks who it is.

        An LMCache prefiller expects a disagg_spec in every request. So a prefiller is left alone
        until a decoder has shown that the fleet runs our connector.
        """
        return engine.is_decoder or self.has_connector

    def misplaced(self) -> list[str]:
        """Return a message for each engine that is up, but on the wrong side."""
        problems = []
        for side, engines in (("prefiller", self.prefillers), ("decoder", self.decoders)):
            for engine in engines:
                problem = wrong_role(engine, side)
                if engine.is_up and problem:
                    problems.append(problem)
        return problems


def wrong_role(engine: Engine, side: str) -> str | None:
    """Say why an engine cannot serve on this side. Return None if it can."""
    role = engine.description.role
    if side == "prefiller" and role == "receiver":
        verb = "receives"
        kv_role = "kv_producer"
    elif side == "decoder" and role == "sender":
        verb = "sends"
        kv_role = "kv_consumer"
    else:
        return None
    return (
        f"{engine.name} is named as a {side}, but it only {verb} KV. Are --prefiller and --decoder "
        f"swapped? If not, start it with kv_role {kv_role}."
    )
