"""A request's place in its API call.

vLLM splits a call into a request for each prompt and sample, all with the same params. Only their
ids tell them apart.
"""

from __future__ import annotations

import os
import re
from hashlib import sha256
from typing import NamedTuple

# A request's id is [SAMPLE_]FAMILY.
_SAMPLE = re.compile(r"(?:([0-9]{1,9})_)?(.*)", re.DOTALL)
# A completion's family is cmpl-CALL-PROMPT[-RANDOM].
_PROMPT = re.compile(r"cmpl-.*?-([0-9]{1,9})(?:-[0-9a-f]{8})?", re.DOTALL)
# In a chat batch, a family is chatcmpl-CALL_PROMPT[-RANDOM].
_PROMPT_IN_A_BATCH = re.compile(r".*_([0-9]{1,9})(?:-[0-9a-f]{8})?", re.DOTALL)

# Whoever knows a held request's id can take its KV, so the id must not follow from the call's.
_PEPPER = os.urandom(16)


class CallPlace(NamedTuple):
    # The samples of one prompt share a family.
    family: str
    prompt: int
    sample: int
    # The call asks for several samples of each prompt.
    has_siblings: bool

    @classmethod
    def of(cls, request_id: str, *, is_batch: bool) -> CallPlace:
        """A client chooses CALL, so only a proxy can say whether it ends in a batch's number."""
        sample, family = _SAMPLE.findall(request_id)[0]
        pattern = _PROMPT_IN_A_BATCH if is_batch else _PROMPT
        prompt = pattern.fullmatch(family)
        return cls(
            family=family,
            prompt=int(prompt[1]) if prompt else 0,
            sample=int(sample or 0),
            has_siblings=bool(sample),
        )

    @property
    def held_id(self) -> str:
        return sha256(_PEPPER + self.family.encode()).hexdigest()[:32]
