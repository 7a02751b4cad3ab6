"""A client's method, path, query and headers, as engines get them."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager

import aiohttp
from aiohttp import web
from yarl import URL

from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.http.headers import RANK, REQUEST_ID, end_to_end
from pdtransfer.proxy.request.timeline import Timeline, new_id


class Forwarded:
    def __init__(self, request: web.Request, session: aiohttp.ClientSession) -> None:
        self.request = request
        self._session = session
        self.headers = end_to_end(request.headers)
        self.timeline = Timeline(self.headers.get(REQUEST_ID) or new_id())

    def identify(self, body_id: object) -> None:
        """vLLM prefers the header to a body's request_id, so ours must not displace that."""
        if self.headers.get(REQUEST_ID):
            return
        if not isinstance(body_id, str):
            self.headers[REQUEST_ID] = self.timeline.request_id
        elif body_id.isascii() and body_id.isprintable() and body_id.strip():
            self.timeline.request_id = body_id.strip()

    def url_at(self, engine: Engine) -> URL:
        return URL(engine.url + self.request.rel_url.raw_path_qs, encoded=True)

    def to(
        self, engine: Engine, body: bytes | None, *, is_prefill: bool = False
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Leaving the block early closes the connection, which is how an engine learns to abort."""
        headers = self.headers
        if engine.dp_rank is not None or (is_prefill and RANK in headers):
            headers = headers.copy()
            headers.popall(RANK, None)  # a client's choice is of a decoder's rank
            headers.update(engine.rank_header)
        method = "GET" if self.request.method == "HEAD" else self.request.method
        url = self.url_at(engine)
        return self._session.request(method, url, data=body, headers=headers, allow_redirects=False)
