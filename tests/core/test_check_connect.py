"""`pdtransfer check --connect` and `keygen`, against live receivers."""

import os
import socket
import subprocess
import sys
import time

import pytest
from typer.testing import CliRunner

from pdtransfer import IncompatiblePeer, PDError, Ranks
from pdtransfer.cli import app
from pdtransfer.diagnose import selftest
from pdtransfer.runtime.agent import Agent
from tests.core.conftest import send
from tests.kit import (
    CHUNK,
    HOST,
    TCP_ONLY,
    WAIT_S,
    Cache,
    config,
    free_port,
    is_clean,
    prompt,
    spec_for,
)


def ports_of(*receivers):
    return {
        "pd_peer_init_port": [receiver.init_port for receiver in receivers],
        "pd_peer_alloc_port": [receiver.alloc_port for receiver in receivers],
    }


def findings(model=None, **settings):
    return "\n".join(selftest.try_receiver(config(**settings), config(**settings), model))


def test_it_reports_the_transport_and_the_speed(lab, tmp_path):
    secrets = [CliRunner().invoke(app, ["keygen"]).stdout for _ in range(2)]
    assert secrets[0] != secrets[1]
    (tmp_path / "secret").write_text(secrets[0])
    shared = {"pd_secret": secrets[0].strip(), "fingerprint": {"weights": "as under vLLM"}}
    ranks = [lab.receiver(ranks=Ranks(n, 2), **shared) for n in range(2)]
    settings = {"pd_role": "receiver", "chunk_size": CHUNK, "pd_secret_file": tmp_path / "secret"}
    file = tmp_path / "decoder.yaml"
    file.write_text("".join(f"{k}: {v}\n" for k, v in (settings | ports_of(*ranks)).items()))
    command = [sys.executable, "-m", "pdtransfer", "check", file, "--connect"]
    environment = os.environ | TCP_ONLY
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=90)
    assert done.returncode == 0, done.stderr
    assert "rank 1 at" in done.stdout
    assert "transport: UCX over tcp/lo" in done.stdout
    assert "GB/s" in done.stdout
    assert all(rank.stats().received_bytes for rank in ranks)
    assert is_clean(*ranks)


def test_it_names_what_is_wrong(lab, monkeypatch):
    monkeypatch.setattr(selftest, "TIMEOUT_S", 1.0)
    plain, locked = ports_of(lab.receiver()), ports_of(lab.receiver(pd_secret="right"))
    with socket.create_server((HOST, 0)) as stranger:
        cases = [
            ({**plain, "pd_peer_alloc_port": free_port()}, "port: nothing .*pd_peer_alloc_port"),
            ({**plain, "pd_peer_init_port": stranger.getsockname()[1]}, "port: .* no receiver"),
            (locked, "secret: .* has one, and we have none"),
            ({**locked, "pd_secret": "wrong"}, "secret: .* does not take ours"),
            ({**plain, "pd_secret": "right"}, "secret: .* has none"),
            ({**plain, "model": "other"}, "model: .*'org/model'"),
            ({**plain, "chunk_size": 64}, "layout: .*chunk_size"),
            (ports_of(lab.receiver(ranks=Ranks(0, 2))), "layout: .*rank 0 of 2"),
            ({}, "pd_peer_init_port"),
        ]
        for settings, named in cases:
            with pytest.raises(PDError, match=named):
                findings(**settings)


def test_it_shows_why_a_real_sender_was_refused(lab):
    receiver = lab.receiver()
    with pytest.raises(IncompatiblePeer):
        send(lab.sender(cache=Cache(dim=4)), spec_for("r", receiver), prompt(1, 5)).result(WAIT_S)
    assert "refused: the layout's bytes for a token" in findings(**ports_of(receiver))


def test_a_slow_transport_is_warned_of(lab, monkeypatch):
    post = Agent.post
    monkeypatch.setattr(Agent, "post", lambda *a, **k: time.sleep(0.05) or post(*a, **k))
    assert "warning: that is under 10 Gbit/s" in findings(**ports_of(lab.receiver()))
