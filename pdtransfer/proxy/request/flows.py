"""The two ways in which a request's KV gets from a prefiller to a decoder.

All that differs between them is here. A decoder's kind decides its flow: `flow_to` says which.
"""

from __future__ import annotations

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto
from hashlib import sha256

from pdtransfer import contract
from pdtransfer.contract import HostPort, RequestParams
from pdtransfer.proxy.fleet.address import Rank
from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.http import apis
from pdtransfer.proxy.http.json_fields import setting
from pdtransfer.proxy.request.completion import Completion
from pdtransfer.runtime.network.proxy_link import ProxyLink


class Verdict(Enum):
    """What follows from the call to one prefiller."""

    ARRIVED = auto()  # The decoder has the KV.
    RETRY = auto()  # Another prefiller may be tried.
    GIVE_UP = auto()  # The decoder must compute the prompt.


def new_transfer_id(request_id: str) -> str:
    """Make an id that begins with the request's, so that both engines' logs show that."""
    return f"{request_id}.{os.urandom(16).hex()}"


class Flow(ABC):
    """What the proxy tells the two engines of a transfer, and when. A flow has no state."""

    # Metrics and logs give this as the outcome of a transfer that has arrived.
    name: str
    # This follows when a prefiller fails after it may have begun to send.
    after_broken_prefill: Verdict
    carries_several_prompts: bool

    @abstractmethod
    def can_send_from(self, prefiller: Engine) -> bool:
        """Tell whether a prefiller takes part in this flow."""

    @abstractmethod
    def prefiller_params(
        self,
        completion: Completion,
        prefiller: Engine,
        decoder: Engine,
        *,
        req_id: str,
        ranks: Sequence[Rank],
        proxy: HostPort,
        origin: str | None,
    ) -> RequestParams:
        """Tell a prefiller to send to the decoder's `ranks`, and to report to `proxy`."""

    @abstractmethod
    async def wait_before_decode(self, prefill: asyncio.Task[None], timeout: float) -> None:
        """Return when the decoder may be sent the request."""

    @abstractmethod
    def decoder_params(
        self,
        completion: Completion,
        decoder: Engine,
        *,
        req_id: str | None,
        request_id: str,
        origin: str | None,
    ) -> RequestParams | None:
        """Return what a decoder is told. `req_id` names the transfer, or is None if none began."""

    @abstractmethod
    def id_for_retry(self, req_id: str, request_id: str) -> str:
        """Return the id under which the next prefiller sends, after one that had `req_id`."""

    @abstractmethod
    def cancel(self, link: ProxyLink, ranks: Sequence[Rank], ids: Sequence[str]) -> None:
        """Let the decoder's ranks know that these transfers will not be completed or used."""

    @abstractmethod
    def hint_at_missing_reports(self, proxy_port: int) -> str:
        """Return what the log adds when a prefiller has answered, but has not reported."""


class Streamed(Flow):
    """Both engines get the request at once, and the decoder waits for a transfer by its id.

    This is the flow between engines that run our connector.
    """

    name = "streamed"
    # The decoder waits for one id, which is spent once a prefiller may have sent under it.
    after_broken_prefill = Verdict.GIVE_UP
    carries_several_prompts = True

    def can_send_from(self, prefiller: Engine) -> bool:
        return prefiller.description.role in ("sender", "both")

    def prefiller_params(
        self,
        completion: Completion,
        prefiller: Engine,
        decoder: Engine,
        *,
        req_id: str,
        ranks: Sequence[Rank],
        proxy: HostPort,
        origin: str | None,
    ) -> RequestParams:
        return RequestParams(
            disagg_spec=contract.disagg_spec(req_id, ranks, proxy=proxy, is_streamed=True),
            pd_batch=completion.api is apis.BATCH,
            pd_hand_over=prefiller.description.hands_over_to(decoder.description),
            pd_timing=True,
            pd_origin=origin,
        )

    async def wait_before_decode(self, prefill: asyncio.Task[None], timeout: float) -> None:
        """Return at once, since the decoder itself waits for the KV."""

    def decoder_params(
        self,
        completion: Completion,
        decoder: Engine,
        *,
        req_id: str | None,
        request_id: str,
        origin: str | None,
    ) -> RequestParams | None:
        if req_id is not None:
            return RequestParams(
                do_remote_prefill=True,
                pd_req_id=req_id,
                pd_batch=completion.api is apis.BATCH,
                pd_origin=origin,
            )
        if completion.api is apis.RESPONSES:
            # This API ignores X-Request-Id, so the decoder's log would not show it otherwise.
            return RequestParams(pd_request_id=request_id, pd_origin=origin)
        return RequestParams(pd_origin=origin) if origin else None

    def id_for_retry(self, req_id: str, request_id: str) -> str:
        return req_id

    def cancel(self, link: ProxyLink, ranks: Sequence[Rank], ids: Sequence[str]) -> None:
        for req_id in ids:
            for rank in ranks:
                link.cancel(rank.host, rank.alloc_port, req_id)

    def hint_at_missing_reports(self, proxy_port: int) -> str:
        return ""


class Staged(Flow):
    """The decoder gets the request once the KV has arrived, and finds that by its keys.

    This is the flow between LMCache's engines.
    """

    name = "staged"
    after_broken_prefill = Verdict.RETRY
    # LMCache would report them all under the one id.
    carries_several_prompts = False

    def can_send_from(self, prefiller: Engine) -> bool:
        """Refuse our connector, which names chunks otherwise than LMCache does."""
        return prefiller.description.role is None

    def prefiller_params(
        self,
        completion: Completion,
        prefiller: Engine,
        decoder: Engine,
        *,
        req_id: str,
        ranks: Sequence[Rank],
        proxy: HostPort,
        origin: str | None,
    ) -> RequestParams:
        return RequestParams(
            disagg_spec=contract.disagg_spec(req_id, ranks, proxy=proxy, is_streamed=False),
            lmcache_tenant=self._tenant(completion, decoder),
        )

    async def wait_before_decode(self, prefill: asyncio.Task[None], timeout: float) -> None:
        await asyncio.wait([prefill], timeout=timeout)

    def decoder_params(
        self,
        completion: Completion,
        decoder: Engine,
        *,
        req_id: str | None,
        request_id: str,
        origin: str | None,
    ) -> RequestParams | None:
        if not decoder.ranks:  # It is a plain engine, which is never sent KV.
            return None
        # LMCache looks for every prompt's KV, whether or not any was sent for it.
        tenant = self._tenant(completion, decoder)
        return RequestParams(lmcache_tenant=tenant) if tenant else None

    def id_for_retry(self, req_id: str, request_id: str) -> str:
        """Take a new id, so that late reports from the last prefiller do not count."""
        return new_transfer_id(request_id)

    def cancel(self, link: ProxyLink, ranks: Sequence[Rank], ids: Sequence[str]) -> None:
        """Send nothing, since LMCache's ports stop for good at a message that they do not know."""

    def hint_at_missing_reports(self, proxy_port: int) -> str:
        return f"; is its pd_proxy_port {proxy_port}?"

    @staticmethod
    def _tenant(completion: Completion, decoder: Engine) -> str | None:
        """Return a digest of the request's adapter and salt, or None if it has neither.

        Stock LMCache's keys hold neither, so only this tag keeps such a request's KV apart.
        """
        fields = completion.body.fields
        is_base_model = setting(fields, "model") in (None, decoder.description.model)
        if is_base_model and not setting(fields, "cache_salt"):
            return None
        scope = b"\0".join([fields.get("model", b""), fields.get("cache_salt", b"")])
        return sha256(scope).hexdigest()[:32]


STREAMED = Streamed()
STAGED = Staged()


def flow_to(decoder: Engine) -> Flow:
    return STREAMED if decoder.runs_connector else STAGED


def can_pair(prefiller: Engine, decoder: Engine) -> bool:
    """Tell whether there is a flow from this prefiller to this decoder."""
    if prefiller is decoder or not decoder.ranks:
        return False
    return flow_to(decoder).can_send_from(prefiller)
