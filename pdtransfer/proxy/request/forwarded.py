"""A client's method, path, query and headers, as engines get them."""

from __future__ import annotations

import asyncio
import os
from contextlib import AbstractAsyncContextManager

import aiohttp
from aiohttp import web
from yarl import URL

from pdtransfer.proxy.admission.tenants import Standing
from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.http.budget import Hold
from pdtransfer.proxy.http.client import in_slices
from pdtransfer.proxy.http.headers import RANK, REQUEST_ID, end_to_end
from pdtransfer.proxy.http.json_fields import LARGE_BYTES, Pieces
from pdtransfer.proxy.request.timeline import Timeline


class Forwarded:
    """One client request, which all who serve it are handed."""

    def __init__(
        self, request: web.Request, session: aiohttp.ClientSession, answer_hold: Hold
    ) -> None:
        self.request = request
        # This counts a large answer, or a long event, from the decoder to the client.
        self.answer_hold = answer_hold
        self._session = session
        self.headers = end_to_end(request.headers)
        self.timeline = Timeline(request_id=self.headers.get(REQUEST_ID) or os.urandom(16).hex())
        self.standing = Standing()
        # The timeline is whole only once the last attempt's prefill has ended too.
        self.prefilling: asyncio.Task[None] | None = None

    def identify(self, body_id: object) -> None:
        """Settle the request's id, given the `request_id` of its body.

        vLLM prefers the header to the body's id, so the proxy sets none if the body has one.
        """
        if self.headers.get(REQUEST_ID):
            return
        if not isinstance(body_id, str):
            self.headers[REQUEST_ID] = self.timeline.request_id
        elif body_id.isascii() and body_id.isprintable() and body_id.strip():
            self.timeline.request_id = body_id.strip()

    def url_at(self, engine: Engine) -> URL:
        return URL(engine.url + self.request.rel_url.raw_path_qs, encoded=True)

    def to(
        self, engine: Engine, body: bytes | Pieces | None, *, is_prefill: bool = False
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Send the request to an engine, with this body.

        Leaving the block early closes the connection, which is how an engine learns to abort.
        """
        headers = self.headers
        if engine.dp_rank is not None:
            headers = headers.copy()
            headers[RANK] = str(engine.dp_rank)
        elif is_prefill and RANK in headers:
            headers = headers.copy()
            del headers[RANK]  # A client chooses only the decoder's rank.
        method = "GET" if self.request.method == "HEAD" else self.request.method
        url = self.url_at(engine)
        if isinstance(body, bytes) and len(body) >= LARGE_BYTES:
            body = [body]
        data: object = body
        if isinstance(body, list):
            headers = headers.copy()
            headers["Content-Length"] = str(sum(map(len, body)))
            data = in_slices(body)
        return self._session.request(method, url, data=data, headers=headers, allow_redirects=False)

    def stamp(self, response: web.StreamResponse) -> None:
        """Put the request's id and its timings in the headers of its answer."""
        response.headers[REQUEST_ID] = self.timeline.request_id
        if self.timeline.decoder or self.timeline.waited_s:
            response.headers.add("Server-Timing", self.timeline.server_timing())
