import json
import random

import pytest
from typer.testing import CliRunner

from pdtransfer.cli import app

FLAGS = {
    "--first-token-target": "2",
    "--token-target": "0.03",
    "--prefill-rate": "10000",
    "--step-time": "0.01",
    "--full-step-time": "0.025",
    "--seats": "16",
}


@pytest.fixture
def replay(tmp_path):
    """Replay ten requests a second, with these lengths."""

    def run(prompt, answer, *more, **changes):
        rng = random.Random(0)
        requests = [
            {"timestamp": at, "hash_ids": [at], "input_length": prompt, "output_length": answer}
            for at in sorted(rng.sample(range(20_000), 200))
        ]
        (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, requests)))
        flags = FLAGS | {"--" + name.replace("_", "-"): value for name, value in changes.items()}
        words = [word for flag in flags.items() if flag[1] for word in flag]
        return CliRunner().invoke(app, ["replay", str(path), *words, *more])

    return run


def test_the_fleet_is_what_the_work_adds_up_to(replay):
    # The prompts are 2.6 prefillers' work. The answers keep 25 seats busy, and a decoder has 16.
    sizing = json.loads(replay(2500, 100, "--json").stdout)
    assert (sizing["prefillers"], sizing["decoders"], sizing["seats"]) == (3, 2, 16)
    assert sizing["within_targets"] >= 0.95
    assert sizing["undivided_engines"] > 5
    assert sizing["capacity"] == pytest.approx(3 / 0.26, rel=0.1)


def test_short_prompts_are_better_off_undivided(replay):
    text = replay(20, 20).stdout
    assert "prefillers: 1, decoders: 1" in text
    assert "Undivided, the trace needs 1 in place of 2." in text
    assert text.count("#" * 24) == 2


def test_a_given_fleet_is_judged_with_the_seats_that_meet_the_target(replay):
    result = replay(20, 200, "--json", prefillers="1", decoders="1", token_target="0.02")
    sizing = json.loads(result.stdout)
    assert sizing["seats"] in (9, 10)
    assert sizing["within_targets"] < 0.5
    assert sizing["capacity"] == pytest.approx(sizing["seats"] / (200 * 0.019), rel=0.2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prefill_rate": ""}, "--prefill-rate is needed"),
        ({"prefill_rate": "nan"}, "--prefill-rate: write"),
        ({"step_time": "1"}, "the shorter first"),
        ({"token_target": "0.001"}, "no answer could meet it"),
        ({"first_token_target": "0.01"}, "even at an idle engine"),
        ({"decoders": "2"}, "both --prefillers and --decoders"),
        ({"workers": "2"}, "only counts hits"),
    ],
)
def test_bad_flags_are_explained(replay, changes, message):
    result = replay(2500, 100, **changes)
    assert result.exit_code != 0
    assert message in result.output + str(result.exception)


@pytest.mark.parametrize("proxies", [1, 3])
def test_a_fleet_follows_a_load_that_triples_and_falls_without_oscillating(tmp_path, proxies):
    rng, now, lines = random.Random(0), 0.0, []
    while now < 2100:
        now += rng.expovariate(6 if 600 < now < 1200 else 2)
        lengths = {
            "input_length": rng.randrange(4000, 36_000),
            "output_length": rng.randrange(50, 500),
        }
        lines.append(json.dumps({"timestamp": now * 1e3, "hash_ids": [len(lines)], **lengths}))
    (path := tmp_path / "trace.jsonl").write_text("\n".join(lines))
    flags = "--first-token-target 4 --token-target 0.03 --prefill-rate 30000 --step-time 0.007"
    flags += f" --full-step-time 0.02 --seats 8 --autoscale --proxies {proxies} --json"
    flags += " --prefillers 3 --decoders 2"
    scaling = json.loads(CliRunner().invoke(app, ["replay", str(path), *flags.split()]).stdout)
    for side, first in (("prefillers", 3), ("decoders", 2)):
        sizes = [first] + [change[side] for change in scaling["changes"]]
        peak = sizes.index(max(sizes))
        assert sizes[: peak + 1] == sorted(sizes[: peak + 1]), scaling
        assert sizes[peak:] == sorted(sizes[peak:], reverse=True), scaling
        assert max(sizes) >= 2 * first and sizes[-1] <= first + 1, scaling
    assert scaling["within_targets"] > 0.9
