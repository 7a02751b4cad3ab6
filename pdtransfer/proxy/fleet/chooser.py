"""Finds the engines that may be given a request. The queue chooses among them."""

from __future__ import annotations

from collections.abc import Collection

from pdtransfer.proxy.fleet.engine import Engine
from pdtransfer.proxy.fleet.pairing import Pairing
from pdtransfer.proxy.fleet.roster import Roster


class Chooser:
    def __init__(self, roster: Roster, pairing: Pairing) -> None:
        self._roster = roster
        self._pairing = pairing
        self.allows = pairing.allows

    def usable_prefillers(self, model: str | None, needed_feature: str | None) -> list[Engine]:
        return [
            prefiller
            for prefiller in self._roster.prefillers
            if prefiller.is_ready
            and not prefiller.is_paused
            and prefiller.may_serve(model)
            and prefiller.description.offers(needed_feature)
        ]

    def usable_decoders(
        self,
        model: str | None = None,
        *,
        version: str | None = None,
        tried: Collection[Engine] = (),
        among: Collection[Engine] = (),
    ) -> list[Engine]:
        """Return those that have not been tried. `among` narrows the choice, unless it is empty."""
        up = [
            decoder
            for decoder in among or self._roster.decoders
            if decoder.is_up and decoder not in tried and decoder.may_serve(model)
        ]
        if version is not None:
            up = [decoder for decoder in up if decoder.description.version == version]
        # If all have been failing or are paused, they are used anyway: nothing else could serve.
        usable = [decoder for decoder in up if decoder.is_ready and not decoder.is_paused] or up
        if not self._pairing.running:
            return usable
        # A decoder whose first canary is under way is used only if there is no other.
        return [decoder for decoder in usable if not self._pairing.is_on_trial(decoder)] or usable
