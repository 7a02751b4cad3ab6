"""What the proxy's benchmarks share: engines that compute nothing, routers, and their requests."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import itertools
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import uvloop
import zmq
from aiohttp import web
from servers import HOST, free_port

from pdtransfer.core.messages import ProxyNotif, Room, StatusResponse, encode

CHOICE = {"index": 0, "text": " word", "finish_reason": None}
# This is an event as vLLM writes it, and then with the id that our proxy asks for.
EVENT = (
    b'data: {"id":"cmpl-%b","object":"text_completion","created":1798761600,"model":"m","choices":'
    b'[{"index":0,"text":" word","logprobs":null,"finish_reason":null,"stop_reason":null,'
    b'"prompt_token_ids":null,"token_ids":null}]}\n\n' % (b"0" * 32)
)
EVENT_WITH_ID = EVENT.replace(b'"token_ids":null', b'"token_ids":[12345]')
CANARY_REPLY = {
    "choices": [CHOICE | {"logprobs": {"top_logprobs": [{" word": 0.0}]}}],
    "kv_transfer_params": {"pd_loaded_tokens": 1},
}


class Target(NamedTuple):
    url: str
    # The router is this process. The direct way has none.
    pid: int | None = None
    is_ours: bool = False

    def cpu_seconds(self) -> float:
        if self.pid is None:
            return 0.0
        # This is the id that clock_getcpuclockid gives. Its clock is finer than /proc's ticks.
        return time.clock_gettime(~self.pid << 3 | 2)


class Engines:
    """Engines that compute nothing. Each has a port, and can play either side."""

    def __init__(self, ports: list[int], seats: int = 256) -> None:
        self._ports = ports
        # The engine at each port answers pings at the other, with a room of so many seats.
        self._ping_ports: dict[int | None, int] = {}
        pings = zmq.Poller()
        for port in ports:
            worker = zmq.Context.instance().socket(zmq.ROUTER)
            self._ping_ports[port] = worker.bind_to_random_port(f"tcp://{HOST}")
            pings.register(worker, zmq.POLLIN)
        threading.Thread(target=_answer_pings, args=(pings, seats), daemon=True).start()
        self._proxies: dict[int, zmq.Socket] = {}
        self._prefilled: dict[str, asyncio.Event] = collections.defaultdict(asyncio.Event)
        self._crowd: list[tuple[web.StreamResponse, asyncio.Event]] = []

    async def serve(self) -> None:
        app = web.Application()
        app.router.add_post("/v1/completions", self.complete)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_get("/{any:.*}", self._models)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        for port in self._ports:
            await web.TCPSite(runner, HOST, port, backlog=4096).start()
        await asyncio.Event().wait()

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": "m", "owned_by": "vllm"}]})

    async def _chat(self, _: web.Request) -> web.Response:
        return web.json_response({"error": {"message": "there is no chat template"}}, status=400)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        params = body.get("kv_transfer_params") or {}
        if params.get("pd_describe"):
            port = [self._ping_ports[request.url.port]]
            engine = {"receiver_host": [HOST], "receiver_init_port": port}
            engine |= {"receiver_alloc_port": port, "role": "both"}
            engine |= {"ping_ports": [[HOST, *port]]}
            return web.json_response({"kv_transfer_params": {"pd_engine": engine}})
        if spec := params.get("disagg_spec"):
            self._notify(spec)
        if "logprobs" in body:
            return web.json_response(CANARY_REPLY)
        if not body.get("stream"):
            reply = {"choices": [CHOICE], "kv_transfer_params": {"do_remote_prefill": True}}
            return web.json_response(reply)
        if req_id := params.get("pd_req_id"):  # As a real decoder, wait for the prefiller.
            await self._prefilled[req_id].wait()
            del self._prefilled[req_id]

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        event = first = EVENT
        if body.get("return_token_ids"):
            event = EVENT_WITH_ID
            prompt = b'"prompt_token_ids":[%b1]' % (b"12345," * (len(body["prompt"]) // 4))
            first = event.replace(b'"prompt_token_ids":null', prompt)
        await response.write(first)
        if crowd := body.get("user"):
            await self._join(response, event, body["max_tokens"] - 1, *map(int, crowd.split()))
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    def _notify(self, spec: dict[str, Any]) -> None:
        port = spec["proxy_port"]
        if port not in self._proxies:
            self._proxies[port] = zmq.Context.instance().socket(zmq.PUSH)
            self._proxies[port].connect(f"tcp://{HOST}:{port}")
        self._proxies[port].send(encode(ProxyNotif(spec["req_id"])))
        self._prefilled[spec["req_id"]].set()

    async def _join(
        self, response: web.StreamResponse, event: bytes, steps: int, size: int, rate: int
    ) -> None:
        """Wait until all streams are open, and then step them as a batch, one write an event."""
        done = asyncio.Event()
        self._crowd.append((response, done))
        if len(self._crowd) < size:
            await done.wait()
            return
        crowd = self._crowd
        self._crowd = []
        start = time.perf_counter()
        for step in range(steps):
            for stream, _ in crowd:
                await stream.write(event)
            await asyncio.sleep(start + (step + 1) * size / rate - time.perf_counter())
        for _, finished in crowd:
            finished.set()


def _answer_pings(pings: zmq.Poller, seats: int) -> None:
    room = Room(seats=seats, step_tokens=8192, kv_tokens=1 << 24, free_tokens=1 << 24)
    for steps in itertools.count():
        for worker, _ in pings.poll():
            *envelope, _ = worker.recv_multipart()
            worker.send_multipart([*envelope, encode(StatusResponse(steps=steps, room=room))])


def _run_engines(ports: list[int], seats: int) -> None:
    uvloop.run(Engines(ports, seats).serve())


@contextlib.contextmanager
def stand_ins(count: int, *, seats: int) -> Iterator[list[str]]:
    """Run so many engines in another process, and yield their URLs once the last one listens."""
    ports = [free_port() for _ in range(count)]
    process = multiprocessing.get_context("spawn").Process(target=_run_engines, args=(ports, seats))
    process.start()
    try:
        while not _listens(ports[-1]):
            if not process.is_alive():
                sys.exit("the engines did not start")
            time.sleep(0.1)
        yield [f"http://{HOST}:{port}" for port in ports]
    finally:
        process.kill()
        process.join()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextlib.contextmanager
def our_proxy(core: int, checkout: Path, flags: list[Any]) -> Iterator[Target]:
    port = free_port()
    # With -m, Python takes the pdtransfer in the working folder.
    command = [sys.executable, "-m", "pdtransfer", "proxy", "--port", port, *flags]
    with on_core(core, command, cwd=checkout) as pid:
        yield Target(f"http://{HOST}:{port}", pid, is_ours=True)


@contextlib.contextmanager
def on_core(core: int, command: list[Any], cwd: Path | None = None) -> Iterator[int]:
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,  # The access log is written, as by default, and is not shown.
        preexec_fn=lambda: os.sched_setaffinity(0, {core}),
    )
    try:
        yield process.pid
    finally:
        process.kill()
        process.wait()


def request_body(number: int, prompt_bytes: int, **more: Any) -> dict[str, Any]:
    prompt = f"{number} ".ljust(prompt_bytes, "x")
    return {"model": "m", "prompt": prompt, "max_tokens": 1, "stream": True} | more


async def first_token_ms(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> float:
    start = time.perf_counter()
    async with session.post(f"{url}/v1/completions", json=body) as response:
        response.raise_for_status()
        await response.content.readuntil(b"\n\n")
        elapsed = time.perf_counter() - start
        await response.read()
    return 1e3 * elapsed


async def wait_until_serving(session: aiohttp.ClientSession, url: str) -> None:
    for _ in range(600):
        with contextlib.suppress(aiohttp.ClientError):
            await first_token_ms(session, url, request_body(0, 1))
            return
        await asyncio.sleep(0.1)
    sys.exit(f"{url} did not start")


async def wait_until_paired(session: aiohttp.ClientSession, url: str) -> None:
    """Wait for the canary, since our proxy calls no prefiller before that has passed."""
    for _ in range(600):
        async with session.get(f"{url}/health") as response:
            if (await response.json())["prefillers"]:
                return
        await asyncio.sleep(0.1)
    sys.exit(f"{url} did not pair its engines")
