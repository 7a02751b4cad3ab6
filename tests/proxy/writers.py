"""An engine that writes token by token, and holds text back by vLLM's rules."""

import json
import random

from aiohttp import web

from tests.proxy.fakes import FakeEngine, forever

# Two of these make one character. The last is special, and has no text in a stream.
WORDS = [
    b"a",
    b" sea",
    b' "token_ids":[1]',
    b"error",
    b".",
    b"\n",
    b" st",
    b"\xe5\x8c",
    b"\x97",
    b"<s>",
]
HEAD, TAIL, SPECIAL = 7, 8, 9
THOUGHTS = 5  # A reasoning model thinks until it has written so many tokens.


def compact(value):
    return b"data: %b\n\n" % json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def text_of(tokens):
    return b"".join(WORDS[token] for token in tokens).decode(errors="replace")


class Writer(FakeEngine):
    """Each token depends on all before it. `rig.cuts` says when the next writers are lost."""

    owner = "vllm"
    template = (0, 1)
    takes_token_ids = True
    reasons = False

    def _prompt(self, body):
        given = (body.get("kv_transfer_params") or {}).get("prompt_token_ids")
        if isinstance(body.get("prompt"), list):
            return body["prompt"]
        return given if given and self.takes_token_ids else list(self.template)

    async def _complete(self, request):
        body = await request.json()
        if "Harbour log" in str(body.get("messages")) or "Fog?" in str(body.get("messages")):
            return web.json_response({"prompt_token_ids": self._prompt(body)})
        return await super()._complete(request)

    async def _anything(self, request):
        if request.path == "/detokenize":
            return web.json_response({"prompt": text_of((await request.json())["tokens"])})
        return await super()._anything(request)

    async def _decode(self, request, body, cached):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        events, last_words = self.rig.cuts.pop(0) if self.rig.cuts else (None, None)
        for number, data in enumerate(self._events(body)):
            if number == events:
                await response.write(last_words(data))
                request.transport.close()
                await forever()
            await response.write(data)
        return response

    def _events(self, body):
        prompt, is_chat = self._prompt(body), "messages" in body
        head = {"id": f"at {self.port}", "object": "chunk", "created": self.port, "model": "m"}
        shows_ids = body.get("return_token_ids")
        shown_prompt = {"prompt_token_ids": prompt if shows_ids else None}
        if is_chat:
            opening = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            yield compact(head | {"choices": [opening]} | shown_prompt)
        tokens = list(prompt)
        for text, reason in self._write(tokens, body):
            field = "reasoning" if self.reasons and len(tokens) <= 2 + THOUGHTS else "content"
            choice = {"delta": {field: text}} if is_chat else {"text": text}
            choice |= {"logprobs": None, "finish_reason": reason}
            if not is_chat:
                is_first = len(tokens) == len(prompt) + 1
                choice |= shown_prompt if is_first else {"prompt_token_ids": None}
            choice["token_ids"] = tokens[-1:] if shows_ids else None
            yield compact(head | {"choices": [choice]})
        usage = {"prompt_tokens": len(prompt), "total_tokens": len(tokens)}
        usage["completion_tokens"] = len(tokens) - len(prompt)
        yield compact(head | {"choices": [], "usage": usage})
        yield b"data: [DONE]\n\n"

    def _write(self, tokens, body):
        """Add to the tokens, and yield the text that each lets out, with the answer's end."""
        start, stops = len(tokens), body.get("stop", [])
        held = max(map(len, stops), default=1) - 1
        text, sent, reason = "", 0, None
        while not reason:
            choices = [TAIL] if tokens[-1] == HEAD else [*range(TAIL), *[SPECIAL] * (not stops)]
            tokens.append(random.Random(str(tokens)).choice(choices))
            if tokens[-1] != HEAD:
                text = text_of(token for token in tokens[start:] if token != SPECIAL)
            if found := [text.index(stop) for stop in stops if stop in text]:
                text, reason = text[: min(found)], "stop"
            elif len(tokens) - start == body.get("max_tokens", 16):
                reason = "length"
            end = len(text) if reason else max(sent, len(text) - held)
            yield text[sent:end], reason
            sent = end
