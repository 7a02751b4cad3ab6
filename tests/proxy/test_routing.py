import itertools
import json
import random

import pytest
from typer.testing import CliRunner

from pdtransfer.cli import app
from pdtransfer.errors import UsageError
from pdtransfer.proxy.http.apis import CHAT
from pdtransfer.proxy.http.bodies import Body
from pdtransfer.proxy.replay.hits import count_hits
from pdtransfer.proxy.replay.trace import TraceRequest, read_trace
from pdtransfer.proxy.request.completion import Completion
from pdtransfer.proxy.routing import policies
from pdtransfer.proxy.routing.prefixes import PrefixCache


def conversations(system_blocks, turn_blocks, returning, requests=2000):
    rng, fresh = random.Random(0), itertools.count(system_blocks)
    open_ones, trace = [], []
    for now in range(requests):
        if open_ones and rng.random() < returning:
            history = rng.choice(open_ones[-100:])
        else:
            open_ones.append(history := list(range(system_blocks)))
        history += itertools.islice(fresh, rng.randint(1, turn_blocks))
        trace.append(TraceRequest(list(history), now))
    return trace


@pytest.mark.parametrize("workers", [2, 8])
@pytest.mark.parametrize("shape", [(1, 8, 0.7), (0, 60, 0.5), (100, 2, 0.0), (0, 4, 0.0)])
def test_nearly_all_possible_hits_with_an_even_load(shape, workers):
    result = count_hits(conversations(*shape), workers, cache_blocks=20_000)
    assert result.hit_rate >= 0.95 * result.ideal_hit_rate
    assert result.max_load_ratio <= 1.15


def test_a_stuck_worker_loses_even_its_own_prefix():
    policy = policies.CacheAware()
    chosen = []
    for turn in range(100):
        assignment = policy.assign("ab", [0, 1, 2, 3, *(f"{turn}.{i}" for i in range(4))])
        chosen.append(assignment.worker)
        if assignment.worker == "b":
            assignment.finish()
    assert chosen[0] == "a" and chosen.count("a") < 35


def test_the_index_is_bounded_and_keeps_heads():
    cache = PrefixCache(4)
    cache.add(range(10))
    cache.add("a")
    assert (len(cache), cache.match(range(10))) == (4, 3)


def test_blocks_follow_the_conversation_the_model_and_the_salt():
    def blocks(*texts, **fields):
        messages = [{"role": "user", "content": text} for text in texts]
        return Completion(
            Body(json.dumps({"messages": messages} | fields).encode()), CHAT
        ).outline.blocks

    first = blocks("a" * 2000)
    assert blocks("a" * 2000, "more")[:3] == first[:3]
    for other in (blocks("b" + "a" * 1999), blocks("a" * 2000, cache_salt="x")):
        assert not set(other) & set(first)


def test_replay_prints_fractions_of_blocks(tmp_path):
    path = tmp_path / "trace.jsonl"
    lines = [json.dumps({"hash_ids": ids}) for ids in ([1, 2], [3, 4], [3, 4], [1, 2])]
    path.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    command = ["replay", str(path), "--workers", "2", "--cache-blocks", "2", "--json"]
    assert json.loads(CliRunner().invoke(app, command).stdout) == {
        "hit_rate": 0.5,
        "round_robin_hit_rate": 0.0,
        "ideal_hit_rate": 0.5,
        "max_load_ratio": 1.0,
    }


@pytest.mark.parametrize(
    ("content", "message"), [("", "nothing to replay"), ('{"hash_ids": [1]}\n{}', ":2: .*hash_ids")]
)
def test_a_bad_trace_is_explained(tmp_path, content, message):
    (path := tmp_path / "trace.jsonl").write_text(content)
    with pytest.raises(UsageError, match=message):
        read_trace(path)
