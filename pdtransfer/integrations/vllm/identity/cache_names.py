"""The name under which an engine's chunks lie in the cache. It is part of the SSD format."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from hashlib import sha256

from pdtransfer.cache.format.shards import RAM_ONLY

LASTING = "identity="  # It begins each name whose chunks may outlive the server.


def cache_name(fingerprints: Iterable[Mapping[str, str]], *, may_last: bool) -> str:
    """Digest the ranks' fingerprints, in a way that does not depend on how many have each."""
    distinct = sorted({json.dumps(facts, sort_keys=True) for facts in fingerprints})
    digest = sha256(json.dumps(distinct).encode()).hexdigest()[:32]
    return (LASTING if may_last else RAM_ONLY) + digest
