"""A first token's seal, which ties it to all that it was sampled from.

A decoder takes a token only if it would have made the same seal. So one check turns away a token
of another request, of other weights or settings, or of someone who lacks the secret.
"""

from __future__ import annotations

import hmac
from hashlib import sha256

from msgspec import msgpack, structs

from pdtransfer.core.messages import FirstToken


class Sealer:
    def __init__(self, secret: str | None) -> None:
        self._key = b"pdtransfer-first-token" + (secret or "").encode()
        self._engine = b""

    def name_engine(self, facts: object) -> None:
        """Take the facts about the engine's weights, and about how it samples."""
        self._engine = sha256(msgpack.encode(facts)).digest()

    def seal(self, token: FirstToken, req_id: str, request: bytes) -> FirstToken:
        """`request` is a digest of the prompt, and of the settings that it is sampled under."""
        return structs.replace(token, seal=self._seal_of(token, req_id, request))

    def is_sealed(self, token: FirstToken, req_id: str, request: bytes) -> bool:
        return hmac.compare_digest(token.seal, self._seal_of(token, req_id, request))

    def _seal_of(self, token: FirstToken, req_id: str, request: bytes) -> bytes:
        covered = [self._engine, req_id, request, structs.replace(token, seal=b"")]
        return hmac.digest(self._key, msgpack.encode(covered), "sha256")
