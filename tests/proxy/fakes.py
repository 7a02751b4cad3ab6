"""Engines that keep the contract in docs/api.md, and break it when a test says so."""

import asyncio
import contextlib
import hashlib
import json
import random

import aiohttp
import msgspec
import zmq
import zmq.asyncio
from aiohttp import web

from pdtransfer.core.hints import HintBoard
from pdtransfer.core.messages import (
    HintsRequest,
    ProxyNotif,
    StatusRequest,
    StatusResponse,
    decode,
    encode,
)
from pdtransfer.proxy.http import apis
from pdtransfer.proxy.options import ProxyOptions
from pdtransfer.proxy.server import Proxy


class FakeEngine:
    """Its answer is a digest of the request, so any edit by the proxy changes the answer."""

    owner = "fake"

    def __init__(self, rig, role, ranks=1, ours=True, api_key=None, weights=1):
        """Its `weights` decide its answers to a canary."""
        self.weights, self.canaries, self.seen = weights, [], []
        self.head = 0  # What it adds to its logprobs, but not to its KV. With None it refuses them.
        self.slips = 0  # It chooses another token than its weights do at one place in so many.
        self.max_model_len = None
        self.model, self.version, self.adapters = "m", None, set()
        self.is_paused = None  # It has no route that says so.
        self.sampling = None  # This is its digest of how it samples.
        self.fails_loads = False  # It computes the prompt, though the KV has arrived.
        self.status = StatusResponse()  # None is a worker that is stopped
        self.hangs = False  # even over a description
        self.is_broken = False  # It answers every completion with 500, the proxy's own too.
        self.pings, self.dp_size, self.stored = 0, 0, set()
        self.rig, self.role, self.ours, self.api_key = rig, role, ours, api_key
        self.requests, self.headers, self.cancels = [], [], []
        self.aborted = self.describes = self.port = 0
        self.health = 200
        self.fault = None  # An async function that may answer in the engine's place.
        self.report = lambda req_id, rank: ProxyNotif(req_id, rank)
        self.after_first_event, self._pushers = None, {}
        self.alloc_ports = [self._listen() for _ in range(ranks)]

    def _listen(self):
        socket = self.rig.zmq.socket(zmq.ROUTER)
        port = socket.bind_to_random_port("tcp://127.0.0.1")

        board = HintBoard()

        async def read():
            while True:
                *envelope, data = await socket.recv_multipart()
                if isinstance(message := decode(data), StatusRequest):
                    if self.status:
                        await socket.send_multipart([*envelope, encode(self.status)])
                    self.pings += 1
                    self.rig.changed()
                    continue
                if isinstance(message, HintsRequest):
                    await socket.send_multipart([*envelope, encode(board.answer(message))])
                    continue
                self.cancels.append(message.req_id)
                self.rig.arrived(self.cancels[-1]).set()
                self.rig.changed()

        self.rig.stack.callback(asyncio.ensure_future(read()).cancel)
        return port

    async def start(self):
        app = web.Application(client_max_size=1 << 27)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.add_routes([web.get(path, self._pause) for path in ("/is_paused", "/is_sleeping")])
        app.add_routes([web.post(path, self._complete) for path in apis.GENERATING])
        app.router.add_route("*", "/{path:.*}", self._anything)
        options = {
            "handler_cancellation": True,
            "shutdown_timeout": 0.01,
            "max_field_size": 1 << 16,
        }
        self._runner = web.AppRunner(app, **options)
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
        ports = ",".join(map(str, self.alloc_ports))
        return f"{self.url}?init_port={ports}&alloc_port={ports}"

    async def kill(self):
        await self._site.stop()
        for connection in self._runner.server.connections:
            if connection.transport:
                connection.transport.abort()

    async def _health(self, _):
        if self.health is None:
            await forever()
        return web.Response(status=self.health)

    async def _models(self, request):
        if not self._lets_in(request):
            return refusal(401)
        cards = [{"id": self.model, "max_model_len": self.max_model_len, "owned_by": self.owner}]
        cards += [{"id": name, "parent": self.model} for name in sorted(self.adapters)]
        return web.json_response({"object": "list", "data": cards})

    async def _pause(self, request):
        if self.is_paused is None:
            return refusal(404)
        return web.json_response({request.path[1:]: self.is_paused})

    def _lets_in(self, request):
        return not self.api_key or request.headers.get("Authorization") == f"Bearer {self.api_key}"

    async def _anything(self, request):
        self.seen.append((request.method, request.raw_path, await request.read()))
        if self.fault and (answer := await self.fault(request)) is not None:
            return answer
        if request.path.endswith("load_lora_adapter") and b"lora_name" in self.seen[-1][2]:
            adapter = (await request.json())["lora_name"]
            (self.adapters.discard if "unload" in request.path else self.adapters.add)(adapter)
            self.rig.changed()
        name = request.path.removeprefix("/v1/responses/").split("/")[0]
        if name.startswith("resp_") and name not in self.stored:
            return refusal(404)
        return web.json_response({"path": request.raw_path, "port": self.port})

    async def _complete(self, request):
        if not self._lets_in(request):
            return refusal(401)
        if self.is_broken:
            return refusal(500)
        body = await request.json()
        params = body.get("kv_transfer_params") or {}
        if self.head is None and "logprobs" in body:
            return refusal(400)
        if params.get("pd_describe"):
            while self.hangs:
                await asyncio.sleep(0.01)
            return self._describe(request)
        if str(body.get("prompt")).startswith("Harbour log"):
            return await self._canary(body, params)
        self.seen.append((request.method, request.raw_path, await request.read()))
        self.requests.append(body)
        self.headers.append(request.headers)
        self.rig.changed()
        try:
            if self.fault and (answer := await self.fault(request)) is not None:
                return answer
            if body.get("model", self.model) not in [self.model, *self.adapters]:
                return refusal(404)
            if body.get("temperature", 0) < 0:
                return refusal(400)
            if "disagg_spec" in params:
                return await self._prefill(body, params["disagg_spec"])
            if "pd_req_id" in params:
                await self.rig.arrived(params["pd_req_id"]).wait()
            return await self._decode(request, body, cached=99 if params else 0)
        except asyncio.CancelledError:
            self.aborted += 1
            self.rig.changed()
            raise

    async def _canary(self, body, params):
        prompt = body["prompt"]
        if self.max_model_len and len(prompt) + body["max_tokens"] > self.max_model_len:
            return refusal(400)
        # LMCache's decoder is given no id, and finds the KV by what the request holds.
        name = params.get("pd_req_id") if self.ours else body["cache_salt"]
        loaded = None if self.fails_loads else self.rig.sent_weights.get(name)
        if spec := params.get("disagg_spec"):
            self.canaries.append(spec["receiver_alloc_port"][0])
            self.rig.sent_weights[spec["req_id"] if self.ours else name] = self.weights
            await self._prefill(body | {"stream": False}, spec)
        else:
            assert self.ours or self.role != "sender", "LMCache's prefiller needs a disagg_spec"
        reply = self._logprobs(weights := loaded or self.weights)
        places = [f"{prompt} {place}" for place in range(body["max_tokens"])]
        reply["choices"][0]["text"] = "".join(self._token(weights, place) for place in places)
        if params.get("pd_count_loaded"):
            reply["kv_transfer_params"] = {"pd_loaded_tokens": len(prompt) if loaded else 0}
        return web.json_response(reply)

    def _token(self, weights, place):
        is_slip = self.slips and random.Random(place).randrange(self.slips) == 0
        return (
            " ???"
            if is_slip
            else f" {random.Random(f'{weights:.0f} {place}').randrange(900) + 100}"
        )

    def _describe(self, request):
        self.describes += 1
        rank = int(request.headers.get("X-data-parallel-rank", self.dp_size - 1))
        if self.dp_size and rank >= self.dp_size:
            return refusal(400)
        engine = {
            "role": self.role,
            "receiver_host": ["0.0.0.0"] * len(self.alloc_ports),
            "receiver_init_port": list(range(1, len(self.alloc_ports) + 1)),
            "receiver_alloc_port": self.alloc_ports,
            "ping_ports": [["0.0.0.0", port] for port in self.alloc_ports],
            "features": ["batch", "hints"],
        }
        if self.version:
            engine["version"] = self.version
        if self.sampling:
            engine["sampling"] = self.sampling
        if self.dp_size:
            engine |= {"is_data_parallel": True, "receiver_init_port": [100 + rank]}
        params = {"kv_transfer_params": {"pd_engine": engine} if self.ours else None}
        return web.json_response(params | self._logprobs(self.weights))

    def _logprobs(self, weights):
        rows = None
        if self.head is not None:
            rows = [{token: -rank - weights - self.head for rank, token in enumerate("abcde")}]
        return {"choices": [{"logprobs": rows and {"top_logprobs": rows}}]}

    async def _prefill(self, body, spec):
        sampling = body.get("sampling_params", body)
        limit = sampling.get("max_output_tokens", sampling.get("max_tokens"))
        if limit != 1 or body["stream"] or "n" in sampling:
            return refusal(400)
        hands_over = body["kv_transfer_params"].get("pd_hand_over")
        if "min_tokens" in sampling and not (hands_over and sampling["min_tokens"] == 1):
            return refusal(400)
        if "logprob_token_ids" in body and "logprobs" not in body:
            return refusal(400)
        prompt = body.get("prompt")
        if body["kv_transfer_params"].get("pd_batch"):
            prompt = list(map(str, body["messages"]))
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
        address = f"tcp://{spec['proxy_host']}:{spec['proxy_port']}"
        if address not in self._pushers:
            self._pushers[address] = self.rig.zmq.socket(zmq.PUSH)
            self._pushers[address].connect(address)
        data = msgspec.msgpack.encode(report) if isinstance(report, dict) else encode(report)
        await self._pushers[address].send(data)

    async def _decode(self, request, body, cached):
        asked = {key: value for key, value in body.items() if key != "kv_transfer_params"}
        digest = hashlib.sha256(json.dumps([request.path, asked]).encode()).hexdigest()
        usage = {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": cached}}
        choice = {"index": 0, "text": digest, "finish_reason": "length"}
        if request.path == "/v1/responses":
            self.stored.add(name := f"resp_{self.port}_{len(self.stored)}")
            return web.json_response({"id": name})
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
        self._arrivals, self.sent_weights = {}, {}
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

    async def call(self, method, path, **options):
        async with self.http.request(method, self.url + path, **options) as response:
            await response.read()
            return response

    async def health(self):
        return await (await self.call("GET", "/health")).json()

    async def eventually(self, condition):
        """For a state of the proxy, which has no event of its own."""
        while not condition():
            await asyncio.sleep(0.005)

    async def metrics(self):
        await asyncio.gather(*self.context.prefills, return_exceptions=True)
        async with self.http.get(f"{self.url}/metrics") as response:
            return (await response.text()).replace("pdtransfer_proxy_", "")

    async def check_health(self):
        await self.context.fleet.settle(self.context.fleet.roster.engines.values())
        await self.context.fleet.await_canaries()
