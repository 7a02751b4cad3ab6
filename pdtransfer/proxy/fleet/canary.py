"""Sends a prompt through a pair, and compares the answer with the decoder's own.

A fingerprint knows only the causes that we thought of. This finds any difference between the two
models, and any break in the way between them, before a client does.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import aiohttp

from pdtransfer import contract
from pdtransfer.proxy.fleet.agreement import TokenTally, distance_of, top_logprobs
from pdtransfer.proxy.fleet.description import Refused, complete
from pdtransfer.proxy.fleet.engine import Engine, EngineFailed
from pdtransfer.proxy.fleet.patience import Patience, is_only_busy
from pdtransfer.proxy.fleet.reports import Arrival, Reports
from pdtransfer.proxy.http import descriptors
from pdtransfer.runtime.network.proxy_link import ProxyLink

T = TypeVar("T")

ARRIVAL_S = 5.0
ANSWER_S = 60.0
# A request that a full engine turns away is repeated at this interval, for so long.
BUSY_PAUSE_S = 0.25
BUSY_S = 3.0
_TOP_LOGPROBS = 5
_LOGPROB_TOKENS = 3
# Without logprobs, so many beginnings of the prompt are each answered with so many tokens.
_BEGINNINGS = 16
_ANSWER_TOKENS = 12
_BEGINNINGS_AT_ONCE = 4
_SPECIAL_TOKENS = 4  # A tokenizer may add them to a prompt.
# What comes next depends on the whole text, so that wrong KV anywhere in it shows.
_PROMPT = (
    "Harbour log. The ferry Marigold left at six with 41 passengers and a cargo of lemons. The tug "
    "Bruno towed a barge of gravel to the north pier. At noon the trawler Ida came in with 17 "
    "crates of herring, and the pilot reported fog beyond the lighthouse. The night watch was kept "
    "by the keeper and her old dog. Summary: the ferry's cargo, the trawler's name and its catch "
    "were"
)
_CHAT = [
    {"role": "system", "content": "Harbour log."},
    {"role": "user", "content": "Fog?"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "Where?"},
]


class CanaryFailed(Exception):
    """The pair has not been shown to be sound. The message says why, and the fix."""


class TooBusy(CanaryFailed):
    """Load has kept the canary from its end, which shows nothing wrong with the pair."""


class NothingArrived(CanaryFailed):
    """The prefiller has answered, but no report of its KV has come."""


class MayBeUnfit(CanaryFailed):
    """An engine has refused a chat as a bad request."""


class MayLackLogprobs(CanaryFailed):
    """An engine has answered as one does that is set to give no logprobs."""


class _Replies(NamedTuple):
    prefilled: Any
    # The decoder has computed this reply from the prefiller's KV.
    decoded: Any


class Canary:
    def __init__(
        self, session: aiohttp.ClientSession, link: ProxyLink, reports: Reports, tolerance: float
    ) -> None:
        self._session = session
        self._link = link
        self._reports = reports
        self._tolerance = tolerance
        self._patience = Patience(session, link)

    async def try_pair(self, prefiller: Engine, decoder: Engine) -> str:
        """Return how well the answers agree. Unless they were compared, raise CanaryFailed."""
        try:
            agreement = await self.compare_logprobs(prefiller, decoder)
        except MayLackLogprobs:
            agreement = await self.compare_tokens(prefiller, decoder)
        await self.compare_chats(prefiller, decoder)
        return agreement

    async def compare_chats(self, prefiller: Engine, decoder: Engine) -> None:
        """Raise CanaryFailed unless both engines make the same prompt of a conversation."""
        if not decoder.description.is_vllm:
            return
        for messages in (_CHAT, _CHAT[1:]):  # Some templates take no system message.
            body = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
            try:
                theirs = await self._alone(decoder, decoder, body)
            except MayBeUnfit:  # The model may have no template, or too short a context.
                continue
            if prefiller.runs_connector:
                ours = await self._alone(prefiller, decoder, body)
            else:  # LMCache's prefiller takes no request that it does not send on.
                ours, _ = await self.send(prefiller, decoder, body)
            if _prompt_of(ours) != _prompt_of(theirs):
                raise CanaryFailed(
                    "the engines make different prompts of one chat. Give both the same "
                    "--chat-template, tokenizer and template arguments, and the same date."
                )
            return

    async def compare_logprobs(self, prefiller: Engine, decoder: Engine) -> str:
        prompt, tokens = _fitted(prefiller, decoder, _LOGPROB_TOKENS)
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "logprobs": _TOP_LOGPROBS}
        alone = _logprobs_of(await self._alone(decoder, decoder, body))
        prefilled, decoded = await self.send(prefiller, decoder, body)
        if contract.STOPS_SHORT in prefiller.description.features:
            # The prefill that was sent left out the prompt's last token, so it answered another.
            prefilled = await self._alone(prefiller, decoder, body | {"max_tokens": 1})
        through_kv = distance_of(alone, _logprobs_of(decoded))
        # A fine-tune shows more in the prefiller's own first token than through its KV.
        own = distance_of(alone, _logprobs_of(prefilled))
        distance = max(through_kv, own)
        self._judge(distance, f"their logprobs are {distance:.2g} apart")
        return f"the logprobs agree within {distance:.2g}"

    async def compare_tokens(self, prefiller: Engine, decoder: Engine) -> str:
        """Count how often the tokens differ, since rounding decides a tie now and then."""
        prompt, tokens = _fitted(prefiller, decoder, _ANSWER_TOKENS)
        own = TokenTally()
        through_kv = TokenTally()

        async def compare(beginning: str) -> None:
            body = {
                "prompt": beginning,
                "max_tokens": tokens,
                "temperature": 0,
                "ignore_eos": True,
                "skip_special_tokens": False,
            }
            alone = _text_of(await self._alone(decoder, decoder, body))
            prefilled, decoded = await self.send(prefiller, decoder, body)
            through_kv.add(alone, _text_of(decoded), tokens)
            if prefiller.runs_connector:
                reply = await self._alone(prefiller, decoder, body)
                own.add(alone, _text_of(reply), tokens)
            else:  # LMCache's prefiller takes no request that it does not send on.
                own.add(alone, _text_of(prefilled), 1)

        beginnings = _beginnings(prompt)
        for first in range(0, len(beginnings), _BEGINNINGS_AT_ONCE):
            batch = beginnings[first : first + _BEGINNINGS_AT_ONCE]
            # A failure is raised only once the whole batch has ended, so that nothing runs on.
            errors = await asyncio.gather(*map(compare, batch), return_exceptions=True)
            for error in errors:
                if error is not None:
                    raise error
        if not (own.compared and through_kv.compared):
            raise CanaryFailed("nothing was compared: the answers are empty. See the engines' logs")
        worse = max(own, through_kv, key=lambda tally: (tally.distance, tally.splits))
        found = f"{worse.splits} of {worse.compared} tokens differ"
        self._judge(worse.distance, f"{found}, which counts as {worse.distance:.2g}")
        return f"there are no logprobs, and {found}"

    async def send(self, prefiller: Engine, decoder: Engine, body: dict[str, Any]) -> _Replies:
        """Send one completion through the pair, and return both engines' replies.

        The transfer is always staged, so that a long queue at the decoder is not taken for a fault.
        """
        return await _until_let_in(lambda: self._send_once(prefiller, decoder, body))

    async def _alone(self, engine: Engine, decoder: Engine, body: dict[str, Any]) -> Any:
        """Return one engine's own reply."""
        return await _until_let_in(lambda: self._complete(engine, decoder, _salted(body)))

    async def _send_once(
        self, prefiller: Engine, decoder: Engine, body: dict[str, Any]
    ) -> _Replies:
        req_id = f"canary.{os.urandom(8).hex()}"
        body = _salted(body)
        if not decoder.runs_connector:
            # LMCache finds the KV by its keys, and its ports would stop for good at a cancel.
            prefilled = await self._prefill(prefiller, decoder, body, req_id)
            return _Replies(prefilled, decoded=await self._complete(decoder, decoder, body))
        try:
            prefilled = await self._prefill(prefiller, decoder, body, req_id)
            return _Replies(prefilled, decoded=await self._load(decoder, body, req_id))
        except BaseException:
            if decoder.runs_connector:  # It may have restarted as another engine by now.
                for rank in decoder.ranks:
                    self._link.cancel(rank.host, rank.alloc_port, req_id)
            raise

    async def _prefill(
        self, prefiller: Engine, decoder: Engine, body: dict[str, Any], req_id: str
    ) -> Any:
        """Return the prefiller's reply, once its KV has reached the decoder."""
        proxy = (prefiller.facing_host, self._link.port)
        spec = contract.disagg_spec(req_id, decoder.ranks, proxy=proxy, is_streamed=False)
        params = contract.RequestParams(disagg_spec=spec)
        body = body | {"max_tokens": 1, contract.FIELD: params.to_dict()}
        with self._reports.expect([req_id], len(decoder.ranks)) as arrival:
            reply = await self._complete(prefiller, decoder, body)
            await self._await_report(prefiller, decoder, arrival)
        if report := arrival.failure:
            has_waited = report.code == "timeout" and await self._patience.is_full(decoder)
            kind = TooBusy if report.code == "full" or has_waited else CanaryFailed
            raise kind(f"the transfer failed: {report.message}")
        return reply

    async def _await_report(self, prefiller: Engine, decoder: Engine, arrival: Arrival) -> None:
        """A full decoder gets longer, since other requests' KV may fill its pool."""
        deadline = monotonic() + ANSWER_S
        while monotonic() < deadline:
            try:
                return await prefiller.call(arrival.wait(), ARRIVAL_S, has_connection=False)
            except EngineFailed as failure:
                if failure.cause != "timeout":
                    raise CanaryFailed(f"the prefiller failed: {failure}") from None
            if descriptors.are_short():
                raise TooBusy(descriptors.ADVICE)
            if not await self._patience.is_full(decoder) and not arrival.ended_at:
                raise self._nothing_arrived(prefiller)
        raise TooBusy(f"the decoder is full, and no KV was reported within {ANSWER_S:g} s")

    def _nothing_arrived(self, prefiller: Engine) -> NothingArrived:
        port = self._link.port
        if prefiller.runs_connector:
            hint = "`pdtransfer doctor` tells which"
        else:
            hint = f"its pd_proxy_port must be {port}"
        return NothingArrived(
            f"no KV was reported within {ARRIVAL_S:g} s: the data path is blocked, or the way to "
            f"{prefiller.facing_host}:{port} for reports. Open the decoder's ports and UCX's to "
            f"the prefiller; {hint}."
        )

    async def _load(self, decoder: Engine, body: dict[str, Any], req_id: str) -> Any:
        """Return the decoder's reply, once it is known to have loaded the KV.

        A decoder whose load fails computes the prompt, and would then agree with itself.
        """
        params = contract.RequestParams(
            do_remote_prefill=True, pd_req_id=req_id, pd_count_loaded=True
        )
        began = monotonic()
        reply = await self._complete(decoder, decoder, body | {contract.FIELD: params.to_dict()})
        if contract.ReplyParams.in_reply(reply).pd_loaded_tokens == 0:
            if monotonic() - began > ARRIVAL_S:
                raise TooBusy("the decoder took so long that the KV's lease may have ended")
            raise CanaryFailed(
                "the KV arrived, but the decoder loaded none of it, and computed the prompt. "
                "Its log says why. Both engines must have the same tokenizer."
            )
        return reply

    async def _complete(self, engine: Engine, decoder: Engine, body: dict[str, Any]) -> Any:
        """Ask an engine, under the decoder's name for the model, which clients use with both."""
        if decoder.description.model:
            body = body | {"model": decoder.description.model}
        work = complete(self._session, engine.address, engine.own_headers, body)
        side = "decoder" if engine is decoder else "prefiller"
        try:
            return await self._patience.call(engine, work, ANSWER_S)
        except EngineFailed as failure:
            kind = TooBusy if is_only_busy(failure) else CanaryFailed
            raise kind(f"nothing was compared: the {side} failed: {failure}") from None
        except Refused as refusal:
            message = f"nothing was compared: the {side} refused: {refusal}"
            if is_only_busy(refusal):
                raise TooBusy(message) from None
            if refusal.status == 400 and "logprobs" in body:
                raise MayLackLogprobs(message) from None
            if refusal.status in (400, 404) and "messages" in body:
                raise MayBeUnfit(message) from None
            raise CanaryFailed(message) from None

    def _judge(self, distance: float, finding: str) -> None:
        if distance > self._tolerance:
            raise CanaryFailed(
                f"the models differ: {finding}. Serve the same weights with the same settings on "
                "both sides. If they are the same, and only round differently, raise the proxy's "
                "--canary-tolerance."
            )


async def _until_let_in(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat one step, since full engines would seldom let in all of a canary's in a row."""
    deadline = monotonic() + BUSY_S
    while monotonic() < deadline:
        with contextlib.suppress(TooBusy):
            return await attempt()
        await asyncio.sleep(BUSY_PAUSE_S)
    return await attempt()


def _fitted(prefiller: Engine, decoder: Engine, tokens: int) -> tuple[str, int]:
    """Return as much of the prompt, and of an answer of so many tokens, as both engines take."""
    contexts = [engine.description.max_tokens for engine in (prefiller, decoder)]
    known = [context for context in contexts if context]
    if not known:
        return _PROMPT, tokens
    context = min(known)
    tokens = max(1, min(tokens, context // 4))
    # No tokenizer makes more than one token of an ASCII character.
    letters = max(1, context - tokens - _SPECIAL_TOKENS)
    return _PROMPT[:letters].rstrip(), tokens


def _beginnings(prompt: str) -> list[str]:
    """Cut the prompt after evenly spaced words, from the whole of it down."""
    words = prompt.split()
    step = max(1, len(words) // _BEGINNINGS)
    lengths = range(len(words), 1, -step)[:_BEGINNINGS]
    return [" ".join(words[:length]) for length in lengths]


def _logprobs_of(reply: Any) -> list[dict[str, float]]:
    rows = top_logprobs(reply)
    # An engine may be set to give logits in their place.
    if not rows or any(value > 0 for row in rows for value in row.values()):
        raise MayLackLogprobs("an answer has no logprobs")
    return rows


def _text_of(reply: Any) -> str:
    match reply:
        case {"choices": [{"text": str(text)}]}:
            return text
    raise CanaryFailed("nothing was compared: an answer has no text. See the engines' logs")


def _prompt_of(reply: Any) -> object:
    return reply.get("prompt_token_ids") if isinstance(reply, dict) else None


def _salted(body: dict[str, Any]) -> dict[str, Any]:
    """Add a new salt, so that no cache answers, and each byte has to travel."""
    return body | {"cache_salt": os.urandom(8).hex()}
