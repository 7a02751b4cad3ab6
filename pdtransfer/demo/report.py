"""What the demo found."""

from __future__ import annotations

import json
from dataclasses import dataclass

_JSON_FIELDS = ("identical", "prompt_tokens", "loaded_tokens", "bytes", "transfer_ms", "kernel")


@dataclass(frozen=True)
class Report:
    identical: bool
    prompt_tokens: int
    loaded_tokens: int
    computed_tokens: int
    answer_tokens: int
    bytes: int
    kernel: str
    routing_ms: float
    prefill_ms: float
    transfer_ms: float  # Exposed: from the end of the prefill until the decoder can run.
    first_token_ms: float
    decode_ms: float

    @property
    def succeeded(self) -> bool:
        """A decoder that fell back on computing the prompt is right too, but shows nothing."""
        return self.identical and self.loaded_tokens == self.prompt_tokens

    def as_json(self) -> str:
        shown = {name: getattr(self, name) for name in _JSON_FIELDS}
        return json.dumps(shown | {"transfer_ms": round(self.transfer_ms, 3)})

    def as_text(self) -> str:
        moved = f"{self.bytes / 1e6:.1f} MB by the {self.kernel} kernel and NIXL"
        rows = [
            ("routing", self.routing_ms, "through the proxy, tokenizing and taking blocks"),
            ("prefill", self.prefill_ms, f"{self.prompt_tokens} tokens on the prefiller"),
            ("transfer", self.transfer_ms, f"left after the prefill, of {moved}"),
            ("first token", self.first_token_ms, f"{self.computed_tokens} computed on the decoder"),
            ("decode", self.decode_ms, f"{self.answer_tokens - 1} more tokens"),
        ]
        lines = [f"  {name:<12}{ms:9.1f} ms   {note}" for name, ms, note in rows]
        verdict = "are identical to" if self.identical else "DIFFER from"
        return "\n".join(
            [
                *lines,
                f"\nThe decoder loaded the KV of {self.loaded_tokens} of {self.prompt_tokens} "
                "prompt tokens.",
                f"Its {self.answer_tokens} tokens {verdict} those of one undivided process.",
            ]
        )
