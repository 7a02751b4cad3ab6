"""What is wrong with one engine by itself."""

from __future__ import annotations

import aiohttp

from pdtransfer.proxy.fleet.description import Description, Refused, describe
from pdtransfer.proxy.fleet.engine import Engine, EngineFailed
from pdtransfer.proxy.fleet.roster import wrong_role

ANSWER_S = 7.0
_HEALTH_S = 3.0


async def meet(session: aiohttp.ClientSession, engine: Engine, side: str) -> str | None:
    """Ask one engine who it is. Return what is wrong with it, if anything is."""
    who = f"the {side} {engine.name}"
    try:
        status = await engine.call(_health_status(session, engine), _HEALTH_S)
    except EngineFailed as failure:
        return f"{who} does not answer: {failure}. Check the URL, and that vLLM is up."
    if status != 200:
        return f"{who} answers /health with {status}. See its log, and restart it."
    try:
        engine.description = await engine.call(
            describe(session, engine.address, engine.own_headers), ANSWER_S
        )
        if engine.description.is_data_parallel:
            engine.dp_rank = 0
            engine.description = await engine.call(
                describe(session, engine.address, engine.own_headers), ANSWER_S
            )
    except EngineFailed as failure:
        return (
            f"{who} passes /health, but computes nothing ({failure}): a worker is stopped, or "
            "the engine is asleep or overloaded. If it is not busy, restart it."
        )
    except Refused as refusal:
        fix = "Set OPENAI_API_KEY." if refusal.needs_key else "See its log."
        return f"{who} refuses a one-token completion: {refusal}. {fix}"
    if not engine.runs_connector:
        return f"{who} does not run PDTransferConnector. Name it in --kv-transfer-config."
    return wrong_role(engine, side)


def summary(description: Description) -> str:
    text = f"serves {description.model}, role {description.role}"
    ranks = len(description.ping_ports or description.ranks)
    if ranks == 1:
        text += ", 1 rank"
    elif ranks > 1:
        text += f", {ranks} ranks"
    return text


async def _health_status(session: aiohttp.ClientSession, engine: Engine) -> int:
    async with session.get(f"{engine.url}/health") as response:
        return response.status
