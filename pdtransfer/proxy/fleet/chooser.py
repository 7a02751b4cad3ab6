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

    def usable_prefillers(self, needed_feature: str | None) -> list[Engine]:
        return [
            prefiller
            for prefiller in self._roster.prefillers
            if prefiller.is_ready and prefiller.description.offers(needed_feature)
        ]

    def usable_decoders(
        self, tried: Collection[Engine] = (), among: Collection[Engine] = ()
    ) -> list[Engine]:
        """Return those that have not been tried. `among` narrows the choice, unless it is empty."""
        candidates = among or self._roster.decoders
        up = [decoder for decoder in candidates if decoder.is_up and decoder not in tried]
        # If all have been failing they are used anyway, since nothing else could serve.
        usable = [decoder for decoder in up if decoder.is_ready] or up
        if not self._pairing.running:
            return usable
        # A decoder whose first canary is under way is used only if there is no other.
        return [decoder for decoder in usable if not self._pairing.is_on_trial(decoder)] or usable
