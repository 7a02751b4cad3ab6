"""Proves that a value in the remote store was written by a holder of the fleet's secret."""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import os
import secrets
import struct
import tempfile
from pathlib import Path

from pdtransfer.cache.format.entry import VERSION, Label
from pdtransfer.config import PDConfig
from pdtransfer.config.store_address import StoreAddress
from pdtransfer.errors import ConfigError
from pdtransfer.runtime.network.access import is_private, names_loopback

_ROOT = f"pdtransfer/{VERSION}"
_WAYS_OUT = (
    "Run `pdtransfer keygen` and set pd_secret_file on every cache server and engine. Or, if "
    "everyone on the network is trusted, set pd_trusted_network: true."
)
# The MAC of an entry covers its name, epoch and version, and the length of its checksums.
_LABEL = struct.Struct("<32sQQII")


class Seal:
    """Makes and checks MACs. With no secret, a MAC is empty and proves nothing."""

    def __init__(self, secret: str | None) -> None:
        self._key = b""
        # The store's keys begin with this.
        self.root = _ROOT
        self.mac_bytes = 0
        if secret:
            self._key = hashlib.pbkdf2_hmac("sha256", secret.encode(), b"pdtransfer-store", 20_000)
            # Fleets with different secrets would take each other's values for damage.
            self.root = f"{_ROOT}-{self.mac('root').hex()[:16]}"
            self.mac_bytes = hashlib.sha256().digest_size

    @classmethod
    def of(cls, config: PDConfig, address: StoreAddress) -> Seal:
        """Return the seal that these settings give, or refuse them."""
        if not is_private(config):
            return cls(config.pd_secret)
        if names_loopback(address.host):
            # Mooncake's clients listen on all interfaces, whatever their master's address.
            return cls(_users_secret())
        raise ConfigError(
            f"pd_cache_remote: whoever reaches the store at {address.master} could plant KV in "
            f"it, since no secret is set. {_WAYS_OUT}"
        )

    def mac(self, key: str, *parts: bytes | memoryview) -> bytes:
        """`key` is the value's key in the store, so that it is valid under no other."""
        if not self._key:
            return b""
        mac = hmac.new(self._key, key.encode() + b"\0", "sha256")
        for part in parts:
            mac.update(part)
        return mac.digest()

    def entry_mac(self, key: str, label: Label, payload: memoryview) -> bytes:
        fields = _LABEL.pack(label.name, *label.epoch, label.version, len(label.checksums))
        return self.mac(key, fields, label.checksums, payload)

    def matches(self, found: bytes, mac: bytes) -> bool:
        """Whether `found` begins with that MAC."""
        return hmac.compare_digest(found[: self.mac_bytes], mac)


def _users_secret() -> str:
    """Return the secret that this user's servers share on this host, which the first one makes."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    path = Path(state, "pdtransfer", "store-secret")
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as new:
                new.write(secrets.token_bytes(32))
                os.fsync(new.fileno())
                # If the file exists by now, another server was first.
                with contextlib.suppress(FileExistsError):
                    os.link(new.name, path)
        if secret := path.read_bytes().hex():
            return secret
        cause = "it is empty"
    except OSError as error:
        cause = str(error.strerror)
    raise ConfigError(
        f"pd_cache_remote needs a secret, and cannot use {path}: {cause}. {_WAYS_OUT}"
    )
