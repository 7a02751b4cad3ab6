"""Reads a request's priority and tenant, from headers that the operator names or its API key."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections import OrderedDict
from collections.abc import Mapping
from hashlib import sha256
from typing import NamedTuple

import aiohttp

from pdtransfer.errors import UsageError
from pdtransfer.proxy.fleet.description import Refused, read_card
from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.options import ProxyOptions

_MOST_KEYS = 1 << 16
_NAME_CHARS = 64
_PRIORITY = re.compile(r"[+-]?[0-9]{1,2}")
_GUARDED_PATHS = "/v1/"  # vLLM asks for no key on some of its other routes.
_ASK_TIMEOUT_S = 10.0


class Standing(NamedTuple):
    priority: int = 0
    # All requests that have no known tenant share one.
    tenant: bytes | None = None
    # Metrics show a tenant by this name. One that is known only by its API key has none.
    name: str = ""


class Tenants:
    def __init__(self, options: ProxyOptions, session: aiohttp.ClientSession) -> None:
        self._options = options
        self._session = session
        # These are digests of the keys that an engine has accepted, the least recent first.
        self._keys: OrderedDict[bytes, None] = OrderedDict()
        # Each task finds out whether an engine refuses a request that has no key.
        self._checks_keys: dict[Engine, asyncio.Task[bool | None]] = {}

    def close(self) -> None:
        for task in self._checks_keys.values():
            task.cancel()

    def standing(self, headers: Mapping[str, str]) -> Standing:
        header = self._options.tenant_header
        name = headers.get(header, "").strip() if header else ""
        return Standing(
            priority=self._priority(headers),
            tenant=b"named " + _digest(name) if name else self._key_tenant(headers),
            name=name[:_NAME_CHARS].encode(errors="replace").decode(),
        )

    def accepted(self, headers: Mapping[str, str], path: str, decoder: Engine) -> None:
        """Note that a decoder has served a request, which proves its key if it checks keys."""
        key = _key(headers)
        if key is None or key in self._keys or not path.startswith(_GUARDED_PATHS):
            return
        check = self._checks_keys.get(decoder)
        if check is None:
            check = asyncio.create_task(self._ask_without_key(decoder))
            self._checks_keys[decoder] = check
        if check.done():
            self._remember(key, check)
        else:
            check.add_done_callback(lambda ended: self._remember(key, ended))

    def on_changed(self, engine: Engine) -> None:
        if check := self._checks_keys.pop(engine, None):
            check.cancel()

    def _priority(self, headers: Mapping[str, str]) -> int:
        name = self._options.priority_header
        text = headers.get(name, "").strip() if name else ""
        if not text:
            return 0
        if not _PRIORITY.fullmatch(text):
            raise UsageError(f"the header {name} must be a whole number from -99 to 99")
        return int(text)

    def _key_tenant(self, headers: Mapping[str, str]) -> bytes | None:
        key = _key(headers)
        if key is None or key not in self._keys:
            return None
        self._keys.move_to_end(key)
        return key

    def _remember(self, key: bytes, check: asyncio.Task[bool | None]) -> None:
        if not check.cancelled() and check.result():
            self._keys[key] = None
            if len(self._keys) > _MOST_KEYS:
                self._keys.popitem(last=False)

    async def _ask_without_key(self, engine: Engine) -> bool | None:
        """Return None if the engine gives no answer. The next request then asks again."""
        with contextlib.suppress(aiohttp.ClientError, OSError, asyncio.TimeoutError):
            try:
                await asyncio.wait_for(read_card(self._session, engine.address, {}), _ASK_TIMEOUT_S)
            except Refused as refusal:
                if refusal.needs_key:
                    return True
            else:
                return False
        del self._checks_keys[engine]
        return None


def _key(headers: Mapping[str, str]) -> bytes | None:
    """Return a digest of the key alone, since engines take its scheme in any case."""
    words = headers.get("Authorization", "").split()
    return _digest(words[-1]) if words else None


def _digest(text: str) -> bytes:
    return sha256(text.encode(errors="surrogateescape")).digest()
