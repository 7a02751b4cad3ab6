"""A chat service on real servers: two models, an adapter and a new version, behind one proxy."""

import contextlib
import itertools
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai
import pytest
import requests
from safetensors.torch import load_file, save_file

from tests.kit import HOST, until
from tests.vllm import servers
from tests.vllm.files import make_adapter
from tests.vllm.servers import REQUEST_S, Server, fresh_id
from tests.vllm.vision import make_llava, png_of, show

pytestmark = [pytest.mark.timeout(1500), pytest.mark.servers, pytest.mark.long]

WITH_ADAPTERS = "--enable-lora", "--dtype", "bfloat16"
AT_RUN_TIME = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
STORY = "The ferry left at six with a cargo of lemons, and the pilot reported fog. " * 20


@contextlib.contextmanager
def pair_of(model, logs, *flags, **options):
    with (
        Server(
            model, logs / f"{fresh_id()}.log", *flags, role="kv_producer", **options
        ) as prefiller,
        Server(model, logs / f"{fresh_id()}.log", *flags, role="kv_consumer", **options) as decoder,
    ):
        yield prefiller, decoder


@pytest.fixture(scope="module")
def pairs(tiny_model, smol_model, tmp_path_factory):
    logs = tmp_path_factory.mktemp("models")
    with (
        pair_of(tiny_model, logs, *WITH_ADAPTERS, environment=AT_RUN_TIME) as tiny,
        pair_of(smol_model, logs, "--served-model-name", "smol") as smol,
    ):
        yield [[server.ready() for server in pair] for pair in (tiny, smol)]


class Fleet:
    def __init__(self, stack, folder, pairs):
        self._listed = folder / "engines.yaml"
        self.name(pairs)
        flags = "--engines", self._listed, "--admin-routes", "--health-interval", 0.5
        self.proxy = stack.enter_context(servers.proxy_of(folder / "proxy.log", *flags)).ready()
        self.settle()
        usual = {"api_key": "none", "max_retries": 0, "timeout": REQUEST_S}
        self.openai = openai.OpenAI(base_url=f"{self.proxy.url}/v1", **usual)
        self.anthropic = anthropic.Anthropic(base_url=self.proxy.url, **usual)

    def name(self, pairs, weights=()):
        queries = itertools.chain((f"?weight={weight}" for weight in weights), itertools.repeat(""))
        decoders = [
            decoder.url + query for (_, decoder), query in zip(pairs, queries, strict=False)
        ]
        draft = self._listed.with_suffix(".new")
        draft.write_text(f"prefillers: {[pair[0].url for pair in pairs]}\ndecoders: {decoders}")
        draft.replace(self._listed)
        self._count = 2 * len(pairs)

    def settle(self):
        def partners():
            health = requests.get(f"{self.proxy.url}/health?engines", timeout=REQUEST_S).json()
            return [engine["partners"] for engine in health["engines"]] + health.get("problems", [])

        until(lambda: partners() == [1] * self._count, "one partner for each engine", 120)

    def chat(self, model, *texts):
        """Return the answer, the outcome and the decoder."""
        reply = self.openai.chat.completions.with_raw_response.create(
            model=model, messages=messages(*texts), max_tokens=8, temperature=0
        )
        timing = reply.headers["Server-Timing"]
        outcome = re.search(r"outcome;desc=(\w+)", timing)[1]
        return reply.parse().choices[0].message.content, outcome, timing.split('"')[1].split()[-1]

    def claude(self, model, text):
        asked = {"model": model, "messages": messages(text), "max_tokens": 8}
        with self.anthropic.messages.stream(**asked, extra_body={"temperature": 0}) as stream:
            return stream.get_final_text()


@pytest.fixture
def fleet(pairs, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Fleet(stack, tmp_path, pairs)


def messages(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def said_by(server, model, *texts):
    body = {"model": model, "messages": messages(*texts), "max_tokens": 8, "temperature": 0}
    reply = requests.post(
        f"{server.url}/v1/chat/completions",
        json=body | {"cache_salt": fresh_id()},
        timeout=REQUEST_S,
    )
    return reply.json()["choices"][0]["message"]["content"]


def test_the_official_clients_reach_two_models_and_an_adapter(fleet, pairs, tmp_path):
    (_, tiny), (_, smol) = pairs
    path = make_adapter(tmp_path / "adapter")
    fleet.proxy.call(
        "v1/load_lora_adapter", lora_name="tuned", lora_path=str(path), base_model_name="m"
    )
    assert sorted(model.id for model in fleet.openai.models.list()) == ["m", "smol", "tuned"]
    answers = {}
    for model, decoder in (("m", tiny), ("smol", smol), ("tuned", tiny)):
        answers[model] = said_by(decoder, model, STORY)
        assert fleet.chat(model, STORY) == (answers[model], "streamed", decoder.url)
        assert fleet.claude(model, f"Ahoy. {STORY}") == said_by(decoder, model, f"Ahoy. {STORY}")
    assert len(set(answers.values())) == 3
    with pytest.raises(openai.NotFoundError, match="The model `other` does not exist"):
        fleet.chat("other", STORY)
    with pytest.raises(anthropic.NotFoundError):
        fleet.claude("other", STORY)

    tiny.kill()
    tiny.start()
    tiny.ready()
    until(
        lambda: "tuned" in requests.get(f"{tiny.url}/v1/models", timeout=REQUEST_S).text,
        within_s=90,
    )
    fleet.proxy.says("has loaded the adapter 'tuned'")
    fleet.settle()
    assert fleet.chat("tuned", STORY)[:2] == (answers["tuned"], "streamed")

    flags = [
        f"--{side}={x.url}"
        for pair in pairs
        for side, x in zip(("prefiller", "decoder"), pair, strict=True)
    ]
    status, said = servers.doctor_of(*flags, "--proxy", fleet.proxy.url)
    assert status == 0 and said.count("canary: passed") == 2 and said.count(": answers") == 3, said


def test_only_a_long_new_prompt_goes_through_the_prefiller(fleet, pairs):
    prefiller, decoder = pairs[1]

    def turn(*texts):
        expected = said_by(decoder, "smol", *texts)
        until(decoder.is_clean)
        before = prefiller.metric("vllm:prompt_tokens_total"), decoder.computed()
        answer, outcome, _ = fleet.chat("smol", *texts)
        assert answer == expected
        until(decoder.is_clean)
        was_prefilled = prefiller.metric("vllm:prompt_tokens_total") > before[0]
        return answer, (outcome, was_prefilled), decoder.computed() - before[1]

    assert turn("Hello")[1] == ("short", False)
    story = f"{fresh_id()} {STORY}"
    answer, way, computed = turn(story)
    assert (way, computed) == (("streamed", True), 0)
    _, way, computed = turn(story, answer, "Why was that?")
    assert way == ("cached", False) and computed < 2 * servers.BLOCK
    assert turn(story, answer, STORY.upper())[1] == ("streamed", True)


def test_a_new_version_takes_over_under_load(fleet, pairs, copy, tmp_path):
    weights = load_file(copy / "model.safetensors")
    weights["model.layers.1.self_attn.v_proj.weight"].neg_()
    save_file(weights, copy / "model.safetensors")
    old, smol = pairs
    served, is_over = [], threading.Event()

    def client():
        while not is_over.is_set():
            text = f"{fresh_id()} {STORY}"
            served.append(fleet.chat("m", text)[1:])
            assert fleet.claude("m", text) is not None

    def decoders_of_the_next(count):
        start = len(served) + 4  # So many may have been under way.
        until(lambda: len(served) >= start + count or any(x.done() for x in clients), within_s=300)
        return Counter(decoder for _, decoder in served[start:])

    with pair_of(copy, tmp_path, *WITH_ADAPTERS) as new, ThreadPoolExecutor(4) as pool:
        for server in new:
            server.ready()
        assert said_by(new[1], "m", STORY) != said_by(old[1], "m", STORY)
        clients = [pool.submit(client) for _ in range(4)]
        try:
            fleet.name([old, new, smol], weights=(1, 0))
            fleet.settle()
            assert decoders_of_the_next(10).keys() == {old[1].url}
            fleet.name([old, new, smol], weights=(1, 1))
            assert decoders_of_the_next(40).keys() == {old[1].url, new[1].url}
            fleet.name([new, smol])
            fleet.settle()
            assert decoders_of_the_next(10).keys() == {new[1].url}
        finally:
            is_over.set()
        for each in clients:
            each.result()
    assert {outcome for outcome, _ in served} == {"streamed"}
    assert not fleet.proxy.metric("pdtransfer_proxy_failures_total")
    assert not fleet.proxy.metric("pdtransfer_proxy_canaries_total", result="failed")


def test_another_chat_template_fails_the_canary(pairs, smol_model, tmp_path):
    template = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
    flags = "--served-model-name", "smol", "--chat-template", template
    with Server(smol_model, tmp_path / "log", *flags) as other:
        status, said = servers.doctor(other.ready(), pairs[1][1])
    assert status == 1 and "different prompts of one chat" in said, said


def test_an_image_that_changes_between_two_fetches_is_not_mixed_up(smol_model, tmp_path):
    colours, fetched = itertools.cycle(["red", "blue"]), []

    class Changing(BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(png_of(next(colours) if "changing" in self.path else "green"))

    model = tmp_path / "llava"
    environment = make_llava(model, smol_model)
    with (
        ThreadingHTTPServer((HOST, 0), Changing) as site,
        pair_of(model, tmp_path, environment=environment) as (prefiller, decoder),
    ):
        threading.Thread(target=site.serve_forever, daemon=True).start()
        flags = "--prefiller", prefiller.ready().url, "--decoder", decoder.ready().url
        with servers.proxy_of(tmp_path / "proxy.log", *flags) as proxy:
            servers.routing(proxy, decoder)
            before = decoder.loaded()
            answer, _ = show(proxy, None, url=f"http://{HOST}:{site.server_port}/changing")
            until(decoder.is_clean)
            assert len(fetched) == 2 and decoder.loaded() == before and not decoder.first_tokens()
            assert answer in [pytest.approx(show(decoder, x)[0], abs=1e-4) for x in ("red", "blue")]
            answer, _ = show(proxy, None, url=f"http://{HOST}:{site.server_port}/steady")
            until(lambda: decoder.loaded() > before)
            assert answer == pytest.approx(show(prefiller, "green")[0], abs=1e-4)
        site.shutdown()
