"""Real vLLM servers and routers, each in a process group of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import psutil
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.kit import HOST, free_port, prompt, until

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK = 64
BLOCK = 32
START_S = 420
REQUEST_S = 90  # under the connector's own deadline, so a load that waits in vain fails its test
BIN = Path(sys.executable).parent
QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
}
ENVIRONMENT = QUIET | {
    "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",  # the sampler is compiled even in eager mode
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CACHE_ROOT": str(BIN.parent / "cache"),
}


class Process:
    environment = ENVIRONMENT
    may_recover = True  # from a /health that answers with an error

    def __init__(self, command, port, log, environment=None, cwd=None):
        self.cwd = cwd
        self._environment = self.environment | (environment or {})
        self.url, self.log = f"http://{HOST}:{port}", log
        self._command = list(map(str, command))
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                self._command,
                cwd=self.cwd,
                env=os.environ | self._environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def ready(self):
        deadline, pause = time.monotonic() + START_S, threading.Event()
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(requests.RequestException):
                health = requests.get(f"{self.url}/health", timeout=5)
                if health.ok:
                    return self
                if not self.may_recover:
                    break
            pause.wait(0.2)
        pytest.fail(f"{self._command[:3]} is not up:\n{self.log.read_text()[-8000:]}")

    def refusal(self):
        """Wait for it to fail at its start, and return its log."""
        assert self._process.wait(START_S)
        return self.log.read_text()

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self._process.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.signal(signal.SIGCONT)
        self.signal(signal.SIGTERM)  # so that vLLM removes its shared memory
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self.kill()

    def says(self, text):
        until(lambda: text in self.log.read_text(), f"{text!r} in {self.log}")

    def post(self, prompt, params=None, **fields):
        body = {"model": "m", "prompt": prompt, "max_tokens": 6, "temperature": 0, "logprobs": 3}
        if params is not None:
            body["kv_transfer_params"] = params
        return requests.post(f"{self.url}/v1/completions", json=body | fields, timeout=REQUEST_S)

    def complete(self, prompt, params=None, **fields):
        response = self.post(prompt, params, **fields)
        assert response.ok, response.text
        return response.json()

    def call(self, route, **fields):
        response = requests.post(f"{self.url}/{route}", json=fields, timeout=REQUEST_S)
        assert response.ok, response.text

    def metric(self, name, **labels):
        return sum(x.value for x in self._samples(name) if labels.items() <= x.labels.items())

    def labels(self, name):
        return self._samples(name)[0].labels

    def _samples(self, name):
        text = requests.get(f"{self.url}/metrics", timeout=REQUEST_S).text
        lines = "\n".join(line for line in text.splitlines() if line.startswith(name))
        families = text_string_to_metric_families(lines)
        return [sample for family in families for sample in family.samples if sample.name == name]


class Server(Process):
    """It plays either side, or with a `role` of None has no connector.

    `nixl_at` is NixlConnector's place beside ours in MultiConnector.
    """

    may_recover = False  # vLLM answers so only once its engine has died
    flags = "--enforce-eager", "--dtype", "float32", "--block-size", BLOCK, "--max-num-seqs", 8
    flags += "--max-model-len", 1024, "--kv-cache-memory-bytes", 192 << 20
    settings = (("chunk_size", CHUNK), ("pd_buffer_size", "64MiB"))

    def __init__(
        self,
        model,
        log,
        *flags,
        ranks=1,
        role="kv_both",
        on_failure="recompute",
        nixl_at=None,
        cwd=None,
        environment=None,
        **settings,
    ):
        port, self.ranks = free_port(), ranks
        transfer = {
            "kv_connector": "PDTransferConnector",
            "kv_role": role,
            "kv_load_failure_policy": on_failure,
            "kv_connector_extra_config": dict(self.settings) | settings,
        }
        environment = {"VLLM_SERVER_DEV_MODE": "1", **(environment or {})}  # for resets and RPCs
        if nixl_at is not None:
            connectors = [transfer]
            connectors.insert(nixl_at, {"kv_connector": "NixlConnector", "kv_role": "kv_both"})
            transfer = transfer | {"kv_connector": "MultiConnector"}
            transfer["kv_connector_extra_config"] = {"connectors": connectors}
            environment["VLLM_NIXL_SIDE_CHANNEL_HOST"] = HOST
            environment["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
        command += ["--served-model-name", "m", "--host", HOST, "--port", port, *self.flags]
        if role:
            command += ["--kv-transfer-config", json.dumps(transfer)]
        command += flags
        super().__init__(command, port, log, environment, cwd)

    def alone(self, prompt, **fields):
        """One server's answer. The salt keeps every cache out of it, now and later."""
        return self.complete(prompt, **fields | {"cache_salt": fresh_id()})

    def spec(self, req_id, **fields):
        reply = self.complete([1], {"pd_describe": True}, max_tokens=1)
        return {"req_id": req_id, **reply["kv_transfer_params"]["pd_engine"], **fields}

    def rpc(self, method, *args, **kwargs):
        """Call a method of the workers, and return the first one's result."""
        body = {"method": method, "args": args, "kwargs": kwargs}
        response = requests.post(f"{self.url}/collective_rpc", json=body, timeout=REQUEST_S)
        assert response.ok, response.text
        return response.json()["results"][0] if response.content else None

    @contextlib.contextmanager
    def stopped(self, title="Worker"):
        """One process of the server is stopped, while the others go on answering /health."""
        family = psutil.Process(self._process.pid).children(recursive=True)
        process = [each for each in family if title in each.cmdline()[0]][-1]
        process.suspend()
        try:
            yield
        finally:
            process.resume()

    def reset(self):
        """vLLM's plain reset of its prefix cache. It fails while any block is in use."""
        return requests.post(f"{self.url}/reset_prefix_cache", timeout=REQUEST_S).json()["success"]

    def loaded(self):
        return self.metric("pdtransfer_loaded_tokens_total", role="receiver") / self.ranks

    def computed(self):
        before_first_token = self.metric(
            "vllm:prompt_tokens_by_source_total", source="local_compute"
        )
        return before_first_token + self.metric("pdtransfer_recomputed_tokens_total")

    def first_tokens(self, outcome="taken"):
        return self.metric("pdtransfer_first_tokens_total", outcome=outcome)

    def is_clean(self):
        busy = ["vllm:kv_cache_usage_perc", "vllm:num_requests_waiting", "pdtransfer_requests"]
        pages = self.metric("pdtransfer_pages")
        return not any(map(self.metric, busy)) and pages == self.metric(
            "pdtransfer_pages", state="available"
        )

    @contextlib.contextmanager
    def loading(self, tokens):
        """Check that just so many tokens are loaded. The counter follows the reply by a step."""
        before = self.loaded()
        yield
        until(lambda: self.loaded() >= before + tokens, f"{tokens} loaded tokens")
        assert self.loaded() == before + tokens


def cache_server(folder, log, *flags, cwd=None, ram="256MiB"):
    port, metrics = free_port(), free_port()
    command = [sys.executable, "-m", "pdtransfer", "cache", "serve", "--address", f"{HOST}:{port}"]
    command += ["--ram", ram, "--disk", folder, "--disk-size", "1GiB", *flags]
    server = Process([*command, "--metrics-port", metrics], metrics, log, cwd=cwd)
    server.address = f"{HOST}:{port}"
    return server


def reconnected(engine, chunk=CHUNK):
    """Its scheduler and its worker each find the server by themselves."""
    before = engine.metric("pdtransfer_cache_loaded_tokens_total")

    def loads():
        engine.reset()
        engine.complete([99] * (chunk + 1), max_tokens=1)
        return engine.metric("pdtransfer_cache_loaded_tokens_total") > before

    until(loads, "a load from the cache")


def proxy(prefiller, decoder, log, *flags):
    """It has even the shortest prompt transferred."""
    pair = "--prefiller", prefiller.url, "--decoder", decoder.url
    return proxy_of(log, *pair, "--min-prefill-tokens", 0, *flags)


def proxy_of(log, *flags):
    port = free_port()
    command = [sys.executable, "-m", "pdtransfer", "proxy", "--port", port, *flags]
    return Process(command, port, log)


def doctor(prefiller, decoder):
    return doctor_of("--prefiller", prefiller.url, "--decoder", decoder.url)


def doctor_of(*flags):
    """Its exit status, and all that it says."""
    command = [sys.executable, "-m", "pdtransfer", "doctor", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=REQUEST_S)
    return done.returncode, done.stdout + done.stderr


def routing(proxy, decoder=None):
    """Wait until a proxy has both of its engines, and the decoder has counted its canary."""
    proxy.ready()
    until(lambda: requests.get(f"{proxy.url}/health", timeout=5).json()["prefillers"], "a pair", 90)
    if decoder:
        decoder.complete([1], max_tokens=2)
        until(decoder.is_clean)
    return proxy


def fresh_id():
    return uuid.uuid4().hex


def token_ids(seed, length):
    """A prompt within the vocabulary of the models that these servers run."""
    return [token % 49_000 for token in prompt(seed, length)]


def assert_same(answer, expected, tolerance=1e-4):
    for got, want in zip(answer["choices"], expected["choices"], strict=True):
        assert got["logprobs"]["tokens"] == want["logprobs"]["tokens"]
        assert got["logprobs"]["token_logprobs"] == pytest.approx(
            want["logprobs"]["token_logprobs"], abs=tolerance
        )


def states(proxy):
    """Return the state of each engine, as its proxy sees it."""
    health = requests.get(f"{proxy.url}/health?engines", timeout=REQUEST_S).json()
    return [engine["state"] for engine in health["engines"]]
