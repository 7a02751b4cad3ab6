"""Start a proxy, a prefiller and a decoder, put one request through them, and report on it."""

from __future__ import annotations

import asyncio
import contextlib
import json
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp

from pdtransfer.demo.processes import Child
from pdtransfer.demo.report import Report
from pdtransfer.errors import PeerLost, UsageError

_MAX_TOKENS = 40
_REQUEST_TIMEOUT_S = 600.0
_CANARY_TIMEOUT_S = 120.0
_POLL_S = 0.1


@dataclass(frozen=True)
class Demo:
    model: str
    prompt: str
    device: str
    as_json: bool
    serve: bool

    def say(self, text: str, end: str = "\n") -> None:
        """Print progress. With --json it goes to standard error, so that the JSON stands alone."""
        print(text, end=end, flush=True, file=sys.stderr if self.as_json else sys.stdout)

    def run(self) -> int:
        return asyncio.run(self._supervise())

    async def _supervise(self) -> int:
        children: list[Child] = []
        work = asyncio.create_task(self._run(children))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, work.cancel)
        try:
            return await work
        except asyncio.CancelledError:
            return 130
        finally:
            # The proxy goes first, or it would warn that its engines are down.
            for child in reversed(children):
                await child.stop()

    async def _run(self, children: list[Child]) -> int:
        self.say(f"Starting a prefiller and a decoder with {self.model} on {self.device} ...")
        for name, role in (("prefiller", "sender"), ("decoder", "receiver")):
            arguments = ("pdtransfer.demo.worker", role, self.model, self.device)
            children.append(await Child.start(name, *arguments))
        for child in children:
            await child.ready()
        prefiller, decoder = children
        flags = ("--prefiller", prefiller.url, "--decoder", decoder.url, "--drain-timeout", "1")
        children.append(await Child.start("proxy", "pdtransfer", "proxy", "--port", "0", *flags))
        proxy = children[-1]
        await proxy.ready()
        self.say("".join(f"  {child.name:<10} {child.url}\n" for child in children))

        timeout = aiohttp.ClientTimeout(total=_REQUEST_TIMEOUT_S)
        try:
            async with aiohttp.ClientSession(timeout=timeout) as session:
                report = await self._measure(session, proxy, prefiller, decoder)
        except (aiohttp.ClientError, asyncio.TimeoutError, PeerLost) as error:
            logs = "".join(f"\n{child.name}:\n{child.output}" for child in children)
            raise PeerLost(f"the request failed: {error!r}{logs}") from None
        print(report.as_json() if self.as_json else report.as_text(), flush=True)
        if self.serve:
            await self._linger(proxy, children)
        return 0 if report.succeeded else 1

    async def _measure(
        self, session: aiohttp.ClientSession, proxy: Child, prefiller: Child, decoder: Child
    ) -> Report:
        async def last(engine: Child) -> Any:
            async with session.get(f"{engine.url}/demo/last") as response:
                return await response.json()

        # The canary pays for the handshake, and shares no chunk with the prompt.
        await asyncio.wait_for(_until_paired(session, proxy.url), _CANARY_TIMEOUT_S)
        before = await last(decoder)

        body = _chat(self.prompt, _MAX_TOKENS)
        self.say(f"> {_shortened(self.prompt)}\n")
        sent_at = time.monotonic()
        tokens, usage = await _stream(session, proxy.url, body, lambda text: self.say(text, ""))
        self.say("\n")
        prefill = await last(prefiller)
        decode = await last(decoder)
        async with session.post(f"{prefiller.url}/demo/reference", json=body) as response:
            reference = await response.json()
        return Report(
            identical=tokens == reference,
            prompt_tokens=usage["prompt_tokens"],
            loaded_tokens=decode["loaded_tokens"],
            computed_tokens=decode["computed_tokens"],
            answer_tokens=len(tokens),
            bytes=decode["received_bytes"] - before["received_bytes"],
            kernel=decode["kernel"],
            routing_ms=1e3 * (prefill["started_at"] - sent_at),
            prefill_ms=1e3 * (prefill["first_token_at"] - prefill["started_at"]),
            transfer_ms=1e3 * (decode["started_at"] - prefill["first_token_at"]),
            first_token_ms=1e3 * (decode["first_token_at"] - decode["started_at"]),
            decode_ms=1e3 * (decode["finished_at"] - decode["first_token_at"]),
        )

    async def _linger(self, proxy: Child, children: list[Child]) -> None:
        body = json.dumps({"messages": [{"role": "user", "content": "Hello"}]})
        self.say(
            f"\nServing on {proxy.url} until Ctrl-C. Try:\n  curl {proxy.url}/v1/chat/completions "
            f"-H 'Content-Type: application/json' -d '{body}'"
        )
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([c.ended for c in children], return_when=asyncio.FIRST_COMPLETED)
            raise next(child for child in children if child.ended.done()).failure()


async def _until_paired(session: aiohttp.ClientSession, proxy_url: str) -> None:
    while True:
        async with session.get(f"{proxy_url}/health") as response:
            if (await response.json())["prefillers"]:
                return
        await asyncio.sleep(_POLL_S)


def _chat(prompt: str, max_tokens: int) -> dict[str, Any]:
    return {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": max_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def _shortened(prompt: str) -> str:
    line = " ".join(prompt.split())
    return line if len(line) <= 160 else f"{line[:78]} [...] {line[-57:]}"


async def _stream(
    session: aiohttp.ClientSession, url: str, body: dict[str, Any], show: Callable[[str], None]
) -> tuple[list[int], dict[str, int]]:
    tokens: list[int] = []
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        if response.status == 400:
            raise UsageError(f"--prompt: {(await response.json())['error']['message']}")
        response.raise_for_status()
        usage = None
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                usage = event.get("usage")
                for choice in event.get("choices", ()):
                    tokens += choice["token_ids"]
                    show(choice["delta"]["content"])
    if usage is None:
        raise PeerLost("the answer broke off")
    return tokens, usage
