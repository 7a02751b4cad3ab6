"""Tries one live pair as the proxy would, and names what is wrong with it."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections.abc import Callable, Mapping
from time import monotonic
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from pdtransfer.errors import PDError
from pdtransfer.proxy.fleet import watchdog
from pdtransfer.proxy.fleet.address import EngineUrl, facing_host
from pdtransfer.proxy.fleet.canary import Canary, CanaryFailed, MayLackLogprobs, NothingArrived
from pdtransfer.proxy.fleet.description import NEEDS_KEY, Description, Refused, describe
from pdtransfer.proxy.fleet.engine import Engine, EngineFailed
from pdtransfer.proxy.fleet.fleet import wrong_role
from pdtransfer.proxy.fleet.reports import Reports
from pdtransfer.proxy.options import ProxyOptions
from pdtransfer.proxy.server import open_session
from pdtransfer.runtime.network.proxy_link import ProxyLink
from pdtransfer.runtime.network.sockets import resolve

DEADLINE_S = 13.0
ANSWER_S = 7.0
TOKENS_S = 60.0  # So much more is allowed for a canary that compares tokens.
SLOW_BYTES_PER_S = 1.25e9  # 10 Gbit/s: below it, moving an 8B model's KV rivals computing it
SLOW_WARNING = (
    "warning: that is under 10 Gbit/s. If the link is faster, UCX has fallen back to a slow "
    "transport: check UCX_TLS and UCX_NET_DEVICES on both sides."
)
NOT_COMPRESSED = "compression: none. To force it, set pd_compression: on, and off on neither side"

_HEALTH_S = 3.0
_SPEED_TOKENS = 1024
_POLL_S = 0.1


class Diagnosis(PDError):
    """What is wrong, and the fix."""


class _Totals(NamedTuple):
    """A prefiller's totals."""

    nbytes: float
    writing_s: float
    requests: float
    saved_bytes: float


class Doctor:
    def __init__(
        self,
        prefiller: str,
        decoder: str,
        secret: str | None,
        api_key: str | None,
        trusted_network: bool = False,
    ) -> None:
        self._prefiller, self._decoder = (Engine(EngineUrl.parse(x)) for x in (prefiller, decoder))
        self._sides = {"prefiller": self._prefiller, "decoder": self._decoder}
        self._secret = secret
        self._trusted_network = trusted_network
        for engine in self._sides.values():
            engine.authorization = f"Bearer {api_key}" if api_key else None

    async def examine(self, say: Callable[[str], None]) -> None:
        """Says each finding, and raises a Diagnosis at the first thing that is wrong."""
        began = monotonic()
        self._allowed_s = DEADLINE_S
        self._stage = "the engines' first answers"
        async with open_session() as self._session:
            task = asyncio.create_task(self._examine(say))
            try:
                while (left_s := began + self._allowed_s - monotonic()) > 0:
                    if (await asyncio.wait([task], timeout=left_s))[0]:
                        return task.result()
            finally:
                task.cancel()
                await asyncio.wait([task])
        if self._stage:
            raise Diagnosis(
                f"no verdict in {self._allowed_s:g} s, waiting for {self._stage}. An engine is "
                "overloaded, or a worker has stopped: see their logs."
            )
        say("speed: not measured, since the prefiller took too long over a longer prompt")

    async def _examine(self, say: Callable[[str], None]) -> None:
        prefiller = self._prefiller
        problems = await asyncio.gather(*map(self._meet, self._sides))
        for side, engine in self._sides.items():
            if engine.role:
                say(f"{side} {engine.name}: {_summary(engine.description)}")
        if problem := "\n".join(filter(None, problems)) or self._mismatch():
            raise Diagnosis(problem)
        prefiller.facing_host = await _report_host(prefiller.address)
        link = ProxyLink(prefiller.facing_host, 0, self._secret, self._trusted_network)
        with contextlib.closing(link):
            reports = Reports()
            self._stage = "the canary"
            link.start(reports.hear)
            canary = Canary(self._session, link, reports, ProxyOptions.canary_tolerance)
            before = await self._sent()
            try:
                agreement = await self._try_pair(canary)
            except NothingArrived:
                raise Diagnosis(await self._where_it_stopped(link, before)) from None
            except CanaryFailed as failure:
                raise Diagnosis(str(failure)) from None
            say(f"canary: passed; {agreement}")
            self._stage = ""
            await self._measure(canary, say)

    async def _try_pair(self, canary: Canary) -> str:
        try:
            return await canary.compare_logprobs(self._prefiller, self._decoder)
        except MayLackLogprobs:
            self._allowed_s += TOKENS_S
            return await canary.compare_tokens(self._prefiller, self._decoder)

    async def _meet(self, side: str) -> str | None:
        """Returns what is wrong with one engine by itself."""
        engine = self._sides[side]
        who = f"the {side} {engine.name}"
        try:
            status = await engine.call(self._status(engine), _HEALTH_S)
        except EngineFailed as failure:
            return f"{who} does not answer: {failure}. Check the URL, and that vLLM is up."
        if status != 200:
            return f"{who} answers /health with {status}. See its log, and restart it."
        try:
            engine.description = await engine.call(self._describe(engine), ANSWER_S)
            if engine.description.is_data_parallel:
                engine.dp_rank = 0
                engine.description = await engine.call(self._describe(engine), ANSWER_S)
        except EngineFailed as failure:
            return (
                f"{who} passes /health, but computes nothing ({failure}): a worker is stopped, or "
                "the engine is asleep or overloaded. If it is not busy, restart it."
            )
        except Refused as refusal:
            fix = "Set OPENAI_API_KEY." if refusal.status in NEEDS_KEY else "See its log."
            return f"{who} refuses a one-token completion: {refusal}. {fix}"
        if not engine.role:
            return f"{who} does not run PDTransferConnector. Name it in --kv-transfer-config."
        return wrong_role(engine, side)

    def _mismatch(self) -> str | None:
        if self._prefiller.url == self._decoder.url:
            return "--prefiller and --decoder name one engine. Give two."
        secrets = {x.description.has_secret for x in self._sides.values()} - {None}
        if len(secrets) > 1:
            return "only one of the engines has a secret. Set the same pd_secret_file on both."
        if secrets == {not self._secret}:
            theirs, fix = ("no", "Leave out") if self._secret else ("a", "Pass it in")
            return f"the engines have {theirs} secret. {fix} --secret-file, here and to the proxy."
        return None

    async def _where_it_stopped(self, link: ProxyLink, before: _Totals) -> str:
        prefiller = self._prefiller
        rank = self._decoder.ranks[0]
        page = await self._metrics()
        if (await self._sent()).requests > before.requests:
            return (
                f"the KV arrives, but no report of it reaches {prefiller.facing_host}. Open this "
                "host to the prefiller, as the proxy's --proxy-port must be, and use its secret."
            )
        if page.get(("pdtransfer_pages", "filling")) or page.get(
            ("pdtransfer_pages", "quarantined")
        ):
            return (
                "the data path is blocked: the decoder granted pages, but the prefiller's write "
                "does not end. Open UCX's ports between the two in the firewall (fix them with "
                "UCX_TCP_PORT_RANGE), and check UCX_TLS and UCX_NET_DEVICES."
            )
        is_heard = all(await watchdog.ping(self._decoder, link))
        hint = "" if is_heard else " They do not answer this host either, or have another secret."
        return (
            f"the prefiller gets no pages from the decoder at {rank.host}, ports {rank.init_port} "
            f"and {rank.alloc_port}.{hint} Check the decoder's pd_peer_host, the firewall, the "
            "secret, and that its pool is not full."
        )

    async def _measure(self, canary: Canary, say: Callable[[str], None]) -> None:
        """The canary has made the connection, so this times only the writes."""
        prefiller = self._prefiller
        decoder = self._decoder
        room = min(x.description.max_tokens or _SPEED_TOKENS for x in self._sides.values()) - 8
        prompt = [random.randrange(10, 100) for _ in range(max(2, min(_SPEED_TOKENS, room)))]
        links = (await self._describe(prefiller)).link_bytes
        before = after = await self._sent()
        try:
            await canary.send(prefiller, decoder, {"prompt": prompt, "max_tokens": 1})
        except CanaryFailed as failure:
            raise Diagnosis(f"with a prompt of {len(prompt)} tokens, {failure}") from None
        while (after := await self._sent()).requests == before.requests:
            await asyncio.sleep(_POLL_S)  # the counters follow by a step
        nbytes = after.nbytes - before.nbytes
        seconds = after.writing_s - before.writing_s
        say(f"transport: {_transport(links, (await self._describe(prefiller)).link_bytes, nbytes)}")
        speed = nbytes / max(seconds, 1e-9)
        say(f"speed: {speed / 1e9:.3g} GB/s while writing, for {nbytes / 2**20:.3g} MiB")
        saved = after.saved_bytes - before.saved_bytes
        say(f"compression: a ratio of {1 + saved / nbytes:.2f}" if saved else NOT_COMPRESSED)
        if speed < SLOW_BYTES_PER_S and nbytes >= 64 << 20:
            say(SLOW_WARNING)

    async def _status(self, engine: Engine) -> int:
        async with self._session.get(f"{engine.url}/health") as response:
            return response.status

    async def _describe(self, engine: Engine) -> Description:
        return await describe(self._session, engine.address, engine.own_headers, pd_links=True)

    async def _metrics(self) -> dict[tuple[str, str], float]:
        """The prefiller's senders' figures, summed, by name and by state or stage."""
        async with self._session.get(f"{self._prefiller.url}/metrics") as response:
            lines = [x for x in (await response.text()).splitlines() if 'role="sender"' in x]
        totals: dict[tuple[str, str], float] = {}
        for family in text_string_to_metric_families("\n".join(lines)):
            for name, labels, value, *_ in family.samples:
                key = name, labels.get("state") or labels.get("stage", "")
                totals[key] = totals.get(key, 0) + value
        return totals

    async def _sent(self) -> _Totals:
        page = await self._metrics()
        return _Totals(
            nbytes=page.get(("pdtransfer_sent_bytes_total", ""), 0),
            writing_s=page.get(("pdtransfer_stage_seconds_sum", "write"), 0),
            requests=page.get(("pdtransfer_completed_requests_total", ""), 0),
            saved_bytes=page.get(("pdtransfer_saved_bytes_total", ""), 0),
        )


async def _report_host(prefiller: EngineUrl) -> str:
    """A prefiller on this host reports over loopback, whatever address its URL has."""
    ours = await facing_host(prefiller)
    theirs = await asyncio.to_thread(resolve, prefiller.host, "--prefiller")
    return "127.0.0.1" if ours == str(theirs) else ours


def _summary(description: Description) -> str:
    ranks = len(description.ping_ports or description.ranks)
    count = f", {ranks} rank{'s' * (ranks > 1)}" if ranks else ""
    return f"serves {description.model}, role {description.role}{count}"


def _transport(
    before: Mapping[str, int] | None, after: Mapping[str, int] | None, nbytes: float
) -> str:
    """NIXL does not say which transport it chose, but the prefiller's interfaces count bytes."""
    if before is None or after is None:
        return "unknown, since the prefiller shows no counters"
    carried = {name: count - before.get(name, count) for name, count in after.items()}
    used = [name for name, count in carried.items() if count >= nbytes / max(4, len(carried))]
    return ", ".join(used) or "shared memory or CUDA IPC, since no network interface carried it"
