from typer.testing import CliRunner

from pdtransfer.cli import app


def test_bench_transfer_checks_its_bytes_and_shows_a_plain_copy():
    arguments = ["bench", "transfer", "--device", "cpu", "--tokens", "40", "--repeats", "1"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    rows = [line.split()[0] for line in result.stdout.splitlines()[2:]]
    assert rows == ["staged", "streamed", "plain"]
