"""Prepares one request's answer to go on, each time that its decoder is lost."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import aiohttp
import msgspec

from pdtransfer.proxy.fleet.description import Refused, post
from pdtransfer.proxy.fleet.engine import Engine, EngineFailed
from pdtransfer.proxy.http.json_fields import setting
from pdtransfer.proxy.request.completion import Completion
from pdtransfer.proxy.request.context import ATTEMPTS
from pdtransfer.proxy.request.resume.cut import Cut, find_cut
from pdtransfer.proxy.request.resume.sequel import Sequel, ending
from pdtransfer.proxy.request.resume.transcript import Inexact, Transcript

_DETOKENIZE_S = 2.0


class _Text(msgspec.Struct):
    prompt: str


class Resumer:
    def __init__(self, completion: Completion, session: aiohttp.ClientSession) -> None:
        self._original = completion
        self._session = session
        self.transcript = Transcript(completion)
        self.sequel: Sequel | None = None
        self._cut = Cut()

    def note(self, data: bytes) -> bytes:
        """Take in whole lines of the current decoder's stream, and return those for the client."""
        return self.transcript.note(self.sequel.edit(data) if self.sequel else data)

    def ending(self) -> bytes | None:
        return ending(self._original, self.transcript)

    async def go_on(self, decoders: Sequence[Engine]) -> Completion:
        """Return the request for the rest of the answer. Any of `decoders` lends its tokenizer."""
        if not decoders:
            raise Inexact("no other decoder has its version of the model")
        detokenize = functools.partial(self._detokenize, list(decoders[:ATTEMPTS]))
        self._cut = await find_cut(self._original, self.transcript, self._cut, detokenize)
        self.transcript.cut(self._cut.tokens)
        self.sequel = Sequel(self._original, self.transcript, self._cut)
        return self.sequel.completion

    async def _detokenize(self, decoders: list[Engine], tokens: Sequence[int]) -> str:
        """A decoder that fails is taken off the list, since it may have been lost too."""
        body = {"model": setting(self._original.body.fields, "model"), "tokens": tokens}
        while decoders:
            decoder = decoders[0]
            asking = post(self._session, f"{decoder.url}/detokenize", decoder.own_headers, body)
            try:
                return msgspec.convert(await decoder.call(asking, _DETOKENIZE_S), _Text).prompt
            except (EngineFailed, Refused, msgspec.ValidationError):
                del decoders[0]
        raise Inexact("no decoder answers /detokenize")
