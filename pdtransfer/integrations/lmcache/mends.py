"""Mends LMCache 0.5.7's connector where vLLM has changed under it."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any


def mend(connector: Any) -> None:
    """`connector` is an LMCacheConnectorV1Impl, of the scheduler or of a worker."""
    from vllm.v1.core.sched.output import CachedRequestData

    # From 0.36 on, a request that resumes is among the new ones. LMCache stops the engine at any
    # request's second step if it cannot ask which have resumed.
    if "resumed_req_ids" not in CachedRequestData.__dataclass_fields__:
        CachedRequestData.resumed_req_ids = frozenset()

    start_load_kv = connector.start_load_kv

    def load_in_any_step(forward_context: Any, **options: Any) -> None:
        """A step that replays a CUDA graph has no attention metadata in its context. LMCache then
        loads nothing, though vLLM counts the tokens as loaded. It reads no more of the context."""
        start_load_kv(SimpleNamespace(attn_metadata={}), **options)

    connector.start_load_kv = load_in_any_step
