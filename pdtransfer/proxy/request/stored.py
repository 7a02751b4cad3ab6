"""Which decoder holds a stored response. vLLM keeps each in the server that made it."""

from __future__ import annotations

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Mapping
from urllib.parse import quote

import aiohttp
from yarl import URL

from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.fleet.fleet import Fleet
from pdtransfer.proxy.http.json_fields import Node

_REMEMBERED = 1 << 16
_SEARCH_S = 3.0


class StoredResponses:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._urls: OrderedDict[str, str] = OrderedDict()

    def note(self, answer: Node, decoder: Engine) -> None:
        """`answer` is a response, or the first event of its stream."""
        response = answer["response"] or answer
        if isinstance(response_id := response["id"].value, str):
            self._remember(response_id, decoder.url)

    async def holders(self, response_id: str, headers: Mapping[str, str]) -> list[Engine]:
        """The ranks of the server that has it, or none. Another proxy may have relayed it, so
        for an unknown one each decoder is asked."""
        decoders = self._fleet.decoders
        urls = {decoder.url for decoder in decoders if decoder.healthy}
        if response_id not in self._urls and len(urls) > 1:
            key = {name: headers[name] for name in ("Authorization",) if name in headers}
            asks = [asyncio.create_task(self._ask(url, response_id, key)) for url in urls]
            try:
                with contextlib.suppress(asyncio.TimeoutError):
                    for ask in asyncio.as_completed(asks, timeout=_SEARCH_S):
                        if url := await ask:
                            self._remember(response_id, url)
                            break
            finally:
                for task in asks:
                    task.cancel()
        return [decoder for decoder in decoders if decoder.url == self._urls.get(response_id)]

    async def _ask(self, url: str, response_id: str, headers: Mapping[str, str]) -> str | None:
        name = quote(response_id, safe="", errors="replace")
        with contextlib.suppress(aiohttp.ClientError, OSError):
            target = URL(f"{url}/v1/responses/{name}", encoded=True)
            async with self._fleet.session.get(target, headers=headers, allow_redirects=False) as x:
                return url if x.status == 200 else None
        return None

    def _remember(self, response_id: str, url: str) -> None:
        self._urls[response_id] = url
        if len(self._urls) > _REMEMBERED:
            self._urls.popitem(last=False)
