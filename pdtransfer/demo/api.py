"""Enough of the OpenAI API for the demo engine: one prompt, one greedy answer."""

from __future__ import annotations

import contextlib
import json
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from aiohttp import web

from pdtransfer import contract
from pdtransfer.demo.engine import Engine, Request
from pdtransfer.errors import PDError, UsageError
from pdtransfer.proxy.http.errors import error_response

_DEFAULT_MAX_TOKENS = 64
_MOST_LOGPROBS = 20


class DemoApi:
    def __init__(self, engine: Engine, name: str) -> None:
        self._engine = engine
        self._model = engine.model
        self._name = name
        self.app = web.Application(middlewares=[_errors])
        self.app.router.add_get("/health", self._health)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_post("/v1/completions", self._complete)
        self.app.router.add_post("/v1/chat/completions", self._complete)
        # For the launcher's report.
        self.app.router.add_get("/demo/last", self._last)
        self.app.router.add_post("/demo/reference", self._reference)

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _models(self, _: web.Request) -> web.Response:
        model = {"id": self._name, "object": "model", "created": 0, "owned_by": "pdtransfer"}
        model["max_model_len"] = self._model.max_tokens
        return web.json_response({"object": "list", "data": [model]})

    async def _last(self, _: web.Request) -> web.Response:
        last: dict[str, Any] = dict(self._engine.last_record)
        if receiver := self._engine.receiver:
            last.update(received_bytes=receiver.stats().received_bytes, kernel=receiver.kernel)
        return web.json_response(last)

    async def _reference(self, http: web.Request) -> web.Response:
        request = self._parse(await _body(http), chat=True)
        run = self._engine.run(self._model.reference, request.prompt, request.max_tokens)
        return web.json_response(await run)

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        body = await _body(http)
        chat = http.path == "/v1/chat/completions"
        request = self._parse(body, chat)
        kind = "chat.completion" if chat else "text_completion"
        head = {"id": uuid.uuid4().hex, "object": kind, "created": int(time.time())}
        head["model"] = self._name
        answer: list[int] = []
        async with contextlib.aclosing(self._choices(request, answer)) as choices:
            if body.get("stream"):
                return await self._stream(http, body, head, choices, request, answer)
            pieces = [choice async for choice in choices]
        text = "".join(piece["text"] for piece in pieces)
        choice = _shaped(pieces[-1] | {"text": text, "token_ids": answer}, chat, "message")
        if request.logprobs:
            choice["logprobs"] = {"top_logprobs": request.top_logprobs}
        reply = head | {"choices": [choice], "usage": _usage(request, answer)}
        params = contract.RequestParams.read(body.get(contract.FIELD))
        if params.pd_describe:
            reply[contract.FIELD] = contract.ReplyParams(pd_engine=self._describe()).to_dict()
        elif params.pd_count_loaded:
            loaded = int(request.record["loaded_tokens"])
            reply[contract.FIELD] = contract.ReplyParams(pd_loaded_tokens=loaded).to_dict()
        return web.json_response(reply)

    async def _stream(
        self,
        http: web.Request,
        body: dict[str, Any],
        head: dict[str, Any],
        choices: AsyncIterator[dict[str, Any]],
        request: Request,
        answer: list[int],
    ) -> web.StreamResponse:
        chat = head["object"] == "chat.completion"
        head = head | {"object": "chat.completion.chunk"} if chat else head
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

        async def send(event: dict[str, Any]) -> None:
            await response.prepare(http)
            await response.write(f"data: {json.dumps(head | event)}\n\n".encode())

        with contextlib.suppress(ConnectionError):
            async for choice in choices:
                await send({"choices": [_shaped(choice, chat, "delta")]})
            options = body.get("stream_options")
            if isinstance(options, dict) and options.get("include_usage"):
                await send({"choices": [], "usage": _usage(request, answer)})
            await response.write(b"data: [DONE]\n\n")
        return response

    async def _choices(
        self, request: Request, answer: list[int]
    ) -> AsyncGenerator[dict[str, Any], None]:
        shown = ""
        async with contextlib.aclosing(self._engine.generate(request)) as tokens:
            async for token in tokens:
                answer.append(token)
                reason = None
                if token in self._model.end_tokens:
                    reason = "stop"
                elif len(answer) == request.max_tokens:
                    reason = "length"
                text = self._model.tokenizer.decode(answer, skip_special_tokens=True)
                if reason is None:
                    text = text.rstrip("\ufffd")  # A character may span tokens.
                piece = text[len(shown) :]
                shown = text
                yield {"index": 0, "text": piece, "token_ids": [token], "finish_reason": reason}

    def _describe(self) -> contract.EngineInfo:
        receiver = self._engine.receiver
        if receiver is None:
            return contract.EngineInfo(role="sender")
        return contract.EngineInfo(
            role="receiver",
            receiver_host=[receiver.host],
            receiver_init_port=[receiver.init_port],
            receiver_alloc_port=[receiver.alloc_port],
        )

    def _parse(self, body: dict[str, Any], chat: bool) -> Request:
        for key in ("stop", "tools", "echo"):
            if body.get(key):
                raise UsageError(f"the demo engine has no `{key}`; leave it out")
        logprobs = body.get("logprobs") or 0
        if logprobs and (chat or body.get("stream") or logprobs not in range(_MOST_LOGPROBS + 1)):
            raise UsageError(
                f"the demo engine gives up to {_MOST_LOGPROBS} `logprobs`, and only for a "
                "completion that is not streamed"
            )
        if body.get("n") not in (None, 1):
            raise UsageError("the demo engine gives one answer; leave `n` out")
        prompt = (
            self._chat_tokens(body.get("messages")) if chat else self._tokens(body.get("prompt"))
        )
        room = self._model.max_tokens - len(prompt)
        limit = body.get("max_completion_tokens", body.get("max_tokens"))
        limit = min(_DEFAULT_MAX_TOKENS, max(1, room)) if limit is None else limit
        if not isinstance(limit, int) or limit < 1:
            raise UsageError("max_tokens must be a whole number above 0")
        if limit > room:
            raise UsageError(
                f"{len(prompt)} prompt tokens and {limit} new ones are more than the "
                f"{self._model.max_tokens} that fit; shorten the prompt"
            )
        params = contract.RequestParams.read(body.get(contract.FIELD))
        spec = params.target(total_tokens=len(prompt)) if params.disagg_spec else None
        return Request(prompt, limit, spec, load_id=params.pd_req_id, logprobs=int(logprobs))

    def _tokens(self, prompt: Any) -> list[int]:
        tokens = self._model.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        if not (
            isinstance(tokens, list)
            and tokens
            and all(isinstance(t, int) and 0 <= t < self._model.vocabulary for t in tokens)
        ):
            raise UsageError("the prompt must be one text, or one list of token ids, and not empty")
        return tokens

    def _chat_tokens(self, messages: Any) -> list[int]:
        if not (
            isinstance(messages, list)
            and messages
            and all(isinstance(m, dict) and isinstance(m.get("content"), str) for m in messages)
        ):
            raise UsageError("`messages` must be a list of objects whose `content` is text")
        tokenizer = self._model.tokenizer
        if not tokenizer.chat_template:  # A base model simply continues the text.
            return self._tokens("\n".join(message["content"] for message in messages))
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self._tokens(tokenizer.encode(text, add_special_tokens=False))


def _shaped(choice: dict[str, Any], chat: bool, key: str) -> dict[str, Any]:
    if chat:
        choice[key] = {"role": "assistant", "content": choice.pop("text")}
    return choice


def _usage(request: Request, answer: list[int]) -> dict[str, int]:
    return {
        "prompt_tokens": len(request.prompt),
        "completion_tokens": len(answer),
        "total_tokens": len(request.prompt) + len(answer),
    }


async def _body(http: web.Request) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(body := await http.json(), dict):
            return body
    raise UsageError("the body must be a JSON object")


@web.middleware
async def _errors(request: web.Request, handler: Any) -> web.StreamResponse:
    try:
        return await handler(request)
    except PDError as error:
        return error_response(503 if error.retryable else 400, str(error))
