"""A fingerprint: named facts about what an engine computes, such as a digest of its weights.

An engine that has one pairs only with engines that have the same, whatever their names.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta

from pdtransfer.errors import IncompatiblePeer, UsageError

MAX_FACTS = 1024
MAX_FACT_CHARS = 256
# The name of a fact about a speculative draft model begins with this.
DRAFT = "draft."

_Text = Annotated[str, Meta(max_length=MAX_FACT_CHARS)]
# A fingerprint has (name, value) pairs, in the order in which a refusal should mention them.
# An engine that has no fingerprint has the empty one.
Fingerprint = Annotated[tuple[tuple[_Text, _Text], ...], Meta(max_length=MAX_FACTS)]

_FACTS_IN_A_REFUSAL = 4


def checked(facts: Mapping[str, str] | None) -> Fingerprint:
    if facts is None:
        return ()
    if not isinstance(facts, Mapping) or len(facts) > MAX_FACTS:
        raise UsageError(f"fingerprint must be a mapping of at most {MAX_FACTS} names to strings")
    for name, value in facts.items():
        for text in (name, value):
            if not (isinstance(text, str) and len(text) <= MAX_FACT_CHARS and text.isprintable()):
                raise UsageError(
                    f"fingerprint[{name!r:.80}]: a name and its value must be printable strings "
                    f"of at most {MAX_FACT_CHARS} characters; pass a digest of a longer one"
                )
    return tuple(facts.items())


def _has_draft(facts: Mapping[str, str]) -> bool:
    return any(name.startswith(DRAFT) for name in facts)


def compare(sender: Fingerprint, receiver: Fingerprint) -> None:
    """Raise IncompatiblePeer, naming the facts that differ. One that a side lacks differs too.

    A draft model's facts count only where both sides have one: a receiver without a draft takes
    none of its KV, and a receiver that needs that KV is refused for the missing layers.
    """
    # A receiver compares at each transfer, so the usual case comes first.
    if sender == receiver:
        return
    if not (sender and receiver):
        lacking = "receiver" if sender else "sender"
        raise IncompatiblePeer(
            f"the {lacking} has no fingerprint, so what it computes is unknown. "
            "Give both sides a fingerprint, or neither."
        )
    sent = dict(sender)
    wanted = dict(receiver)
    names = [name for name in sent | wanted if sent.get(name) != wanted.get(name)]
    if not (_has_draft(sent) and _has_draft(wanted)):
        names = [name for name in names if not name.startswith(DRAFT)]
    if not names:
        return
    differences = [
        f"{name} is {sent.get(name, 'unset')} at the sender and "
        f"{wanted.get(name, 'unset')} at the receiver"
        for name in names[:_FACTS_IN_A_REFUSAL]
    ]
    if len(names) > _FACTS_IN_A_REFUSAL:
        differences.append(f"{len(names) - _FACTS_IN_A_REFUSAL} more facts differ")
    raise IncompatiblePeer(
        f"the engines compute different KV: {'; '.join(differences)}. "
        "Serve the same weights with the same settings on both sides."
    )
