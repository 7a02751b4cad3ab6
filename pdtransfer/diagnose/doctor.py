"""Tries one live pair as the proxy would, and names what is wrong with it."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections.abc import Callable, Mapping
from time import monotonic

from pdtransfer.diagnose.counters import Counters, read_counters
from pdtransfer.diagnose.engines import meet, summary
from pdtransfer.diagnose.speed import SLOW_BYTES_PER_S, SLOW_WARNING
from pdtransfer.errors import PDError
from pdtransfer.proxy.fleet import watchdog
from pdtransfer.proxy.fleet.address import EngineUrl, facing_host
from pdtransfer.proxy.fleet.canary import Canary, CanaryFailed, MayLackLogprobs, NothingArrived
from pdtransfer.proxy.fleet.description import NO_HAND_OVER, Description, describe
from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.fleet.reports import Reports
from pdtransfer.proxy.http.client import open_session
from pdtransfer.proxy.options import ProxyOptions
from pdtransfer.runtime.network.proxy_link import ProxyLink
from pdtransfer.runtime.network.sockets import resolve

DEADLINE_S = 13.0
TOKENS_S = 60.0  # So much more is allowed for a canary that compares tokens.
NOT_COMPRESSED = "compression: none. To force it, set pd_compression: on, and off on neither side"

_POLL_S = 0.1
_SPEED_TOKENS = 1024
_SPARE_TOKENS = 8  # The prompt leaves so much of the model's context free.
_LEAST_BYTES_TO_WARN = 64 << 20  # A smaller transfer says little of the link's speed.


class Diagnosis(PDError):
    """What is wrong, and the fix."""


class Doctor:
    def __init__(
        self,
        prefiller: str,
        decoder: str,
        secret: str | None,
        api_key: str | None,
        trusted_network: bool = False,
    ) -> None:
        self._prefiller = Engine(EngineUrl.parse(prefiller), api_key=api_key)
        self._decoder = Engine(EngineUrl.parse(decoder), api_key=api_key)
        self._sides = {"prefiller": self._prefiller, "decoder": self._decoder}
        self._secret = secret
        self._trusted_network = trusted_network

    async def examine(self, say: Callable[[str], None]) -> None:
        """Say each finding, and raise a Diagnosis at the first thing that is wrong."""
        began = monotonic()
        self._allowed_s = DEADLINE_S
        # The verdict waits for this. It is None once the pair has passed.
        self._awaited: str | None = "the engines' first answers"
        async with open_session() as self._session:
            task = asyncio.create_task(self._examine(say))
            try:
                # The task may allow itself more time while it is waited for.
                while monotonic() < began + self._allowed_s:
                    await asyncio.wait([task], timeout=began + self._allowed_s - monotonic())
                    if task.done():
                        return task.result()
            finally:
                task.cancel()
                await asyncio.wait([task])
        if self._awaited is not None:
            raise Diagnosis(
                f"no verdict in {self._allowed_s:g} s, waiting for {self._awaited}. An engine is "
                "overloaded, or a worker has stopped: see their logs."
            )
        say("speed: not measured, since the prefiller took too long over a longer prompt")

    async def _examine(self, say: Callable[[str], None]) -> None:
        await self._meet_both(say)
        host = await _report_host(self._prefiller.address)
        self._prefiller.facing_host = host
        link = ProxyLink(host, 0, self._secret, self._trusted_network)
        with contextlib.closing(link):
            reports = Reports()
            link.start(reports.hear)
            canary = Canary(self._session, link, reports, ProxyOptions.canary_tolerance)
            self._awaited = "the canary"
            agreement = await self._try_pair(canary, link)
            say(f"canary: passed; {agreement}")
            hands_over = self._prefiller.description.hands_over_to(self._decoder.description)
            say(f"first token: {'handed over' if hands_over else NO_HAND_OVER}")
            self._awaited = None
            await self._measure(canary, say)

    # ---- Each engine by itself

    async def _meet_both(self, say: Callable[[str], None]) -> None:
        findings = await asyncio.gather(
            *(meet(self._session, engine, side) for side, engine in self._sides.items())
        )
        for side, engine in self._sides.items():
            if engine.runs_connector:
                say(f"{side} {engine.name}: {summary(engine.description)}")
        problems = [problem for problem in findings if problem]
        if problems:
            raise Diagnosis("\n".join(problems))
        if mismatch := self._mismatch():
            raise Diagnosis(mismatch)

    def _mismatch(self) -> str | None:
        """Return what the two engines and this command disagree on, if anything."""
        if self._prefiller.url == self._decoder.url:
            return "--prefiller and --decoder name one engine. Give two."
        # An engine that does not say has None here.
        have_secret = [engine.description.has_secret for engine in self._sides.values()]
        if True in have_secret and False in have_secret:
            return "only one of the engines has a secret. Set the same pd_secret_file on both."
        if True in have_secret and not self._secret:
            return "the engines have a secret. Pass it in --secret-file, here and to the proxy."
        if False in have_secret and self._secret:
            return "the engines have no secret. Leave out --secret-file, here and to the proxy."
        return None

    async def _describe(self, engine: Engine) -> Description:
        headers = engine.own_headers
        return await describe(self._session, engine.address, headers, with_link_bytes=True)

    # ---- The pair

    async def _try_pair(self, canary: Canary, link: ProxyLink) -> str:
        """Run the canary, and return how well the answers agree."""
        before = await read_counters(self._session, self._prefiller.url)
        try:
            try:
                agreement = await canary.compare_logprobs(self._prefiller, self._decoder)
            except MayLackLogprobs:
                self._allowed_s += TOKENS_S
                agreement = await canary.compare_tokens(self._prefiller, self._decoder)
            await canary.compare_chats(self._prefiller, self._decoder)
            return agreement
        except NothingArrived:
            raise Diagnosis(await self._where_it_stopped(link, before)) from None
        except CanaryFailed as failure:
            raise Diagnosis(str(failure)) from None

    async def _where_it_stopped(self, link: ProxyLink, before: Counters) -> str:
        """Explain a canary whose KV was never reported."""
        prefiller = self._prefiller
        after = await read_counters(self._session, prefiller.url)
        if after.requests > before.requests:
            return (
                f"the KV arrives, but no report of it reaches {prefiller.facing_host}. Open this "
                "host to the prefiller, as the proxy's --proxy-port must be, and use its secret."
            )
        if after.pages_in_writes:
            return (
                "the data path is blocked: the decoder granted pages, but the prefiller's write "
                "does not end. Open UCX's ports between the two in the firewall (fix them with "
                "UCX_TCP_PORT_RANGE), and check UCX_TLS and UCX_NET_DEVICES."
            )
        rank = self._decoder.ranks[0]
        is_heard = all(await watchdog.ping(self._decoder, link))
        hint = "" if is_heard else " They do not answer this host either, or have another secret."
        return (
            f"the prefiller gets no pages from the decoder at {rank.host}, ports {rank.init_port} "
            f"and {rank.alloc_port}.{hint} Check the decoder's pd_peer_host, the firewall, the "
            "secret, and that its pool is not full."
        )

    async def _measure(self, canary: Canary, say: Callable[[str], None]) -> None:
        """Send a longer prompt. The canary has made the connection, so only writes are timed."""
        prefiller = self._prefiller
        prompt = self._long_prompt()
        links_before = (await self._describe(prefiller)).link_bytes
        before = await read_counters(self._session, prefiller.url)
        try:
            await canary.send(prefiller, self._decoder, {"prompt": prompt, "max_tokens": 1})
        except CanaryFailed as failure:
            raise Diagnosis(f"with a prompt of {len(prompt)} tokens, {failure}") from None
        after = await self._counters_after(before)
        links_after = (await self._describe(prefiller)).link_bytes

        nbytes = after.sent_bytes - before.sent_bytes
        saved = after.saved_bytes - before.saved_bytes
        speed = nbytes / max(after.writing_s - before.writing_s, 1e-9)
        say(f"transport: {_transport(links_before, links_after, nbytes)}")
        say(f"speed: {speed / 1e9:.3g} GB/s while writing, for {nbytes / 2**20:.3g} MiB")
        say(f"compression: a ratio of {1 + saved / nbytes:.2f}" if saved else NOT_COMPRESSED)
        if speed < SLOW_BYTES_PER_S and nbytes >= _LEAST_BYTES_TO_WARN:
            say(SLOW_WARNING)

    def _long_prompt(self) -> list[int]:
        """Make random token ids that any vocabulary has, as many as both engines take."""
        engines = self._sides.values()
        context = min(engine.description.max_tokens or _SPEED_TOKENS for engine in engines)
        tokens = max(2, min(_SPEED_TOKENS, context - _SPARE_TOKENS))
        return [random.randrange(10, 100) for _ in range(tokens)]

    async def _counters_after(self, before: Counters) -> Counters:
        """Wait until the prefiller's counters show another request. They follow by a step."""
        while True:
            after = await read_counters(self._session, self._prefiller.url)
            if after.requests != before.requests:
                return after
            await asyncio.sleep(_POLL_S)


async def _report_host(prefiller: EngineUrl) -> str:
    """Return where the prefiller reports. One on this host uses loopback, whatever its URL."""
    ours = await facing_host(prefiller)
    theirs = await asyncio.to_thread(resolve, prefiller.host, "--prefiller")
    return "127.0.0.1" if ours == str(theirs) else ours


def _transport(
    before: Mapping[str, int] | None, after: Mapping[str, int] | None, nbytes: float
) -> str:
    """Name the links that carried `nbytes`. NIXL does not say, but the interfaces count bytes."""
    if before is None or after is None:
        return "unknown, since the prefiller shows no counters"
    carried = {name: count - before.get(name, count) for name, count in after.items()}
    least_share = nbytes / max(4, len(carried))
    used = [name for name, count in carried.items() if count >= least_share]
    # A card's packets may be counted by its network interface too.
    over_rdma = [name for name in used if name.startswith("RDMA")]
    return (
        ", ".join(over_rdma or used)
        or "shared memory or CUDA IPC, since no network interface carried it"
    )
