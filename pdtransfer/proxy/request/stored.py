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
from pdtransfer.proxy.fleet.roster import Roster
from pdtransfer.proxy.http.json_fields import Node

_REMEMBERED = 1 << 16
_SEARCH_S = 3.0


class StoredResponses:
    def __init__(self, roster: Roster, session: aiohttp.ClientSession) -> None:
        self._roster = roster
        self._session = session
        # The server at each URL holds the response with that id.
        self._urls: OrderedDict[str, str] = OrderedDict()

    def note(self, answer: Node, decoder: Engine) -> None:
        """Remember who holds a response. `answer` is that, or the first event of its stream."""
        response = answer["response"] or answer
        response_id = response["id"].value
        if isinstance(response_id, str):
            self._remember(response_id, decoder.url)

    async def holders(self, response_id: str, headers: Mapping[str, str]) -> list[Engine]:
        """Return the ranks of the server that has a response, or none if that is not known."""
        decoders = self._roster.decoders
        urls = {decoder.url for decoder in decoders if decoder.is_healthy}
        if response_id not in self._urls and len(urls) > 1:
            await self._search(urls, response_id, headers)  # Another proxy may have relayed it.
        url = self._urls.get(response_id)
        return [decoder for decoder in decoders if decoder.url == url]

    async def _search(self, urls: set[str], response_id: str, headers: Mapping[str, str]) -> None:
        """Ask all of these servers for the response, and remember the first that has it."""
        key = {}
        if "Authorization" in headers:
            key["Authorization"] = headers["Authorization"]
        asks = [asyncio.create_task(self._ask(url, response_id, key)) for url in urls]
        try:
            with contextlib.suppress(asyncio.TimeoutError):
                for ask in asyncio.as_completed(asks, timeout=_SEARCH_S):
                    if url := await ask:
                        self._remember(response_id, url)
                        return
        finally:
            for task in asks:
                task.cancel()

    async def _ask(self, url: str, response_id: str, headers: Mapping[str, str]) -> str | None:
        """Return `url` if that server has the response, and None otherwise."""
        name = quote(response_id, safe="", errors="replace")
        target = URL(f"{url}/v1/responses/{name}", encoded=True)
        try:
            async with self._session.get(target, headers=headers, allow_redirects=False) as reply:
                return url if reply.status == 200 else None
        except (aiohttp.ClientError, OSError):
            return None

    def _remember(self, response_id: str, url: str) -> None:
        self._urls[response_id] = url
        if len(self._urls) > _REMEMBERED:
            self._urls.popitem(last=False)
