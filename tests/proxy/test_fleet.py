"""A fleet that is large or changes, and engines that want other keys."""

import asyncio
import json
import os
import sys
import threading

import pytest

from pdtransfer.proxy.fleet import canary, discovery, monitor, watchdog
from pdtransfer.proxy.fleet.address import Rank
from pdtransfer.proxy.fleet.description import Description
from tests.proxy.fakes import forever

KEY = {"Authorization": "Bearer k"}


def write_list(path, *decoders):
    path.write_text(json.dumps({"decoders": [decoder.url for decoder in decoders]}))
    return path


async def calls_to_run(rig, path, count, roles):
    """Count the proxy's own function calls for a fleet's start, a reread and its two pages."""
    sides = {
        side: [f"http://127.0.0.1:1/{role}{number}" for number in range(count)]
        for side, role in zip(("prefillers", "decoders"), roles, strict=True)
    }
    path.write_text(json.dumps(sides))
    calls = 0

    def profile(frame, event, _):
        nonlocal calls
        calls += event == "call" and f"pdtransfer{os.sep}proxy" in frame.f_code.co_filename

    sys.setprofile(profile)
    try:
        await rig.proxy(engines=path)
        await rig.context.fleet.refresh()
        await rig.metrics()
        assert await rig.health() == {"prefillers": count, "decoders": count}
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("roles", [("sender", "receiver"), ("both", "both")])
async def test_ten_times_the_engines_take_ten_times_the_work(rig, monkeypatch, tmp_path, roles):
    async def is_healthy(_):
        return None

    async def describe(_session, address, _headers):
        return Description(role=address.path.strip("/0123456789"), ranks=(Rank("", 1, 2),))

    async def agree(*_):
        return "they agree"

    monkeypatch.setattr(monitor.Monitor, "_health_problem", is_healthy)
    monkeypatch.setattr(monitor, "describe", describe)
    monkeypatch.setattr(canary.Canary, "try_pair", agree)
    small, large = [await calls_to_run(rig, tmp_path / str(n), n, roles) for n in (10, 100)]
    assert large < 12 * small


@pytest.mark.parametrize("fault", ["silent", "frozen"])
async def test_a_decoder_that_fails_after_it_left_gives_up_its_requests(
    rig, monkeypatch, tmp_path, fault
):
    monkeypatch.setattr(watchdog, "CHECK_S", 0.05)
    leaving, staying = await rig.engines("receiver", "receiver")
    path = write_list(tmp_path / "engines.yaml", leaving)
    await rig.proxy(engines=path, health_interval=0.02)
    fleet = rig.context.fleet
    leaving.fault = forever
    asking = asyncio.ensure_future(rig.ask())
    await rig.eventually(lambda: leaving.requests and leaving.url in rig.watched)
    write_list(path, staying)
    await rig.eventually(lambda: fleet.roster.decoders[0].url == staying.url)
    await rig.eventually(lambda: fleet.roster.decoders[0].is_up)
    pings = leaving.pings
    await rig.until(lambda: leaving.pings > pings + 2 * watchdog.CHECKS_TO_FREEZE)
    assert not asking.done()
    if fault == "silent":
        leaving.health = None
        monkeypatch.setattr(monitor, "CHECK_TIMEOUT_S", 0.1)
    else:
        leaving.hangs = True
        leaving.status = None
    assert (await asking).status == 200 and len(staying.requests) == 1
    await rig.eventually(lambda: not fleet._leaving)


@pytest.mark.parametrize(
    "text",
    [
        "decoders: {{ urls }}",
        "decoders:\n  - http://[::1",
        "decoders:\n  - http://a?config=~nobody-here/decoder.yaml",
        'decoders:\n  - "http://a\\U99999999"',
        "[decoders]: x",
        "decoders: &a [*a]",
        "",
        "a pipe",
        "a fault",
        "a hang",
    ],
)
async def test_the_list_is_followed_again_once_it_is_sound(
    rig, monkeypatch, tmp_path, caplog, text
):
    first, second = await rig.engines("receiver", "receiver")
    path = write_list(tmp_path / "engines.yaml", first)
    await rig.proxy(engines=path)
    fleet = rig.context.fleet
    has_ended = threading.Event()
    with monkeypatch.context() as patch:
        path.write_text(text)
        if text == "a pipe":
            path.unlink()
            os.mkfifo(path)
        elif text == "a fault":
            patch.setattr(discovery, "read_yaml", lambda _: 1 / 0)
        elif text == "a hang":
            patch.setattr(discovery, "read_yaml", lambda _: has_ended.wait() and [])
            patch.setattr(discovery, "READ_TIMEOUT_S", 0.01)
        await fleet.refresh()
    has_ended.set()
    assert "keeping the engines known so far" in caplog.text and len(fleet.roster.decoders) == 1
    path.unlink()
    write_list(path, first, second)
    while len(fleet.roster.decoders) < 2:
        await fleet.refresh()


@pytest.mark.parametrize("has_sound_prefiller", [True, False])
async def test_a_prefiller_with_another_key_holds_up_no_request(rig, has_sound_prefiller):
    sound, silent, decoder = await rig.engines("sender", "sender", "receiver", api_key="k")
    (other,) = await rig.engines("sender", api_key="old")
    prefillers = [sound, silent, other] if has_sound_prefiller else [other]
    await rig.proxy(*prefillers, decoder)
    assert (await rig.ask(headers=KEY)).status == 200
    silent.health = None
    tried = []
    other._lets_in = lambda request: tried.append(request) and False
    rig.context.fleet.settle = forever  # The silent one would keep a check waiting.
    for number in range(4):
        assert (await rig.ask(headers=KEY, prompt=str(number))).status == 200
    assert tried == [] and len(sound.requests + silent.requests) == 5 * has_sound_prefiller


async def test_the_right_key_is_tried_among_wrong_ones(rig):
    prefiller, decoder = await rig.engines("sender", "receiver", api_key="k")
    await rig.proxy(prefiller, decoder)
    keys = [{"Authorization": f"Bearer {number}"} for number in range(8)]
    answers = await asyncio.gather(*(rig.ask(headers=key) for key in [*keys, KEY]))
    assert [answer.status for answer in answers] == [401] * 8 + [200]
    assert await rig.health() == {"prefillers": 1, "decoders": 1} and prefiller.canaries
