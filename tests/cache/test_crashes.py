"""The server as a process of its own: its commands, and being killed."""

import contextlib
import json
import random
import resource
import subprocess
import sys
import threading
import urllib.request

from typer.testing import CliRunner

from pdtransfer import PDError
from pdtransfer.cache.server.server import CacheServer
from pdtransfer.cli import app
from tests.cache.conftest import disk_bytes, save_all
from tests.kit import CHUNK, CHUNK_BYTES, HOST, WAIT_S, config, free_port, prompt, until
from tests.processes import FORKS

KILLS = 200


def serve(folder, chunks, port, ready):
    server = CacheServer(config(), 24 * CHUNK_BYTES, folder, disk_bytes(chunks), port=port)
    ready.send(server.port)
    threading.Event().wait()


@contextlib.contextmanager
def killed_afterwards(site, port=0, chunks=64):
    ours, theirs = FORKS.Pipe()
    process = FORKS.Process(
        target=serve, args=(str(site.folder), chunks, port, theirs), daemon=True
    )
    process.start()
    try:
        assert ours.poll(WAIT_S)
        site.address = f"{HOST}:{ours.recv()}"
        yield process
    finally:
        process.kill()
        process.join(WAIT_S)


def test_killed_at_random_moments_it_never_returns_a_wrong_chunk(site):
    rng, before, whole, cut_short = random.Random(0), [], 0, 0
    for life in range(KILLS):
        with contextlib.ExitStack() as site.stack, killed_afterwards(site):
            engine = site.engine(pd_shutdown_timeout_sec=0.05)
            for tokens in before:
                found = engine.restore(tokens)
                whole, cut_short = whole + (found == len(tokens)), cut_short + (found < len(tokens))
            assert engine.index.stats().result(WAIT_S).disk.errors == 0
            before = [prompt(f"{life} {n}", 6 * CHUNK) for n in range(2)]
            blocks = [engine.cache.fill(tokens) for tokens in before]
            for saving in [
                engine.client.open().extend(*x) for x in zip(before, blocks, strict=True)
            ]:
                saving.result(WAIT_S)
            # The kill falls after a random number of the twelve writes, and so within the next.
            written, files = rng.randrange(12), set(site.files())
            for _ in range(2000):
                if len(set(site.files()) - files) >= written:
                    break
        assert len(site.files()) <= 64
    assert min(whole, cut_short) > KILLS / 20


def test_a_kill_during_writes_loses_no_entry_that_was_written(site):
    rng = random.Random(0)
    written = []
    for life in range(8):
        with contextlib.ExitStack() as site.stack, killed_afterwards(site, chunks=1000):
            engine = site.engine(pd_shutdown_timeout_sec=0.05)
            assert [engine.restore(tokens) for tokens in written] == [2 * CHUNK] * life
            written.append(prompt(life, 2 * CHUNK))
            save_all(engine, written[-1:])
            before = site.contents()
            engine.save(prompt(f"cut short {life}", rng.randint(1, 20) * CHUNK))
        assert before.items() <= site.contents().items()


def test_with_no_free_descriptor_lookups_miss_and_the_entries_stay(site):
    prompts = [prompt(n, 12 * CHUNK) for n in range(4)]
    with killed_afterwards(site) as server:
        engine = site.engine(pd_shutdown_timeout_sec=0.05)
        save_all(engine, prompts)
        before = site.contents()
        usual = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (3, usual[1]))
        assert [engine.lookup(tokens) for tokens in prompts[:2]] == [0, 0]
        save_all(engine, prompts[:1])  # as an engine does with what it had to compute
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, usual)
        assert site.contents() == before
        assert [engine.restore(tokens) for tokens in prompts[::-1]] == [12 * CHUNK] * 4


def test_an_engine_outlives_its_server(site):
    engine, tokens = site.engine(pd_lease_sec=1), prompt(1, 3 * CHUNK)
    assert engine.lookup(tokens) == 0
    with killed_afterwards(site, site.port):
        until(lambda: saves(engine, tokens))
        until(lambda: engine.settled().disk.chunks == 3)
    assert engine.lookup(tokens) == 0
    assert not saves(engine, prompt(2, CHUNK))
    with killed_afterwards(site, site.port):
        until(lambda: saves(engine, prompt(2, CHUNK)))
        until(lambda: engine.lookup(tokens))
        assert engine.restore(tokens) == 3 * CHUNK


def saves(engine, tokens):
    with contextlib.suppress(PDError):
        return engine.save(tokens) >= 0


def test_the_commands(site):
    metrics_port, at = free_port(), ["--address", site.address]
    sizes = ["--ram", "1MiB", "--disk", site.folder, "--disk-size", "4MiB"]
    command = [sys.executable, "-m", "pdtransfer", "cache", "serve", *sizes, *at]
    with subprocess.Popen(
        [*command, "--metrics-port", str(metrics_port)], stdout=subprocess.PIPE
    ) as server:
        try:
            assert b"Serving" in server.stdout.readline()
            engine = site.engine()
            engine.save(prompt(1, 2 * CHUNK))
            engine.settled()
            stats = json.loads(CliRunner().invoke(app, ["cache", "stats", "--json", *at]).stdout)
            assert (stats["ram"]["capacity_bytes"], stats["disk"]["chunks"]) == (1 << 20, 2)
            assert "2 chunks" in CliRunner().invoke(app, ["cache", "stats", *at]).stdout
            with urllib.request.urlopen(f"http://{HOST}:{metrics_port}/metrics") as page:
                assert b'pdtransfer_cache_chunks{tier="disk"} 2.0' in page.read()
            assert CliRunner().invoke(app, ["cache", "clear", *at]).exit_code == 0
            assert site.files() == []
        finally:
            server.terminate()
        assert server.wait(WAIT_S) == 0
    refused = CliRunner().invoke(app, ["cache", "serve", "--ram", "lots"])
    assert "--ram" in str(refused.exception)
