"""Real vLLM inside other programs: NVIDIA Dynamo, and LMCache's connector."""

import contextlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

from tests.kit import HOST, free_port, until
from tests.namespaces import own_network
from tests.vllm import servers
from tests.vllm.servers import BLOCK, CHUNK, REQUEST_S, Process, Server, assert_same, token_ids

pytestmark = [
    pytest.mark.timeout(1200),
    pytest.mark.servers,
    pytest.mark.long,
    pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace needs root"),
]

ROOT = Path(__file__).parents[2]
# No release of Dynamo runs on a vLLM that we support.
DYNAMO = [f"{name}==1.7.0.dev20261026" for name in ("ai-dynamo", "ai-dynamo-runtime")]
# Dynamo imports this for images' sake, and it needs torchvision, which has no build here.
WITHOUT_TORCHVISION = """import sys, unittest.mock
sys.modules["transformers.models.qwen2_vl.image_processing_qwen2_vl"] = unittest.mock.MagicMock()
"""
STORY = "The word is marmalade. " + "Rain fell on the quiet town all day. " * 40 + "The word is"


@pytest.fixture(scope="module")
def dynamos_packages():
    folder = Path(sys.prefix, "dynamo")
    if not (folder / "sitecustomize.py").exists():
        install = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--upgrade",
            "--target",
        ]
        subprocess.run([*install, folder, *DYNAMO, "zstandard", "redis<9"], check=True, timeout=600)
        (folder / "sitecustomize.py").write_text(WITHOUT_TORCHVISION)
    return folder


class Dynamo:
    """Its processes find each other through a folder."""

    def __init__(self, stack, packages, model, folder):
        self._stack, self._model, self._folder = stack, model, folder
        hosts = "TCP_RPC", "TCP_RESPONSE_STREAM", "SYSTEM", "EVENT_PLANE"
        self._environment = {f"DYN_{name}_HOST": HOST for name in hosts} | {
            "PYTHONPATH": str(packages),
            "HF_HUB_OFFLINE": "1",
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": str(folder / "discovery"),
            "DYN_REQUEST_PLANE": "tcp",
            "DYN_EVENT_PLANE": "zmq",
        }

    def frontend(self, *flags):
        port = free_port()
        return self._start(
            ["dynamo.frontend", "--http-host", HOST, "--http-port", port, *flags], port
        )

    def worker(self, mode, role, *flags, **settings):
        port = free_port()
        transfer = {"kv_connector": "PDTransferConnector", "kv_role": role}
        transfer["kv_connector_extra_config"] = dict(Server.settings) | settings
        command = ["dynamo.vllm", "--disaggregation-mode", mode, "--model", self._model]
        command += ["--served-model-name", "m", *Server.flags, *flags]
        command += ["--kv-transfer-config", json.dumps(transfer)]
        return self._start(command, port, DYN_SYSTEM_PORT=str(port))

    def _start(self, command, port, **more):
        log = self._folder / f"{port}.log"
        process = Process([sys.executable, "-m", *command], port, log, self._environment | more)
        return self._stack.enter_context(process)


@pytest.fixture
def dynamo(dynamos_packages, smol_model, tmp_path):
    """Some of its sockets listen on every interface."""
    with own_network(), contextlib.ExitStack() as stack:
        yield Dynamo(stack, dynamos_packages, smol_model, tmp_path)


def text_of(server, prompt, **fields):
    reply = server.post(prompt, **{"logprobs": None, "max_tokens": 10} | fields)
    return reply.ok and [choice["text"] for choice in reply.json()["choices"]]


def test_behind_dynamo_the_answers_are_one_engines(dynamo, smol_model, tmp_path):
    front = dynamo.frontend()
    prefiller = dynamo.worker("prefill", "kv_producer", local_cpu=True, max_local_cpu_size=0.25)
    decoder = dynamo.worker("decode", "kv_consumer")
    with Server(smol_model, tmp_path / "alone.log", role=None) as alone:
        prompts = [f"{number} {STORY}" for number in range(6)] + ["Hello"]
        expected = [text_of(alone.ready(), prompt) for prompt in prompts]
        tokens = sum(alone.complete(x)["usage"]["prompt_tokens"] for x in prompts[:-1])
    prefiller.ready(), decoder.ready()

    def loaded():
        return decoder.metric("pdtransfer_loaded_tokens_total")

    until(lambda: text_of(front, f"{os.urandom(4).hex()} {STORY}") and loaded(), "a transfer", 120)
    assert text_of(front, "Hello")
    before = loaded()
    until(lambda: not decoder.metric("pdtransfer_requests"))
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(lambda prompt: text_of(front, prompt), prompts)) == expected
    until(lambda: loaded() - before >= tokens - len(prompts), "the loads")
    assert prefiller.metric("pdtransfer_cache_chunks", tier="ram")
    assert not decoder.metric("pdtransfer_failures_total")


def test_dynamos_router_finds_a_prompt_in_the_cache_once_the_gpu_has_lost_it(dynamo):
    def worker():
        events = {"enable_kv_cache_events": True, "endpoint": f"tcp://*:{free_port()}"}
        flags = "--num-gpu-blocks-override", 34, "--kv-events-config", json.dumps(events)
        return dynamo.worker("agg", "kv_both", *flags, local_cpu=True, max_local_cpu_size=1)

    def by_worker(name, **labels):
        return [each.metric(name, **labels) for each in workers]

    front, workers = dynamo.frontend("--router-mode", "kv"), [worker(), worker()]
    for each in workers:
        each.ready()
    prompts = [token_ids(seed, 6 * CHUNK + 1) for seed in range(100, 112)]
    seeds = iter(range(100))

    def both_serve():
        text_of(front, token_ids(next(seeds), 2 * CHUNK))
        return all(by_worker("pdtransfer_cache_chunks", tier="ram"))

    until(
        lambda: '"m"' in requests.get(f"{front.ready().url}/v1/models", timeout=REQUEST_S).text,
        within_s=120,
    )
    until(both_serve, within_s=120)
    expected = [text_of(front, prompt) for prompt in prompts]
    # A worker's blocks hold two prompts, so these leave none of those there.
    for seed in range(200, 212):
        text_of(front, token_ids(seed, 6 * CHUNK + 1))
    assert not any(by_worker("pdtransfer_cache_loaded_tokens_total"))
    assert [text_of(front, prompt) for prompt in prompts] == expected
    whole = len(prompts) * 6 * CHUNK
    until(lambda: sum(by_worker("pdtransfer_cache_loaded_tokens_total")) == whole, "every hit")
    assert all(by_worker("pdtransfer_cache_loaded_tokens_total"))


def test_the_manuals_commands_under_lmcaches_connector(smol_model, tmp_path):
    manual = (ROOT / "docs" / "lmcache.md").read_text()
    connectors = map(json.loads, re.findall(r"--kv-transfer-config '(.*?)'", manual, re.S))
    files = re.findall(r"LMCACHE_CONFIG_FILE=(examples/\S+)", manual)
    flags = re.search(r"pdtransfer proxy (.*?)\n```", manual, re.S)[1].replace("\\\n", "").split()
    paths = [Path(__file__).with_name("lmcache_on_cpu"), Path(sys.prefix, "lmcache")]
    environment = dict(each.split("=") for each in re.search(r"export (.*)", manual)[1].split())
    environment |= {"LMCACHE_PD_BUFFER_DEVICE": "cpu", "LMCACHE_MAX_LOCAL_CPU_SIZE": "0.05"}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    with own_network(), contextlib.ExitStack() as stack:

        def serve(file, connector):
            own = environment | {"LMCACHE_CONFIG_FILE": file}
            transfer = (
                "--kv-transfer-config",
                json.dumps(connector),
                "--gpu-memory-utilization",
                0.1,
            )
            log = tmp_path / f"{Path(file).stem}.log"
            return stack.enter_context(
                Server(smol_model, log, *transfer, role=None, cwd=ROOT, environment=own)
            )

        prefiller, decoder = (each.ready() for each in list(map(serve, files, connectors)))
        urls = {"8100": prefiller.url, "8200": decoder.url}
        flags = [
            re.sub(r"http://127.0.0.1:(\d+)", lambda x: urls[x[1]], flag.strip("'"))
            for flag in flags
        ]
        flags = [flag.replace("examples/", f"{ROOT}/examples/") for flag in flags]
        alone = stack.enter_context(Server(smol_model, tmp_path / "alone.log", role=None)).ready()
        proxy = stack.enter_context(servers.proxy_of(tmp_path / "proxy.log", *flags)).ready()
        for length in (BLOCK, 9 * BLOCK + 5, 20 * BLOCK - 1):
            ids = token_ids(length, length)
            before = decoder.metric(
                "vllm:prompt_tokens_by_source_total", source="external_kv_transfer"
            )
            assert_same(proxy.complete(ids), alone.alone(ids), 1e-3)
            after = decoder.metric(
                "vllm:prompt_tokens_by_source_total", source="external_kv_transfer"
            )
            assert after - before >= len(ids) - 1
