"""Sends one prompt through a pair, and compares the answer with the decoder's own.

A fingerprint knows only the causes that we thought of. This finds any difference between the two
models, and any break in the way between them, before a client does.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import aiohttp

from pdtransfer.proxy.description import TOP_LOGPROBS, Refused, complete, top_logprobs
from pdtransfer.proxy.engine import Engine, EngineFailed
from pdtransfer.proxy.reports import Reports, disagg_spec
from pdtransfer.runtime.proxy_link import ProxyLink

ARRIVAL_S = 5.0
_ANSWER_S = 60.0
# What comes next depends on the whole text, so that wrong KV anywhere in it shows.
_PROMPT = (
    "Harbour log. The ferry Marigold left at six with 41 passengers and a cargo of lemons. The tug "
    "Bruno towed a barge of gravel to the north pier. At noon the trawler Ida came in with 17 "
    "crates of herring, and the pilot reported fog beyond the lighthouse. The night watch was kept "
    "by the keeper and her dog. Summary: the ferry's cargo, the trawler's name and its catch were"
)


class CanaryFailed(Exception):
    """It says what is wrong, and the fix."""


class NothingArrived(CanaryFailed):
    pass


class Canary:
    def __init__(
        self, session: aiohttp.ClientSession, link: ProxyLink, reports: Reports, tolerance: float
    ) -> None:
        self._session, self._link, self._reports = session, link, reports
        self._tolerance = tolerance

    async def try_pair(self, prefiller: Engine, decoder: Engine) -> float | None:
        """How far the answers differ, or None if the decoder gives no logprobs to compare."""
        body = {"prompt": _PROMPT, "max_tokens": 3, "temperature": 0, "logprobs": TOP_LOGPROBS}
        try:
            alone = top_logprobs(await self._complete(decoder, decoder, body | _salt()))
        except Refused as refusal:
            if refusal.status < 500 and refusal.status != 429:
                return None
            raise CanaryFailed(f"the decoder fails by itself: {refusal}") from None
        if not alone:
            return None
        prefilled, decoded = map(top_logprobs, await self.send(prefiller, decoder, body))
        distance = distance_of(alone, decoded)
        if prefilled and "stops_short" in prefiller.description.features:
            prefilled = await self._first_token(prefiller, decoder, body)
        # A fine-tune shows more in the prefiller's own first token than through its KV. An engine
        # that is set to give logits in place of logprobs is not compared so.
        if prefilled and all(x <= 0 for row in (prefilled[0], alone[0]) for x in row.values()):
            distance = max(distance, distance_of(alone[:1], prefilled[:1]))
        if distance > self._tolerance:
            raise CanaryFailed(
                f"the models differ: their logprobs are {distance:.2g} apart. Serve the same "
                "weights with the same settings on both sides. If they are the same, and only "
                "round differently, raise the proxy's --canary-tolerance."
            )
        return distance

    async def send(self, prefiller: Engine, decoder: Engine, body: dict[str, Any]) -> list[Any]:
        """The prefiller's reply, and the decoder's from its KV. The transfer is staged, so that a
        long queue at the decoder does not look like a broken link."""
        req_id, body, has_loaded = f"canary.{os.urandom(8).hex()}", body | _salt(), False
        spec = disagg_spec(req_id, decoder.ranks, prefiller.facing_host, self._link.port)
        prefill = body | {"max_tokens": 1, "kv_transfer_params": {"disagg_spec": spec}}
        if not prefiller.description.has_logprobs:
            prefill.pop("logprobs", None)
        side = "prefiller"
        try:
            with self._reports.expect([req_id], len(decoder.ranks)) as arrival:
                first = await self._complete(prefiller, decoder, prefill)
                try:
                    await prefiller.call(arrival.wait(), ARRIVAL_S, watched=True)
                except EngineFailed as failure:
                    if failure.cause != "timeout":
                        raise CanaryFailed(f"the prefiller failed: {failure}") from None
                    raise NothingArrived(
                        f"no KV was reported within {ARRIVAL_S:g} s: the data path is blocked, or "
                        f"the way to {prefiller.facing_host}:{self._link.port} for reports. Open "
                        "the decoder's ports and UCX's to the prefiller; `pdtransfer doctor` "
                        "tells which."
                    ) from None
            if arrival.failure:
                raise CanaryFailed(f"the transfer failed: {arrival.failure.message}")
            side, params = "decoder", {"do_remote_prefill": True, "pd_req_id": req_id}
            reply = await self._complete(decoder, decoder, body | {"kv_transfer_params": params})
            has_loaded = True
            return [first, reply]
        except Refused as refusal:
            raise CanaryFailed(f"the {side} refused a transfer: {refusal}") from None
        finally:
            for rank in () if has_loaded else decoder.ranks:
                self._link.cancel(rank.host, rank.alloc_port, req_id)

    async def _first_token(
        self, prefiller: Engine, decoder: Engine, body: dict[str, Any]
    ) -> list[dict[str, float]]:
        """Of a prefiller that leaves out the prompt's last token when it sends."""
        try:
            reply = await self._complete(prefiller, decoder, body | {"max_tokens": 1} | _salt())
        except Refused as refusal:
            raise CanaryFailed(f"the prefiller fails by itself: {refusal}") from None
        return top_logprobs(reply)

    async def _complete(self, engine: Engine, decoder: Engine, body: dict[str, Any]) -> Any:
        """Under the decoder's name for the model, which clients will use with both."""
        body = body | ({"model": model} if (model := decoder.description.model) else {})
        work = complete(self._session, engine.address, engine.own_headers, body)
        try:
            return await engine.call(work, _ANSWER_S)
        except EngineFailed as failure:
            raise CanaryFailed(f"{engine.name} failed: {failure}") from None


def distance_of(ours: Sequence[dict[str, float]], theirs: Sequence[dict[str, float]]) -> float:
    """The mean change in the likeliest tokens' logprobs, as far as both chose the same tokens."""
    changes = []
    for one, other in zip(ours, theirs, strict=False):
        if not one.keys() & other.keys():
            return float("inf")
        for token in one | other:
            if token in one and token in other:
                changes.append(abs(one[token] - other[token]))
            else:  # it lies somewhere below the least likely that the other side shows
                has, lacks = (one, other) if token in one else (other, one)
                changes.append(max(0.0, has[token] - min(lacks.values())))
        if max(one, key=one.__getitem__) != max(other, key=other.__getitem__):
            break
    return fmean(changes) if changes else float("inf")


def _salt() -> dict[str, Any]:
    """So that no cache answers, and each byte has to travel."""
    return {"cache_salt": os.urandom(8).hex()}
