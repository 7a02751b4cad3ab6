"""Engines that keep the contract in docs/proxy.md, and break it when a test says so."""

import asyncio
import contextlib
import hashlib
import json

import aiohttp
import msgspec
import zmq
import zmq.asyncio
from aiohttp import web

from pdtransfer.core.messages import ProxyNotif, decode, encode
from pdtransfer.proxy.options import ProxyOptions
from pdtransfer.proxy.server import Proxy


class FakeEngine:
    """Its answer is a digest of the request, so any edit by the proxy changes the answer."""

    def __init__(self, rig, role, ranks=1, ours=True, api_key=None):
        self.rig, self.role, self.ours, self.api_key = rig, role, ours, api_key
        self.requests, self.headers, self.cancels = [], [], []
        self.aborted = self.describes = self.port = 0
        self.health = 200
        self.fault = None  # An async function that may answer in the engine's place.
        self.report = lambda req_id, rank: ProxyNotif(req_id, rank)
        self.after_first_event = None
        self.alloc_ports = [self._listen() for _ in range(ranks)]

    def _listen(self):
        socket = self.rig.zmq.socket(zmq.ROUTER)
        port = socket.bind_to_random_port("tcp://127.0.0.1")

        async def read():
            while True:
                self.cancels.append(decode((await socket.recv_multipart())[-1]).req_id)
                self.rig.arrived(self.cancels[-1]).set()
                self.rig.changed()

        self.rig.stack.callback(asyncio.ensure_future(read()).cancel)
        return port

    async def start(self):
        app = web.Application(client_max_size=1 << 24)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._complete)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        self._site = web.TCPSite(self._runner, "127.0.0.1", self.port)
        await self._site.start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.rig.stack.push_async_callback(self._runner.cleanup)
        return self

    @property
    def address(self):
        if self.ours or self.role == "sender":
            return self.url
        init = ",".join(str(rank + 1) for rank in range(len(self.alloc_ports)))
        return f"{self.url}?init_port={init}&alloc_port={','.join(map(str, self.alloc_ports))}"

    async def kill(self):
        await self._site.stop()
        for connection in self._runner.server.connections:
            if connection.transport:
                connection.transport.abort()

    async def _health(self, _):
        if self.health is None:
            await forever()
        return web.Response(status=self.health)

    async def _models(self, _):
        return web.json_response({"object": "list", "data": [{"id": "m"}]})

    async def _complete(self, request):
        if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
            return refusal(401)
        body = await request.json()
        params = body.get("kv_transfer_params") or {}
        if params.get("pd_describe"):
            return self._describe()
        self.requests.append(body)
        self.headers.append(request.headers)
        self.rig.changed()
        try:
            if self.fault and (answer := await self.fault(request)) is not None:
                return answer
            if body.get("temperature", 0) < 0 or body.get("model", "m") != "m":
                return refusal(400 if body.get("model", "m") == "m" else 404)
            if "disagg_spec" in params:
                return await self._prefill(body, params["disagg_spec"])
            if "pd_req_id" in params:
                await self.rig.arrived(params["pd_req_id"]).wait()
            return await self._decode(request, body, cached=99 if params else 0)
        except asyncio.CancelledError:
            self.aborted += 1
            self.rig.changed()
            raise

    def _describe(self):
        self.describes += 1
        engine = {
            "role": self.role,
            "receiver_host": ["0.0.0.0"] * len(self.alloc_ports),
            "receiver_init_port": list(range(1, len(self.alloc_ports) + 1)),
            "receiver_alloc_port": self.alloc_ports,
        }
        return web.json_response(
            {"kv_transfer_params": {"pd_engine": engine} if self.ours else None}
        )

    async def _prefill(self, body, spec):
        if body["max_tokens"] != 1 or body["stream"] or {"n", "min_tokens"} & set(body):
            return refusal(400)
        prompt = body.get("prompt")
        several = isinstance(prompt, list) and isinstance(prompt[0], str)
        ids = [spec["req_id"]] + [
            f"{spec['req_id']}#{i}" for i in range(1, several and len(prompt))
        ]
        for req_id in ids:
            for rank in range(len(spec["receiver_init_port"])):
                if not self.ours:
                    await self.push(spec, {"type": "ProxyNotif", "req_id": req_id}, rank)
                elif (report := self.report(req_id, rank)) is not None:
                    await self.push(spec, report, rank)
                    if (
                        isinstance(report, ProxyNotif)
                        and rank == len(spec["receiver_init_port"]) - 1
                    ):
                        self.rig.arrived(req_id).set()
        return web.json_response({"usage": {"prompt_tokens_details": {"cached_tokens": 0}}})

    async def push(self, spec, report, rank=0):
        if isinstance(report, dict) and self.report("", rank) is None:
            return
        with self.rig.zmq.socket(zmq.PUSH) as socket:
            socket.linger = 5000
            socket.connect(f"tcp://{spec['proxy_host']}:{spec['proxy_port']}")
            stock = isinstance(report, dict)
            await socket.send(msgspec.msgpack.encode(report) if stock else encode(report))

    async def _decode(self, request, body, cached):
        asked = {key: value for key, value in body.items() if key != "kv_transfer_params"}
        digest = hashlib.sha256(json.dumps([request.path, asked]).encode()).hexdigest()
        usage = {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": cached}}
        choice = {"index": 0, "text": digest, "finish_reason": "length"}
        if not body.get("stream"):
            return web.json_response({"id": "x", "choices": [choice], "usage": usage})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(event({"id": "x", "choices": [choice]}))
        if self.after_first_event:
            await self.after_first_event()
        last = event({"id": "x", "choices": [], "usage": usage}) + b"data: [DONE]\n\n"
        for start in range(0, len(last), 7):  # The network may cut an event anywhere.
            await response.write(last[start : start + 7])
            await asyncio.sleep(0)
        return response


def event(value):
    return b"data: " + json.dumps(value).encode() + b"\n\n"


def refusal(status):
    return web.json_response({"error": {"message": "refused", "code": status}}, status=status)


def answering(status):
    async def fault(_):
        return refusal(status)

    return fault


async def forever(*_):
    await asyncio.Event().wait()


async def disconnect(request):
    request.transport.abort()
    await forever()


class Rig:
    """Starts engines and proxies, and stops them."""

    async def __aenter__(self):
        self.stack = contextlib.AsyncExitStack()
        self.zmq = zmq.asyncio.Context()
        self.stack.callback(self.zmq.destroy, linger=0)
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        await self.stack.enter_async_context(self.http)
        self._arrivals = {}
        self._change = asyncio.Event()
        return self

    async def __aexit__(self, *_):
        await self.stack.aclose()

    def arrived(self, req_id):
        return self._arrivals.setdefault(req_id, asyncio.Event())

    def changed(self):
        self._change.set()
        self._change = asyncio.Event()

    async def until(self, condition):
        """Wait until something that happens at an engine makes `condition` true."""
        while not condition():
            await self._change.wait()

    async def engines(self, *roles, **options):
        return [await FakeEngine(self, role, **options).start() for role in roles]

    async def proxy(self, *engines, **options):
        # Health is checked only when a test or a failure asks, unless a test says otherwise.
        settings = {
            "prefillers": tuple(e.address for e in engines if e.role == "sender"),
            "decoders": tuple(e.address for e in engines if e.role == "receiver"),
            "port": 0,
            "health_interval": 3600,
        }
        proxy = await self.stack.enter_async_context(Proxy(ProxyOptions(**settings | options)))
        self.url = f"http://127.0.0.1:{proxy.port}"
        self.context = proxy.context
        return proxy

    def post(self, headers=None, **body):
        body = {"model": "m", "prompt": "Hello"} | body
        return self.http.post(f"{self.url}/v1/completions", json=body, headers=headers)

    async def ask(self, **body):
        async with self.post(**body) as response:
            await response.read()
            return response

    async def metrics(self):
        await asyncio.gather(*self.context.prefills, return_exceptions=True)
        async with self.http.get(f"{self.url}/metrics") as response:
            return (await response.text()).replace("pdtransfer_proxy_", "")

    async def check_health(self):
        await self.context.fleet.settle(self.context.fleet.engines.values())
