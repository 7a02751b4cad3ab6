"""Where one request's KV goes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Integral
from typing import Any

from pdtransfer.core.messages import MAX_ID_CHARS, Address
from pdtransfer.errors import UsageError
from pdtransfer.model.layout import MAX_RANKS

FLOWS = ("staged", "streamed", "held")
# No proxy may set these fields.
_THE_ENGINES_OWN = ("hands_over", "has_state")


@dataclass(frozen=True)
class TransferSpec:
    """The ports are listed by receiver rank. So is the host, where ranks are on several.

    `total_tokens` lets a chunked prefill reserve room for the whole prompt. `engine_id`, the same
    on all of a sender's ranks, keeps apart two engines' requests that share a `req_id`.

    With `hands_over`, the prompt's last token is sent only because the engine hands its first token
    over. A held request then leaves it out for a receiver that does not ask for all tokens. But
    it fails if any of the sender's ranks `has_state`, since a recurrent state has that token in it.
    """

    req_id: str
    receiver_host: str | Sequence[str] = ""
    receiver_init_port: int | Sequence[int] = ()
    receiver_alloc_port: int | Sequence[int] = ()
    _: KW_ONLY
    flow: str = "staged"
    total_tokens: int | None = None
    proxy_host: str | None = None
    proxy_port: int | None = None
    report_failures: bool = False
    engine_id: str = ""
    hands_over: bool = False
    has_state: bool = False
    addresses: tuple[Address, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_id("req_id", self.req_id)
        if self.engine_id != "":
            check_id("engine_id", self.engine_id)
        if self.flow not in FLOWS:
            raise UsageError(f"flow must be one of {FLOWS}, not {self.flow!r}")
        total = self.total_tokens
        if total is not None and not (isinstance(total, int) and 0 <= total < 1 << 31):
            raise UsageError(f"total_tokens must be a number of tokens, not {total!r}")
        if self.hands_over and not total:
            raise UsageError("hands_over needs total_tokens")
        if self.proxy_host is not None or self.proxy_port is not None:
            check_id("proxy_host", self.proxy_host)
            object.__setattr__(self, "proxy_port", check_port("proxy_port", self.proxy_port))
        addresses = () if self.flow == "held" else self._addresses()
        object.__setattr__(self, "addresses", addresses)

    @classmethod
    def from_dict(cls, spec: Mapping[str, Any]) -> TransferSpec:
        """Read a proxy's `disagg_spec`. Fields that we do not know are passed over."""
        if not isinstance(spec, Mapping) or "req_id" not in spec:
            raise UsageError("a disagg_spec must be an object with a req_id")
        known = [
            each.name for each in fields(cls) if each.init and each.name not in _THE_ENGINES_OWN
        ]
        return cls(**{name: spec[name] for name in known if name in spec})

    @property
    def identity(self) -> tuple[object, ...]:
        """What tells apart requests that share an id, as those of two proxies may."""
        return self.req_id, self.addresses, self.proxy_host, self.proxy_port

    def _addresses(self) -> tuple[Address, ...]:
        init = [check_port("receiver_init_port", port) for port in _listed(self.receiver_init_port)]
        alloc = [
            check_port("receiver_alloc_port", port) for port in _listed(self.receiver_alloc_port)
        ]
        hosts = [check_id("receiver_host", host) for host in _listed(self.receiver_host)]
        if len(hosts) == 1:
            hosts *= len(init)
        if not 0 < len(init) == len(alloc) == len(hosts) <= MAX_RANKS:
            raise UsageError(
                f"got {len(hosts)} receiver_host, {len(init)} receiver_init_port and {len(alloc)} "
                "receiver_alloc_port: give one of each for every receiver rank"
            )
        return tuple(map(Address, hosts, init, alloc))


def check_id(name: str, value: object) -> str:
    if isinstance(value, str) and 0 < len(value) <= MAX_ID_CHARS and value.isprintable():
        return value
    raise UsageError(f"{name} must be 1 to {MAX_ID_CHARS} printable characters, not {value!r:.80}")


def check_port(name: str, value: object) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if (
        isinstance(value, (int, Integral))
        and not isinstance(value, bool)
        and 0 < int(value) < 65536
    ):
        return int(value)
    raise UsageError(f"{name} must be a port from 1 to 65535, not {value!r:.80}")


def _listed(value: object) -> Sequence[object]:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return value if isinstance(value, (list, tuple, range)) else [value]
