"""The hand-over of first tokens, under each way in which a real server may take its steps."""

import json
from collections import Counter

import pytest

from tests.kit import until
from tests.vllm import crowd, servers
from tests.vllm.flows import held, streamed
from tests.vllm.servers import Server, assert_same, fresh_id, token_ids

pytestmark = [pytest.mark.timeout(900), pytest.mark.servers, pytest.mark.long]

NGRAMS = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
WAYS = {
    "asynchronous": (["--async-scheduling"], 1),
    "speculation": (["--speculative-config", json.dumps(NGRAMS | {"prompt_lookup_min": 1})], 1),
    "pipeline": (["-pp", 2], 2),
}


@pytest.fixture(scope="module")
def prefiller(tiny_model, tmp_path_factory):
    with Server(tiny_model, tmp_path_factory.mktemp("prefiller") / "log") as server:
        yield server


@pytest.mark.parametrize("way", WAYS)
def test_many_kinds_of_request_get_one_servers_answers(prefiller, tiny_model, tmp_path, way):
    flags, ranks = WAYS[way]
    with Server(tiny_model, tmp_path / "log", *flags, ranks=ranks) as other:
        for pair in [(prefiller.ready(), other.ready()), (other, prefiller)]:
            with servers.proxy(*pair, tmp_path / "proxy.log") as proxy:
                servers.routing(proxy, pair[1])
                crowd.check_in_float32(*pair, proxy, with_faults=False)


def test_sampling_keeps_its_distribution_and_a_seed_its_answer(tiny_model, tmp_path):
    """Both servers are new, so their generators would draw in step."""
    with (
        Server(tiny_model, tmp_path / "p.log") as first,
        Server(tiny_model, tmp_path / "d.log") as second,
    ):
        pair, prompt = (first.ready(), second.ready()), token_ids(0, 20)
        # At this temperature the two tokens are about equally likely, after any prompt.
        coin = {"allowed_token_ids": [1000, 1001], "temperature": 100, "max_tokens": 2}
        answers = [
            held(*pair, prompt, cache_salt=fresh_id(), return_token_ids=True, **coin)
            for _ in range(200)
        ]
        counts = Counter(tuple(answer["choices"][0]["token_ids"]) for answer in answers)
        # Each count is 50, give or take 6. A repeated draw would make two of them 0.
        assert len(counts) == 4 and all(20 < count < 80 for count in counts.values()), counts
        until(lambda: second.first_tokens() == 200)

        seeded = {"seed": 3, "temperature": 1, "max_tokens": 12}
        for flow in (streamed, held):
            answer = flow(*pair, prompt, cache_salt=fresh_id(), **seeded)
            assert_same(answer, second.alone(prompt, **seeded))
