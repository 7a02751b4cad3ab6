"""The Store that is other engines: a Sender, a Receiver, or both."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack

from pdtransfer.config import PDConfig
from pdtransfer.core.spec import TransferSpec
from pdtransfer.integrations.vllm.caches import Caches
from pdtransfer.integrations.vllm.orders import Origin, Ports, Prompt
from pdtransfer.integrations.vllm.store import Tables
from pdtransfer.receiver import Receiver
from pdtransfer.runtime.sending import SendFuture
from pdtransfer.sender import Sender
from pdtransfer.stats import Stats


class Peers:
    """The scheduler's side orders only what `ports` says that this rank can do."""

    def __init__(
        self, config: PDConfig, caches: Caches, facts: Mapping[str, str], reuse: bool
    ) -> None:
        self.ports = Ports(None, None)
        self._ends: dict[str, Sender | Receiver] = {}
        common = config, caches.groups, caches.model
        ranks, layers = caches.ranks, caches.total_layers
        with ExitStack() as stack:
            if config.pd_role != "receiver":
                sender = Sender(*common, ranks=ranks, total_layers=layers, fingerprint=facts)
                self._ends["sender"] = self._sender = stack.enter_context(sender)
                self.ports.sender = sender.listen()
            if config.pd_role != "sender":
                receiver = Receiver(*common, ranks=ranks, fingerprint=facts, reuse=reuse)
                self._ends["receiver"] = self._receiver = stack.enter_context(receiver)
                self.ports.receiver = receiver.host, receiver.init_port, receiver.alloc_port
            self._open = stack.pop_all()

    def lookup(self, prompt: Prompt) -> int:
        return self._receiver.lookup(prompt.tokens, extras=prompt.extras)

    def load(
        self, prompt: Prompt, origin: Origin | None, start: int, tables: Tables
    ) -> Future[int]:
        req_id, sources = origin or (None, ())
        return self._receiver.load(
            prompt.tokens, tables, req_id, start, extras=prompt.extras, sources=sources
        )

    def release(self, origin: Origin) -> None:
        self._receiver.release(origin.req_id, sources=origin.sources)

    def save(
        self, prompt: Prompt, spec: TransferSpec, tables: Tables, layers_done: int | None
    ) -> SendFuture:
        last = len(prompt.tokens) == spec.total_tokens
        return self._sender.send(
            spec, prompt.tokens, tables, last, layers_done=layers_done, extras=prompt.extras
        )

    def cancel(self, spec: TransferSpec) -> None:
        self._sender.cancel(spec)

    def reset(self, facts: Mapping[str, str] | None = None) -> None:
        for end in self._ends.values():
            end.reset(facts)

    def stats(self) -> dict[str, Stats]:
        return {role: end.stats() for role, end in self._ends.items()}

    def close(self) -> None:
        self._open.close()
