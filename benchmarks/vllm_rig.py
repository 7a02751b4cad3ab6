"""What the scripts on real vLLM share: an engine, its requests, and the command line."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import itertools
import json
import operator
import random
import shlex
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import requests
from figures import Row, show
from servers import HOST, WAIT_S, Server, free_port

Params = dict[str, Any]  # a request's kv_transfer_params
Measure = Callable[[argparse.Namespace, contextlib.ExitStack], Iterable[Row]]
OURS = "PDTransferConnector"
PLAIN = "no connector"
MARKED = {"kv_connector_module_path": "benchmarks.marked_connector"}  # to add to our config
AIDED = {"kv_connector_module_path": "benchmarks.nixl_connectors"}  # to add to NIXL's
TRANSFERRED = "vllm:external_prefix_cache_hits_total"
FIRST_TOKENS = "pdtransfer_first_tokens_total"
WARM_UPS = 3
REST_S = 0.02  # after each request, for its engines to go idle
GPU_FLAGS = "--max-num-seqs 64 --gpu-memory-utilization 0.05 --kv-cache-memory-bytes 5368709120"
CPU_FLAGS = "--enforce-eager --dtype float32 --kv-cache-memory-bytes 536870912"
_COUNTER_LAG_S = 5
_random = random.Random(0)


class Served(NamedTuple):
    """When a request's first two tokens came."""

    first: float
    second: float
    prefilled: float | None = None  # when the prefiller's reply came, if it came here


class Counts(NamedTuple):
    """What a decoder has counted so far."""

    loaded_tokens: float
    taken_tokens: float  # It took so many first tokens from a prefiller.


class Api(Server):
    """An engine, or a proxy in front of some."""

    @functools.cached_property
    def _session(self) -> requests.Session:
        return requests.Session()

    def post(
        self,
        prompt: list[int] | list[list[int]],
        params: Params | None,
        *,
        stream: bool,
        name: str = "",
        tokens: int = 1,
        logprobs: int | None = None,
    ) -> requests.Response:
        """Ask for so many `tokens` after each prompt. `name` is the request's id."""
        body = {"model": "m", "prompt": prompt, "temperature": 0, "stream": stream}
        body |= {"max_tokens": tokens, "ignore_eos": True, "logprobs": logprobs}
        response = self._session.post(
            f"{self.url}/v1/completions",
            data=msgspec.json.encode(body | {"kv_transfer_params": params}),
            headers={"Content-Type": "application/json", "X-Request-Id": name or uuid.uuid4().hex},
            stream=stream,
            timeout=WAIT_S,
        )
        if not response.ok:
            raise SystemExit(f"{self.log.stem} answered {response.status_code}: {response.text}")
        return response

    def complete(self, prompt: list[int], params: Params | None = None, name: str = "") -> Any:
        return self.post(prompt, params, stream=False, name=name).json()

    def two_tokens(self, prompt: list[int], params: Params | None = None, name: str = "") -> Served:
        """Tokens that share an event or a read came at the same time."""
        with self.post(prompt, params, stream=True, name=name, tokens=2) as response:
            reads = [(time.perf_counter(), data) for data in response.iter_content(None)]
        choices = [(at, x) for at, event in _events(reads) for x in event.get("choices", ())]
        if not choices or choices[-1][1].get("finish_reason") != "length":
            raise SystemExit(f"{self.log.stem} answered {b''.join(x for _, x in reads)!r}")
        (first, _), (second, _) = choices[0], choices[-1]
        return Served(first, second)


def _events(reads: Iterable[tuple[float, bytes]]) -> Iterator[tuple[float, Any]]:
    """Yield each event of a stream, with the time of the read that completed it."""
    rest = b""
    for at, data in reads:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                yield at, json.loads(line.removeprefix(b"data: "))


class Engine(Api):
    """Serves the model with room for a prompt of `tokens`. `transfer` is its connector's config,
    if it has one. In the folder `cwd`, it takes the pdtransfer that lies there."""

    def __init__(
        self,
        args: argparse.Namespace,
        tokens: int,
        transfer: Mapping[str, Any] | None,
        log: Path,
        *,
        host: str = HOST,
        namespace: str | None = None,
        flags: Sequence[str] = (),
        cwd: Path | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        port, self.nixl_port = free_port(), free_port()
        failing = {"kv_load_failure_policy": "fail"}  # A peer's recompute is then no transfer.
        command = ["ip", "netns", "exec", namespace] if namespace else []
        command += [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", args.model]
        command += ["--served-model-name", "m", "--host", host, "--port", str(port)]
        command += ["--max-model-len", str(tokens + 128)]
        command += ["--kv-transfer-config", json.dumps({**failing, **transfer})] if transfer else []
        command += [*shlex.split(args.vllm_flags), *flags]
        environment = {
            "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "86400",  # connections outlast an engine's pauses
            "VLLM_SERVER_DEV_MODE": "1",  # for resets
            "VLLM_NIXL_SIDE_CHANNEL_HOST": host,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(self.nixl_port),
            **(variables or {}),
        }
        if transfer and transfer["kv_connector"].startswith("Nixl"):
            environment["VLLM_SSM_CONV_STATE_LAYOUT"] = "DS"  # which NIXL's connectors demand
        super().__init__(command, host, port, log, environment, cwd)

    def ports(self) -> Params:
        """Where a decoder's ranks listen."""
        return self.complete([1], {"pd_describe": True})["kv_transfer_params"]["pd_engine"]

    @functools.cached_property
    def cache_config(self) -> dict[str, str]:
        return self.labels("vllm:cache_config_info")

    def forget_prefixes(self) -> None:
        """Empty vLLM's own prefix cache. Some connectors save only at the engine's next step."""

        def is_reset() -> bool:
            self.complete([1])
            reply = self._session.post(f"{self.url}/reset_prefix_cache", timeout=WAIT_S)
            return reply.json()["success"]

        self.wait(is_reset, "reset of its prefix cache")

    @contextlib.contextmanager
    def loading(self, tokens: int) -> Iterator[None]:
        """vLLM's counter must show that the requests inside took so many from a connector."""
        before = self.metric(TRANSFERRED)
        yield
        if (moved := self.metric(TRANSFERRED) - before) < tokens:
            raise SystemExit(f"{self.log.stem}: {moved:.0f} of {tokens} tokens were loaded")

    def counts(self) -> Counts:
        self.complete([1])  # A counter may lag by a step.
        return Counts(self.metric(TRANSFERRED), self.metric(FIRST_TOKENS, 'outcome="taken"'))

    def prove_transfers(self, before: Counts, count: int, tokens: int) -> bool:
        """The counters must show that `count` requests have each loaded so many `tokens` since.
        Return whether the decoder takes first tokens. If so, it must have taken each one's."""
        takes_tokens = bool(self.samples(FIRST_TOKENS))
        taken = count if takes_tokens else 0
        due = Counts(before.loaded_tokens + count * tokens, before.taken_tokens + taken)
        deadline = time.monotonic() + _COUNTER_LAG_S
        while any(map(operator.lt, now := self.counts(), due)):
            if time.monotonic() > deadline:
                outcomes = self.samples(FIRST_TOKENS)
                raise SystemExit("\n".join([f"{self.log.stem} has {now}, not {due}", *outcomes]))
        return takes_tokens


def wait_until_it_transfers(router: Api, decoder: Engine, tokens: int) -> None:
    """A router answers before it has paired its engines."""

    def transfers() -> bool:
        before = decoder.metric(TRANSFERRED)
        router.two_tokens(new_prompt(tokens))
        return decoder.metric(TRANSFERRED) >= before + tokens - 1

    router.wait(transfers, "transfer", limit_s=30)


def streamed_params(ports: Params) -> tuple[Params, Params]:
    """The prefiller's and the decoder's, for one new request in the streamed flow."""
    req_id = uuid.uuid4().hex
    spec = {"req_id": req_id, "flow": "streamed", **ports}
    return {"disagg_spec": spec, "pd_hand_over": True}, {
        "do_remote_prefill": True,
        "pd_req_id": req_id,
    }


def new_prompt(tokens: int) -> list[int]:
    return [_random.randrange(100, 8000) for _ in range(tokens)]


def new_parser(description: str | None, flags: str = CPU_FLAGS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--vllm-flags", default=flags, help="for every engine (default: %(default)s)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE")
    return parser


def new_shape_parser(description: str | None) -> argparse.ArgumentParser:
    parser = new_parser(description, GPU_FLAGS)
    parser.add_argument("--shape", help="a model that is made on the spot, such as 8b or tiny")
    parser.set_defaults(has_weights=False)
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep the servers' logs there")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    return parser


def new_gpu_parser(description: str | None) -> argparse.ArgumentParser:
    parser = new_shape_parser(description)
    parser.add_argument("--pool", help="pd_buffer_size, if not the default")
    parser.add_argument("--ram", type=float, default=12, help="of each cache, in GiB")
    return parser


def _prepare(args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    """Make the model and the folder for logs that those arguments ask for."""
    from tests.gpu.models import SHAPES, make_model

    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise SystemExit("--plot needs matplotlib: install it, or give plot.py the JSON elsewhere")
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    args.logs = args.logs or folder
    args.logs.mkdir(parents=True, exist_ok=True)
    if args.shape:
        if args.shape not in SHAPES:
            raise SystemExit(f"--shape {args.shape} is not one of {', '.join(SHAPES)}")
        args.model = str(make_model(folder / args.shape, args.shape, has_weights=args.has_weights))
        if not args.has_weights:
            args.vllm_flags += " --load-format dummy"


def run_and_plot(
    args: argparse.Namespace, measure: Measure, draw: Callable[[list[Row], Path], None]
) -> None:
    """`run`, for the arguments of `new_shape_parser`."""

    def prepared(args: argparse.Namespace, stack: contextlib.ExitStack) -> Iterable[Row]:
        _prepare(args, stack)
        return measure(args, stack)

    rows = run(args, prepared)
    if args.plot:
        draw(rows, args.plot)


def run(args: argparse.Namespace, measure: Measure) -> list[Row]:
    """Show the rows, and save each at once, so that a run that is cut short loses none. The
    servers on the stack are closed even after a SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings, rows = {name: value for name, value in vars(args).items() if name != "json"}, []
    try:
        with contextlib.ExitStack() as stack:
            for row in measure(args, stack):
                rows.append(row)
                if args.json:
                    text = json.dumps({"settings": settings, "rows": rows}, indent=2, default=str)
                    args.json.write_text(text)
    finally:
        for table, ours in itertools.groupby(rows, lambda row: row.get("table", args.model)):
            show(
                table, [{x: row[x] for x in row if x not in ("table", "times_ms")} for row in ours]
            )
    return rows
