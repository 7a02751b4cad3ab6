"""Two real decoders share conversations, and one takes over the answers of the other."""

import contextlib
import itertools
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.kit import until
from tests.vllm import servers
from tests.vllm.servers import Server
from tests.vllm.streams import Stream

pytestmark = [pytest.mark.timeout(1500), pytest.mark.servers, pytest.mark.long]

STREAMS = 32
FLAGS = "--max-num-seqs", STREAMS, "--kv-cache-memory-bytes", 768 << 20
TOPICS = ["the sea", "a lighthouse", "emoji, with many of them 🌊", "北京, in Chinese", "bread"]


def bodies(tokens):
    """Completions and chats, some with stop strings that never come, and some with late ones."""
    for number in range(STREAMS):
        text = f"Write story number {number}, a long one, about {TOPICS[number % len(TOPICS)]}."
        chat = {"messages": [{"role": "user", "content": text}]}
        body = (chat if number % 2 else {"prompt": text}) | {"max_tokens": tokens}
        body["min_tokens"] = tokens - 10
        if number % 3 == 0:
            body["stop"] = [" the zebra", "." if number % 4 else "zzz"]
        yield body


@contextlib.contextmanager
def fleet(model, logs, *flags):
    with (
        Server(model, logs / "p.log", *FLAGS, *flags) as prefiller,
        Server(model, logs / "doomed.log", *FLAGS, *flags) as doomed,
        Server(model, logs / "heir.log", *FLAGS, *flags) as heir,
    ):
        for server in (prefiller, doomed, heir):
            server.ready()
        yield prefiller, doomed, heir


def lose(engines, logs, how, asked):
    """Start streams on one decoder, and lose it once each has begun. Return those streams."""
    prefiller, doomed, heir = engines
    listed = logs / "engines.yaml"
    listed.write_text(f"prefillers: [{prefiller.url}]\ndecoders: [{doomed.url}, {heir.url}]")
    with servers.proxy_of(logs / "proxy.log", "--engines", listed) as proxy:
        proxy.ready()
        until(
            lambda: proxy.metric("pdtransfer_proxy_canaries_total", result="passed") == 2,
            within_s=90,
        )
        heir.call("pause?clear_cache=false")
        until(lambda: "paused" in servers.states(proxy))
        streams = [Stream(proxy, body) for body in asked]
        until(lambda: all(len(stream.events) > 3 for stream in streams), within_s=300)
        heir.call("resume")
        until(lambda: "paused" not in servers.states(proxy))
        assert not any(stream.is_done for stream in streams)
        before = [len(stream.times) for stream in streams]
        how(doomed)
        for stream, events in zip(streams, before, strict=True):
            del stream.whole().times[: events - 1]
        resumed = proxy.metric("pdtransfer_proxy_resumes_total", result="resumed")
        failed = proxy.metric("pdtransfer_proxy_requests_total", status="502")
    return streams, resumed, failed


def kill_its_engine(server):
    """Its HTTP server lives on for a while, and ends each stream with an error."""
    family = psutil.Process(server._process.pid).children()
    next(each for each in family if "EngineCore" in each.cmdline()[0]).kill()


def test_32_streams_survive_a_decoder_that_is_killed(smol_model, tmp_path):
    with fleet(smol_model, tmp_path) as engines:
        asked = list(bodies(tokens=60))
        expected = [stream.answer() for stream in [Stream(engines[0], body) for body in asked]]
        streams, resumed, failed = lose(engines, tmp_path, Server.kill, asked)
        assert [stream.answer() for stream in streams] == expected
        assert (resumed, failed) == (STREAMS, 0)


def test_streams_survive_each_kind_of_end_but_a_grammar_does_not(tiny_model, tmp_path):
    """The random model writes many halves of characters."""
    ends = [
        lambda server: os.kill(server._process.pid, signal.SIGTERM),
        kill_its_engine,
        Server.kill,
    ]
    with fleet(tiny_model, tmp_path) as engines:
        asked = list(bodies(tokens=300))[:-1]
        expected = [stream.answer() for stream in [Stream(engines[0], body) for body in asked]]
        grammar = {"prompt": "1", "max_tokens": 900, "structured_outputs": {"regex": "[0-9]{900}"}}
        for how in ends:
            (*streams, bound), resumed, failed = lose(engines, tmp_path, how, [*asked, grammar])
            assert [stream.answer() for stream in streams] == expected
            assert (resumed, failed) == (len(asked), 1)
            assert any("error" in event for event in bound.events)
            engines[1].kill()
            engines[1].start()
            engines[1].ready()


def test_conversations_stay_on_their_decoder_through_three_proxies(tiny_model, tmp_path):
    def converse(number):
        messages, decoders = [], []
        for turn in range(6):
            messages.append({"role": "user", "content": f"Talk {number}, turn {turn}. " * 4})
            proxy = proxies[(number + turn) % len(proxies)]
            stream = Stream(proxy, {"messages": list(messages), "max_tokens": 30, "min_tokens": 30})
            messages.append({"role": "assistant", "content": stream.answer()["text"][:100]})
            decoders.append(stream.headers["Server-Timing"].split('"')[1].split()[-1])
        return decoders

    with fleet(tiny_model, tmp_path) as (prefiller, *decoders), contextlib.ExitStack() as stack:
        flags = [f"--prefiller={prefiller.url}", *(f"--decoder={each.url}" for each in decoders)]
        proxies = [
            servers.routing(stack.enter_context(servers.proxy_of(tmp_path / name, *flags)))
            for name in "abc"
        ]
        with ThreadPoolExecutor(STREAMS) as pool:
            talks = list(pool.map(converse, range(STREAMS)))
    stays = [one == other for talk in talks for one, other in itertools.pairwise(talk)]
    turns = Counter(itertools.chain(*talks))
    print("stay:", sum(stays) / len(stays), turns)
    assert sum(stays) >= 0.9 * len(stays)
    assert max(turns.values()) <= 1.25 * turns.total() / len(decoders)
