import json

from typer.testing import CliRunner

from pdtransfer.cli import app


def test_bench_transfer_checks_its_bytes_and_shows_a_plain_copy():
    arguments = ["bench", "transfer", "--device", "cpu", "--tokens", "40", "--repeats", "1"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    rows = [line.split()[0] for line in result.stdout.splitlines()[2:]]
    assert rows == ["staged", "streamed", "plain"]


def test_bench_cache_replays_a_trace_through_both_tiers(tmp_path):
    prompts = [[0, 1, 2], [3, 4, 5], [0, 1, 6], [], [3, 4, 5]]
    trace = tmp_path / "trace.jsonl"
    trace.write_text("".join(json.dumps({"hash_ids": ids}) + "\n" for ids in prompts))
    sizes = ["--ram-blocks", "4", "--disk-blocks", "9", "--disk", str(tmp_path)]
    result = CliRunner().invoke(app, ["bench", "cache", "--trace", str(trace), *sizes, "--json"])
    rates = json.loads(result.stdout)
    assert rates["hit_rate"] == 5 / 12
    assert rates["disk_hit_rate"] > 0
    assert list(tmp_path.iterdir()) == [trace]
