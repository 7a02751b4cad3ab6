"""Chooses a request's engines: it finds those that may serve, and a routing policy takes one."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.fleet.pairing import Pairing
from pdtransfer.proxy.fleet.roster import Roster
from pdtransfer.proxy.routing.policies import Assignment, Policy


class Chooser:
    def __init__(self, roster: Roster, pairing: Pairing, policy: type[Policy[Engine]]) -> None:
        self._roster = roster
        self._pairing = pairing
        self._prefill_policy = policy()
        self._decode_policy = policy()

    def pick_decoder(
        self, blocks: Sequence[int], tried: Collection[Engine] = (), among: Collection[Engine] = ()
    ) -> Engine | None:
        """Choose a decoder that has not been tried. `among` narrows the choice, unless empty."""
        usable = self.usable_decoders(tried, among)
        if not usable:
            return None
        running = {decoder: decoder.requests for decoder in usable}
        shortlist = self._decode_policy.shortlist_decoders(running)
        assignment = self._decode_policy.assign(shortlist, blocks)
        assignment.finish()  # A decoder's load is counted in requests, not in blocks.
        return assignment.worker

    def pick_prefiller(
        self,
        blocks: Sequence[int],
        decoder: Engine,
        tried: Collection[Engine],
        needed_feature: str | None,
    ) -> Assignment[Engine] | None:
        """Choose a prefiller that may send to the decoder. The caller finishes the assignment."""
        usable = [
            prefiller
            for prefiller in self._roster.prefillers
            if prefiller.is_ready
            and prefiller not in tried
            and prefiller.description.offers(needed_feature)
            and self._pairing.allows(prefiller, decoder)
        ]
        if not usable:
            return None
        return self._prefill_policy.assign(usable, blocks)

    def usable_decoders(
        self, tried: Collection[Engine] = (), among: Collection[Engine] = ()
    ) -> list[Engine]:
        candidates = among or self._roster.decoders
        up = [decoder for decoder in candidates if decoder.is_up and decoder not in tried]
        # If all have been failing they are used anyway, since nothing else could serve.
        usable = [decoder for decoder in up if decoder.is_ready] or up
        if not self._pairing.running:
            return usable
        # A decoder whose first canary is under way is used only if there is no other.
        return [decoder for decoder in usable if not self._pairing.is_on_trial(decoder)] or usable

    def forget(self, engine: Engine) -> None:
        """Drop what the policies know of an engine's cache."""
        self._prefill_policy.forget(engine)
        self._decode_policy.forget(engine)
