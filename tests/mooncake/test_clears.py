"""A fleet's clear outlasts restarts, and takes nothing that it was not meant for."""

from tests.cache.conftest import Site, save_all
from tests.kit import CHUNK, WAIT_S, prompt, until
from tests.mooncake.store import kill, needs_root

pytestmark = needs_root

OLD = prompt(1, 4 * CHUNK)
NEW = prompt(2, 4 * CHUNK)


def test_a_clear_outlasts_a_restart_of_the_store_and_of_every_server(store, host):
    here = host(disk=32)
    away = host(disk=32)
    for model in ("cleared", "kept"):
        save_all(away.engine(model=model), [OLD])
    away.server.close()
    here.engine(model="cleared").index.clear().result(WAIT_S)
    here.server.close()

    kill(store.master)
    server = away.start()
    assert away.engine(model="cleared").restore(OLD) == 0  # It cannot know what it has missed.
    assert len(away.files()) == 8
    server.close()

    store.restart()
    here.start()
    until(lambda: any("/cleared/" in key for key in store.listed_keys()))
    away.start()
    assert away.engine(model="cleared").restore(OLD) == 0
    assert away.engine(model="kept").restore(OLD) == 4 * CHUNK
    until(lambda: len(away.files()) == 4)


def test_damage_to_the_newest_header_of_a_cleared_fleet_costs_one_entry(host):
    site = host(disk=32)
    engine = site.engine()
    engine.index.clear().result(WAIT_S)
    save_all(engine, [OLD, NEW])
    site.server.close()
    with site.newest_file().open("r+b") as newest:
        newest.seek(3000)
        newest.write(b"\1")
    site.start()
    engine = site.engine()
    assert engine.restore(OLD) == 4 * CHUNK
    assert engine.settled().disk.hit_chunks == 4
    assert len(site.files()) == 7


def test_a_host_that_joins_keeps_its_files_and_clears_nobody(host, tmp_path):
    member = host(disk=32)
    engine = member.engine()
    alone = Site(member.stack, tmp_path / "alone")
    server = alone.serve(disk=32)
    engine.index.clear().result(WAIT_S)
    save_all(engine, [NEW])
    alone.engine().index.clear().result(WAIT_S)
    save_all(alone.engine(), [OLD])
    server.close()

    joined = host(folder=alone.folder, disk=32)
    assert [joined.engine().restore(tokens) for tokens in (OLD, NEW)] == [4 * CHUNK] * 2
    joined.server.close()
    joined.start()
    assert joined.engine().restore(OLD) == engine.restore(NEW) == 4 * CHUNK
    engine.index.clear().result(WAIT_S)
    assert joined.engine().restore(OLD) == 0


def test_files_from_before_a_clear_stay_if_their_host_was_not_in_the_fleet(host, tmp_path):
    member = host()
    alone = Site(member.stack, tmp_path / "alone")
    server = alone.serve(disk=32)
    save_all(alone.engine(), [OLD])
    server.close()
    member.engine().index.clear().result(WAIT_S)
    assert host(folder=alone.folder, disk=32).engine().restore(OLD) == 4 * CHUNK
