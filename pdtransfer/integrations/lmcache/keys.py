"""Adds to LMCache's keys all that decides a chunk's KV besides its tokens.

LMCache's own key has the model's name and a hash of the tokens. vLLM's scheduler knows a request's
salt and media, and a worker knows its weights and adapters. So the scheduler notes its part in the
request's configs, which LMCache hands to each worker, and the worker makes one tag of both parts.
The tag then keeps requests apart in our pool and in each of LMCache's own tiers.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Mapping
from hashlib import sha256
from typing import Any, NamedTuple

from pdtransfer.core.base import log
from pdtransfer.model.fingerprint import DRAFT

NOTE = "lmcache.pdtransfer.request"
_TAG = "lmcache.tag.pdtransfer"
# This begins a tag that no other key has.
_UNSHARED = "unshared-"
# The identity is this attribute of LMCache's metadata, which each backend is given.
_IDENTITY = "pd_identity"


class Adapter(NamedTuple):
    name: str
    # This is vLLM's id of the adapter.
    number: int
    # The digest is of the adapter's files as the request came, if they could be read.
    digest: str | None


class Note(NamedTuple):
    """What the scheduler knows of a request. LMCache passes it on as JSON."""

    # The scope is a digest of the salt and the media, or None if nothing may be shared.
    scope: str | None
    adapter: Adapter | None


class Identity:
    """What one worker computes. The `listeners` are called when its `facts` change."""

    def __init__(self, adapter_in_memory: Callable[[int, str], str | None], *, reuse: bool) -> None:
        """`adapter_in_memory` takes an adapter's id and its files' digest, and gives the digest of
        the one that the worker uses. With `reuse`, a chunk may serve again once it has been read.
        """
        self.reuse = reuse
        self.facts = {"weights": f"not loaded yet ({uuid.uuid4().hex})"}
        self.listeners: list[Callable[[], None]] = []
        self._adapter_in_memory = adapter_in_memory
        # The digest is None while the weights are not known.
        self._digest: str | None = None
        # Each adapter's name has its digest here.
        self._adapters: dict[str, str | None] = {}

    @staticmethod
    def of(metadata: Any) -> Identity | None:
        return getattr(metadata, _IDENTITY, None)

    def attach(self, engine: Any) -> None:
        """Tag each key that this LMCache engine makes, for a store, a lookup or a load."""
        make_key = engine.token_database._make_key_by_hash

        def make_tagged_key(chunk_hash: Any, request_configs: Any = None) -> Any:
            return make_key(chunk_hash, self._tagged(request_configs or {}))

        engine.token_database._make_key_by_hash = make_tagged_key
        setattr(engine.metadata, _IDENTITY, self)

    def renew(self, facts: dict[str, str], *, is_known: bool) -> None:
        if facts == self.facts:
            return
        self.facts = facts
        # An engine without a draft model pairs with one that has it.
        own = {name: value for name, value in facts.items() if not name.startswith(DRAFT)}
        self._digest = digest_of(own) if is_known else None
        for listener in self.listeners:
            listener()

    def _tagged(self, request_configs: Mapping[str, Any]) -> dict[str, Any]:
        others = {
            name: value for name, value in request_configs.items() if name not in (NOTE, _TAG)
        }
        note = Note(*request_configs.get(NOTE, (None, None)))
        adapter = self._adapter_digest(Adapter(*note.adapter)) if note.adapter else ""
        parts = [self._digest, note.scope, adapter]
        tag = _UNSHARED + uuid.uuid4().hex if None in parts else digest_of(parts)
        # Ours is the last tag in a key's text, so that a client's own tags cannot imitate it.
        return others | {_TAG: tag}

    def _adapter_digest(self, adapter: Adapter) -> str | None:
        """vLLM's prefix cache goes by an adapter's name, so it may hold an earlier one's KV. A name
        that has stood for two adapters therefore stands for none."""
        digest = adapter.digest and self._adapter_in_memory(adapter.number, adapter.digest)
        if self._adapters.setdefault(adapter.name, digest) not in (digest, None):
            self._adapters[adapter.name] = None
            log.warning(
                "the adapter %r has changed, so its requests share no KV: load it under a new name",
                adapter.name,
            )
        return self._adapters[adapter.name]


def is_shared(key: Any) -> bool:
    """Whether another request could ever have this key of LMCache's."""
    return not str((key.request_configs or {}).get(_TAG)).startswith(_UNSHARED)


def digest_of(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
