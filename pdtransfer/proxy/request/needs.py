"""Which engines may serve a request. The queue asks this anew whenever the request might start."""

from __future__ import annotations

from typing import NamedTuple

from pdtransfer.proxy.fleet.chooser import Chooser
from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.request.flows import flow_to


class Transfer(NamedTuple):
    """What a request's transfer asks of its engines."""

    needed_feature: str | None
    # A decoder that is a data-parallel rank must list this feature too.
    needed_rank_feature: str | None
    has_several_prompts: bool

    def suits(self, decoder: Engine) -> bool:
        description = decoder.description
        if decoder.dp_rank is not None and not description.offers(self.needed_rank_feature):
            return False
        if self.has_several_prompts and not flow_to(decoder).carries_several_prompts:
            return False
        return description.offers(self.needed_feature)


class Needs(NamedTuple):
    chooser: Chooser
    # The engines must serve this model or adapter, unless it is None.
    model: str | None = None
    # The decoder has this version of it. Another will do if none has, unless an answer has begun.
    version: str | None = None
    has_begun: bool = False
    # With no transfer, the decoder computes the prompt.
    transfer: Transfer | None = None
    # These decoders have failed the request.
    tried: frozenset[Engine] = frozenset()
    # Only these decoders can serve it, unless there are none.
    among: tuple[Engine, ...] = ()

    def decoders(self) -> list[Engine]:
        usable = self.chooser.usable_decoders(
            self.model, version=self.version, tried=self.tried, among=self.among
        )
        if usable or self.version is None or self.has_begun:
            return usable
        return self._replace(version=None).decoders()

    def prefillers(self) -> list[Engine]:
        if self.transfer is None:
            return []
        return self.chooser.usable_prefillers(self.model, self.transfer.needed_feature)

    def may_pair(self, prefiller: Engine, decoder: Engine) -> bool:
        return self.wants_transfer_to(decoder) and self.chooser.allows(prefiller, decoder)

    def wants_transfer_to(self, decoder: Engine) -> bool:
        return self.transfer is not None and self.transfer.suits(decoder)
