"""Where Mooncake Store's master is, and how this host takes part."""

from __future__ import annotations

from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from pdtransfer.config import values

_FORM = "write host:port, as in 10.0.0.9:50051 or 10.0.0.9:50051?lend=64GiB&replicas=2"
_OPTIONS = {
    "lend": lambda text: 0 if text == "0" else values.size_bytes(text),
    "replicas": values.whole(1, 16),
    "protocol": values.choice("tcp", "rdma"),
    "devices": values.text,
}


class StoreAddress(NamedTuple):
    host: str
    port: int
    lend_bytes: int
    replicas: int
    protocol: str
    devices: str

    @property
    def master(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> StoreAddress:
        try:
            url = urlsplit(text if "://" in text else f"mooncake://{text}")
            host = values.host(url.hostname)
            port = url.port
        except ValueError:
            raise ValueError(_FORM) from None
        if url.scheme not in ("mooncake", "mooncakestore") or url.path.strip("/") or port == 0:
            raise ValueError(_FORM)
        given: dict[str, Any] = {"lend": 0, "replicas": 1, "protocol": "tcp", "devices": ""}
        for name, value in parse_qsl(url.query, keep_blank_values=True):
            if name not in _OPTIONS:
                raise ValueError(f"{name!r} is not one of its options: {', '.join(_OPTIONS)}")
            try:
                given[name] = _OPTIONS[name](value)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        return cls(host, port or 50051, *given.values())


def checked(value: Any) -> str:
    StoreAddress.parse(text := values.text(value))
    return text
