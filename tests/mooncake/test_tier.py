"""Several hosts' cache servers over one real Mooncake Store."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from typer.testing import CliRunner

from pdtransfer import PDError
from pdtransfer.cache.format.shards import RAM_ONLY
from pdtransfer.cli import app
from tests.kit import CHUNK, HOST, WAIT_S, Compressible, Hybrid, free_port, prompt, until
from tests.mooncake.store import kill, needs_root

pytestmark = needs_root

TOKENS = prompt(1, 4 * CHUNK)


def shared(engine, tokens=TOKENS):
    """Save it, and wait until the store has it."""
    engine.save(tokens)
    return engine.settled()


def test_what_one_host_saved_hits_on_another(host):
    here, there = host().engine(), host(disk=8).engine()
    assert there.restore(TOKENS) == 0
    assert shared(here).remote.stored_chunks == 4
    assert there.restore(TOKENS) == there.restore(TOKENS) == 4 * CHUNK
    stats = shared(there)
    assert (stats.remote.hit_chunks, stats.ram.hit_chunks, stats.remote.stored_chunks) == (4, 4, 0)
    assert shared(there, TOKENS + prompt(2, CHUNK)).remote.stored_chunks == 1
    assert here.restore(TOKENS + prompt(2, CHUNK)) == 5 * CHUNK
    assert host().engine(model="other").restore(TOKENS) == 0


@pytest.mark.parametrize(
    ("saver", "loader"), [((2, 1), (1, 1)), ((1, 1), (2, 2)), ((1, 2), (4, 1))]
)
def test_an_entry_serves_another_split_on_another_host(host, saver, loader):
    shared(host().split(*saver))
    there = host().split(*loader)
    until(lambda: there.restore(TOKENS) == 4 * CHUNK)  # once it has heard of the other's shards
    assert there.settled().remote.hit_chunks == 4 * len(there.ranks)


def test_compressed_and_raw_chunks_hit_on_another_host_in_any_split(host):
    tokens = [*TOKENS[: 3 * CHUNK], Compressible.NOISE, *prompt(2, CHUNK)]
    here = host(ram=64).engine(Compressible(), pd_compression="on")
    saved = shared(here, tokens)
    assert saved.remote.stored_chunks == 4 and saved.ram.used_bytes < 4 * Compressible.CHUNK_BYTES
    there = host(ram=64).engine(Compressible())
    assert there.restore(tokens) == 4 * CHUNK
    assert there.settled().ram.used_bytes == saved.ram.used_bytes
    halves = host(ram=64).split(2, 1, kind=Compressible)
    until(lambda: halves.restore(tokens) == 4 * CHUNK)
    assert halves.settled().remote.errors == 0


def test_a_recurrent_state_hits_on_another_host(host):
    here, there = (host(ram=200).engine(Hybrid(), pages=64) for _ in range(2))
    transfer, ids = here.client.open(), here.cache.fill(TOKENS[: 3 * CHUNK])
    transfer.extend(TOKENS[: 3 * CHUNK], ids, state_at=3 * CHUNK).result(WAIT_S)
    assert here.settled().remote.stored_chunks == 4
    assert there.restore(TOKENS) == 3 * CHUNK


def test_a_hit_longer_than_ram_comes_from_the_store(host):
    tokens = prompt(2, 40 * CHUNK)
    assert shared(host(ram=4).engine(), tokens).remote.stored_chunks == 40
    assert host(ram=4).engine().restore(tokens) == 40 * CHUNK
    halves = host(ram=4).split(2, 1)
    assert halves.restore(tokens) == 40 * CHUNK


def test_a_ram_only_model_leaves_nothing_in_the_store(store, host):
    site = host()
    engine = site.engine(model=RAM_ONLY + "dummy")
    shared(engine)
    assert site.split(2, 1, model=RAM_ONLY + "dummy").restore(TOKENS) == 4 * CHUNK
    engine.index.clear().result(WAIT_S)
    assert site.engine().restore(TOKENS) == 0  # This lookup waits for a sync.
    until(store.listed_keys)
    assert len(store.listed_keys()) == 1  # the shards of the model that may be stored


def test_a_host_may_lend_its_ram(store, host):
    for node in store.nodes:
        node.terminate()
    store.has_nodes(0)
    lender = host("?lend=32MiB&replicas=2")
    store.has_nodes(1)
    shared(host().engine())
    assert host().engine().restore(TOKENS) == 4 * CHUNK
    lender.server.close()
    store.has_nodes(0)


def tamper(store, key, change):
    store.as_another_client(f"""data = store.get({key!r})
assert data and store.remove({key!r}, True) == 0 == store.put({key!r}, {change})""")


@pytest.mark.parametrize(
    "change",
    ["data[:-1] + bytes([data[-1] ^ 1])", "data[:8] + b'\\2' + data[9:]", "data[:-8]", "data * 2"],
    ids=["a bit", "another version", "too short", "too long"],
)
def test_a_corrupt_value_is_a_miss_and_is_replaced(store, host, change):
    site = host()
    shared(site.engine())
    third = list(site.server.machine.tiers.ram.chunks)[2].hex()
    tamper(store, next(key for key in store.listed_keys() if key.endswith(third)), change)
    there = host().engine()
    assert there.restore(TOKENS) == 2 * CHUNK
    stats = shared(there)
    assert (stats.remote.errors, stats.remote.stored_chunks) == (1, 1)
    assert host().engine().restore(TOKENS) == 4 * CHUNK


@pytest.mark.parametrize("everything", [False, True], ids=["a reset", "a clear"])
def test_a_clear_holds_on_every_host(store, host, everything):
    here, there, away = host(), host(disk=32), host(disk=32)
    halves, other, absent = there.split(2, 1), there.engine(model="other"), away.engine()
    for engine in (halves, other, absent):
        shared(engine)
    away.server.close()
    if everything:
        assert CliRunner().invoke(app, ["cache", "clear", "--address", here.address]).exit_code == 0
    else:
        here.engine().index.clear().result(WAIT_S)
    assert (halves.restore(TOKENS), host().engine().restore(TOKENS)) == (0, 0)
    assert other.restore(TOKENS) == (0 if everything else 4 * CHUNK)
    until(lambda: store.metric("master_key_count") < 12, "the cleared values to go")

    # The store forgets all, but the hosts remember, for one that comes back with old files.
    kill(store.master)
    store.start_master()
    store.has_nodes(2)
    until(lambda: any("/cleared/" in key for key in store.listed_keys()))
    away.start()
    assert away.engine().restore(TOKENS) == 0
    until(lambda: not away.files())

    until(lambda: shared(halves).remote_up)  # What is saved after it outlives a restart.
    there.server.close()
    there.start()
    again = there.split(2, 1)
    assert (again.restore(TOKENS), again.settled().disk.hit_chunks) == (4 * CHUNK, 8)


def test_a_clear_that_other_hosts_cannot_hear_says_so_and_reaches_them_later(store, host):
    here, there = host().engine(), host().engine()
    shared(there)
    store.master.send_signal(signal.SIGSTOP)
    with pytest.raises(PDError, match="other hosts have not heard"):
        here.index.clear().result(WAIT_S)
    store.master.send_signal(signal.SIGCONT)
    # Only lookups: a load fails, rightly, if the clear lands between its lookup and it.
    until(lambda: there.lookup(TOKENS) == 0)


def test_a_server_starts_without_its_store_and_finds_it_later(store, host, caplog):
    kill(store.master)
    engine = host().engine()
    assert not shared(engine).remote_up and engine.restore(TOKENS) == 4 * CHUNK
    assert f"no master answers at {store.address}" in caplog.text
    store.start_master()
    until(lambda: shared(engine).remote.stored_chunks == 4)
    assert host().engine().restore(TOKENS) == 4 * CHUNK


def test_mooncakes_client_is_restarted_if_it_dies(host):
    engine = host().engine()
    shared(engine)
    tasks = Path("/proc/self/task").glob("*/children")
    children = [int(pid) for task in tasks for pid in task.read_text().split()]
    (client,) = [
        x for x in children if b"tiers.mooncake" in Path(f"/proc/{x}/cmdline").read_bytes()
    ]
    os.kill(client, signal.SIGKILL)
    until(lambda: engine.settled().remote.errors)
    until(lambda: shared(engine, prompt(2, CHUNK)).remote.stored_chunks == 5)


def test_the_commands(store, host, tmp_path):
    shared(host().engine())
    site, port = host(), free_port()
    site.server.close()
    command = [sys.executable, "-m", "pdtransfer", "cache", "serve", "--ram", "1MiB"]
    command += ["--remote", store.address, "--address", site.address, "--metrics-port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert b"Serving" in server.stdout.readline()
            assert site.engine().restore(TOKENS) == 4 * CHUNK
            said = CliRunner().invoke(app, ["cache", "stats", "--address", site.address]).stdout
            assert "remote is up: 4 hits" in said
            page = requests.get(f"http://{HOST}:{port}/metrics", timeout=WAIT_S).text
            assert 'pdtransfer_cache_hit_chunks_total{tier="remote"} 4.0' in page
            assert re.search(r"^pdtransfer_cache_remote_up 1", page, re.MULTILINE)
        finally:
            server.terminate()
        assert server.wait(WAIT_S) == 0


def test_the_benchmarks_run(store, tmp_path):
    trace = tmp_path / "trace.jsonl"
    trace.write_text('{"hash_ids": [1, 2]}\n{"hash_ids": [1, 2, 3]}\n')
    arguments = ["bench", "cache", "--remote", store.address, "--trace", str(trace), "--json"]
    arguments += ["--servers", "2", "--ram-blocks", "8", "--disk-blocks", "0"]
    rates = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert rates["hit_rate"] == rates["remote_hit_rate"] == 2 / 5
