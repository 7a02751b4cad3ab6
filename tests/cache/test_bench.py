"""What `pdtransfer bench cache` prints, and how it treats its peer. No figure is judged."""

import contextlib
import json
import os
import sys

import pytest
from typer.testing import CliRunner

from pdtransfer import ConfigError, PDError
from pdtransfer.bench import cache, cache_peer
from pdtransfer.cli import app


@pytest.fixture
def peer_script(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_peer, "SCRIPT", tmp_path / "peer.py")
    return tmp_path / "peer.py"


def test_each_figure_stands_beside_its_ceiling_and_the_peer(tmp_path, peer_script, monkeypatch):
    peer_script.write_text("import sys\nfor line in sys.stdin: print([1, 2, 9], flush=True)")
    monkeypatch.setattr(cache, "ENTRIES", 50)
    sizes = ["--device", "cpu", "--tokens", "256", "--repeats", "1", "--disk", str(tmp_path)]
    arguments = ["bench", "cache", *sizes, "--lmcache-python", sys.executable, "--json"]
    rows = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert {tuple(row) for row in rows} == {("what", "ms", "gb_per_s", "percent_of_ceiling")}
    rows = {row["what"]: row for row in rows}
    for what, ceiling in {
        "RAM hit, loaded": "plain copy",
        "LMCache, CPU hit, loaded": "plain copy",
        "SSD hit, read into RAM": "sequential direct read",
        "LMCache, disk hit, loaded": "sequential direct read",
        "lookup, 128,000 tokens in a list": "one SHA-256 of 128,000 tokens",
    }.items():
        share = 100 * rows[ceiling]["ms"] / rows[what]["ms"]
        assert rows[what]["percent_of_ceiling"] == pytest.approx(share)
    assert rows["LMCache, disk hit, loaded"]["ms"] == 2000
    assert list(tmp_path.iterdir()) == [peer_script]


def test_a_peer_that_was_asked_for_must_work(tmp_path, peer_script, monkeypatch):
    with pytest.raises(ConfigError, match="--lmcache-python"):
        cache_peer.LMCachePeer(os.devnull, "cpu", tmp_path)
    peer_script.write_text("")
    with pytest.raises(PDError, match="failed"):
        cache_peer.LMCachePeer(sys.executable, "cpu", tmp_path).wait_until_ready()
    peer_script.write_text("import sys\nsys.stdin.read()")
    monkeypatch.setattr(cache_peer, "PATIENCE_S", 0.01)
    with pytest.raises(PDError, match="said nothing"):
        cache_peer.LMCachePeer(sys.executable, "cpu", tmp_path).wait_until_ready()
    assert list(tmp_path.iterdir()) == [peer_script]


def test_a_peer_that_was_only_found_may_fail(tmp_path, peer_script, monkeypatch, caplog):
    peer_script.write_text("")
    (tmp_path / "lmcache.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    with contextlib.closing(cache_peer.LMCachePeer(None, "cpu", tmp_path)) as peer:
        assert peer.measure("ram_hits", 256, 1) == []
    assert "LMCache is left out" in caplog.text
