"""The hand-over of first tokens, under each way in which a real server may take its steps."""

import itertools
import json
import math
from collections import Counter

import pytest

from tests.kit import until
from tests.vllm import crowd, servers
from tests.vllm.flows import held, streamed
from tests.vllm.servers import Server, assert_same, fresh_id, token_ids

pytestmark = [pytest.mark.timeout(900), pytest.mark.servers, pytest.mark.long]

NGRAMS = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
WAYS = {
    "asynchronous": ["--async-scheduling"],
    "speculation": ["--speculative-config", json.dumps(NGRAMS | {"prompt_lookup_min": 1})],
}
SIDES = [1000, 1001]
HOT = 2
THROWS = 500


def chance(server, prompt, token):
    """Return how likely one server is to sample a token of the two."""
    asked = {"max_tokens": 1, "logprobs": 2, "logprob_token_ids": SIDES} | crowd.AS_IDS
    (row,) = server.alone(prompt, **asked)["choices"][0]["logprobs"]["top_logprobs"]
    weights = {side: math.exp(row[f"token_id:{side}"] / HOT) for side in SIDES}
    return weights[token] / sum(weights.values())


@pytest.fixture(scope="module")
def prefiller(tiny_model, tmp_path_factory):
    with Server(tiny_model, tmp_path_factory.mktemp("prefiller") / "log") as server:
        yield server


@pytest.mark.parametrize("way", WAYS)
def test_many_kinds_of_request_get_one_servers_answers(prefiller, tiny_model, tmp_path, way):
    with Server(tiny_model, tmp_path / "log", *WAYS[way]) as other:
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
        coin = {"allowed_token_ids": SIDES, "temperature": HOT, "max_tokens": 2}
        answers = [
            held(*pair, prompt, cache_salt=fresh_id(), return_token_ids=True, **coin)
            for _ in range(THROWS)
        ]
        counts = Counter(tuple(answer["choices"][0]["token_ids"]) for answer in answers)
        for one, two in itertools.product(SIDES, SIDES):
            share = chance(first, prompt, one) * chance(first, [*prompt, one], two)
            deviation = math.sqrt(THROWS * share * (1 - share))
            # A repeated draw would make one of the four counts 0.
            assert abs(counts[one, two] - THROWS * share) < 4.5 * deviation < THROWS * share, counts
        until(lambda: second.first_tokens() == THROWS)

        seeded = {"seed": 3, "temperature": 1, "max_tokens": 12}
        for flow in (streamed, held):
            answer = flow(*pair, prompt, cache_salt=fresh_id(), **seeded)
            assert_same(answer, second.alone(prompt, **seeded))
