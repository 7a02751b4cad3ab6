"""The queue as a client of the proxy meets it."""

import asyncio
import re

import pytest

from pdtransfer.core.messages import Room, StatusResponse, Tally
from pdtransfer.errors import ConfigError
from pdtransfer.proxy.options import ProxyOptions
from tests.proxy.fakes import answering, forever


def status(steps=0, **changes):
    usual = {"seats": 1, "step_tokens": 1000, "kv_tokens": 10**6, "free_tokens": 10**6}
    return StatusResponse(steps=steps, has_work=True, room=Room(**usual | changes))


class Blocked:
    """A pair whose decoder has one seat. A first request holds that until `release`."""

    async def start(self, rig, api_key=None, **options):
        self.rig = rig
        self.prefiller, self.decoder = await rig.engines("sender", "receiver", api_key=api_key)
        self.decoder.status = status()
        options.setdefault("min_prefill_tokens", 0)
        await rig.proxy(self.prefiller, self.decoder, api_key=api_key, **options)
        self.line = rig.context.dispatcher.queue.pools["m"].line
        await rig.eventually(self._is_heard)
        self._released = asyncio.Event()
        self.decoder.after_first_event = self._released.wait
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._first = await rig.post(headers=headers, prompt="first", stream=True)
        return self

    def _is_heard(self):
        context = self.rig.context
        return context.dispatcher.rooms.is_reporting(context.fleet.roster.decoders[0])

    async def queue(self, prompt, headers=None):
        """Return the task of a request, once that waits."""
        before = len(self.line)
        task = asyncio.create_task(self.rig.ask(headers=headers, prompt=prompt))
        await self.rig.eventually(lambda: len(self.line) > before)
        return task

    async def release(self, *tasks):
        self._released.set()
        await self._first.read()
        return [answer.status for answer in await asyncio.gather(*tasks)]

    @property
    def prefilled(self):
        return [body["prompt"] for body in self.prefiller.requests]


async def test_requests_wait_in_the_proxy_and_go_by_priority(rig):
    pair = await Blocked().start(rig, priority_header="X-Priority")
    usual = await pair.queue("usual")
    last = await pair.queue("last", {"x-priority": "+7"})
    urgent = await pair.queue("urgent", {"X-Priority": " -1"})
    assert pair.prefilled == ["first"]
    assert 'queue_depth{priority="-1"} 1.0' in await rig.metrics()
    assert (await rig.call("GET", "/v1/models")).status == 200
    assert await pair.release(usual, last, urgent) == [200] * 3
    assert pair.prefilled == ["first", "urgent", "usual", "last"]
    timing = dict(re.findall(r"(\w+);dur=([\d.]+)", last.result().headers["Server-Timing"]))
    assert 0 < float(timing["wait"]) <= float(timing["queue"])
    assert len({body["kv_transfer_params"]["pd_origin"] for body in pair.decoder.requests}) == 1
    assert "queue_wait_seconds_count 4.0" in await rig.metrics()


async def test_a_priority_counts_only_in_the_header_that_is_named(rig):
    pair = await Blocked().start(rig)
    tasks = [await pair.queue(text, {"X-Priority": text}) for text in ("1", "-1", "high")]
    assert await pair.release(*tasks) == [200] * 3
    assert pair.prefilled == ["first", "1", "-1", "high"]


@pytest.mark.parametrize("text", ["high", "1.5", "100", "\u0661"])
async def test_a_bad_priority_is_explained(rig, text):
    await rig.proxy(*await rig.engines("receiver"), priority_header="X-Priority")
    answer = await rig.ask(headers={"X-Priority": text})
    assert answer.status == 400
    assert "X-Priority must be a whole number" in await answer.text()


async def test_what_would_miss_the_target_gets_429_and_no_prefill(rig):
    pair = await Blocked().start(rig, first_token_target=0.05)
    answer = await rig.ask(prompt="late")
    assert (answer.status, answer.headers["Retry-After"]) == (429, "1")
    assert "first token would take over 0.05 seconds" in await answer.text()
    assert "wait;dur=" in answer.headers["Server-Timing"]
    assert pair.prefilled == ["first"]
    assert 'queue_refusals_total{reason="late"} 1.0' in await rig.metrics()


async def test_a_client_that_leaves_the_queue_costs_nothing(rig):
    pair = await Blocked().start(rig)
    (await pair.queue("gone")).cancel()
    await rig.eventually(lambda: not pair.line)
    await pair.release()
    assert pair.prefilled == ["first"]


async def test_the_wait_ends_at_the_request_timeout(rig):
    (decoder,) = await rig.engines("receiver")
    decoder.status = status(is_paused=True)
    await rig.proxy(decoder, request_timeout=0.05)
    context = rig.context
    await rig.eventually(lambda: context.dispatcher.origin_at(context.fleet.roster.decoders[0]))
    assert (await rig.ask()).status == 504
    assert decoder.requests == []
    assert context.dispatcher.queue.is_idle


async def test_those_who_wait_hear_that_the_last_decoder_is_gone(rig):
    pair = await Blocked().start(rig)
    waiting = await pair.queue("waiting")
    pair.decoder.health = 503
    await rig.check_health()
    assert (await waiting).status == 503


async def test_a_flood_cannot_take_every_place(rig):
    pair = await Blocked().start(rig, tenant_header="X-Tenant", max_requests=4)
    flood = [await pair.queue(f"flood {n}", {"X-Tenant": "flood"}) for n in range(3)]
    assert (await rig.ask(headers={"X-Tenant": "flood"})).status == 429
    other = asyncio.create_task(rig.ask(headers={"X-Tenant": "other"}, prompt="other"))
    assert (await flood[2]).status == 429
    await rig.eventually(lambda: len(pair.line) == 3)
    assert await pair.release(*flood[:2], other) == [200] * 3
    assert pair.prefilled == ["first", "flood 0", "other", "flood 1"]


@pytest.mark.parametrize("api_key", ["real", None])
async def test_only_a_key_that_an_engine_has_checked_is_a_tenant(rig, api_key):
    await rig.proxy(*await rig.engines("receiver", api_key=api_key), api_key=api_key)
    tenants = rig.context.tenants

    def tenant(authorization):
        return tenants.standing({"Authorization": authorization}).tenant

    assert tenant("Bearer real") is None
    for key in ("invented", "real"):
        await rig.ask(headers={"Authorization": f"Bearer {key}"})
    await asyncio.gather(*tenants._checks_keys.values())
    assert tenant("Bearer invented") is None
    assert (tenant("Bearer real") is not None) == (api_key is not None)
    assert tenant("bEaReR real") == tenant("Bearer real")


@pytest.mark.parametrize("refusal", [429, 503])
async def test_full_engines_open_no_breaker(rig, refusal):
    engines = await rig.engines("sender", "sender", "receiver", "receiver")
    await rig.proxy(*engines)
    engines[0].fault = engines[2].fault = answering(refusal)
    for number in range(12):
        assert (await rig.ask(prompt=str(number))).status == 200
    assert min(len(engines[0].requests), len(engines[2].requests)) > 3
    assert await rig.health() == {"prefillers": 2, "decoders": 2}


async def test_a_transfer_may_wait_for_as_long_as_its_decoder_is_busy(rig, monkeypatch):
    prefiller, decoder = await rig.engines("sender", "receiver")
    decoder.status = status(seats=9)
    await rig.proxy(prefiller, decoder, transfer_timeout=0.01, min_prefill_tokens=0)
    prefiller.report = lambda *_: None
    decoder.fault = forever
    rooms = rig.context.dispatcher.rooms
    (engine,) = rig.context.fleet.roster.decoders
    renewals = []

    def always_busy(_):
        renewals.append(None)
        return asyncio.get_running_loop().time() + 0.001

    with monkeypatch.context() as patch:
        patch.setattr(rooms, "busy_at", always_busy)
        asking = asyncio.create_task(rig.ask())
        await rig.eventually(lambda: len(renewals) > 10)
        assert decoder.cancels == []
        assert "problems" not in await rig.health()
    await rig.until(lambda: decoder.cancels)
    asking.cancel()

    # Steps with other requests are what makes a decoder busy.
    assert rooms.busy_at(engine) < 0
    decoder.status = status(steps=1, tallies={"": Tally(requests=2)})
    await rig.eventually(lambda: rooms.ask(lambda _: True) and rooms.busy_at(engine) > 0)


@pytest.mark.parametrize(
    "option", [{"first_token_target": 0}, {"priority_header": "X Y"}, {"tenant_header": ""}]
)
def test_bad_flags_are_named(option):
    with pytest.raises(ConfigError, match="--" + next(iter(option)).replace("_", "-")):
        ProxyOptions(decoders=("http://127.0.0.1:1",), **option)
