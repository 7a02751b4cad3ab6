"""Learns from recent requests how long things take. Nothing is configured, or assumed at first."""

from __future__ import annotations

_MEMORY = 64  # A mean is over about so many samples.
# A forecast is safe with so many mean errors added, which few requests exceed.
_ERRORS_TO_ALLOW = 4.0
# While prompts differ by less than this share of their size, time is taken to be in proportion.
_LEAST_SPREAD = 0.1


class Mean:
    """The mean of the latest samples. It is 0 until there is one."""

    def __init__(self) -> None:
        self.value = 0.0
        self._samples = 0

    def add(self, sample: float) -> None:
        self._samples = min(self._samples + 1, _MEMORY)
        self.value += (sample - self.value) / self._samples

    @property
    def fullness(self) -> float:
        """This rises from 0 to 1 with the first samples."""
        return self._samples / _MEMORY


class Turnover:
    """The share of a decoder's requests that end during one prefill."""

    def __init__(self) -> None:
        self._prefill_s = Mean()
        self._decode_s = Mean()

    def add(self, *, prefill_s: float, decode_s: float) -> None:
        self._prefill_s.add(prefill_s)
        self._decode_s.add(decode_s)

    @property
    def value(self) -> float:
        if not self._decode_s.value:
            return 0.0
        # The first answers to end are the shortest, so they overstate the share.
        return self._decode_s.fullness * self._prefill_s.value / self._decode_s.value


class Pace:
    """How fast the line moves. Seats bound it by requests, and prefillers or blocks by tokens."""

    def __init__(self) -> None:
        self._seconds = Mean()
        self._tokens = Mean()

    def add(self, tokens: int, seconds: float) -> None:
        """A request with so many tokens has started, so long after the one before it."""
        self._tokens.add(tokens)
        self._seconds.add(seconds)

    def seconds(self, *, requests: int, tokens: int) -> float:
        """Return the lower of the two estimates, so that doubt refuses nothing."""
        return self._seconds.value * min(requests, tokens / max(1.0, self._tokens.value))


class FirstToken:
    """The time from a request's start to its first token.

    It is a straight line over the tokens that the engine must compute until then, which are the
    request's own and those before it. The line is fitted by least squares.
    """

    def __init__(self) -> None:
        self._tokens = Mean()
        self._seconds = Mean()
        self._squares = Mean()
        self._products = Mean()
        self._error = Mean()
        self.seconds_per_token = 0.0
        self._fixed_s = 0.0

    @property
    def margin_s(self) -> float:
        return _ERRORS_TO_ALLOW * self._error.value

    def seconds(self, tokens: float) -> float:
        return self._fixed_s + self.seconds_per_token * tokens

    def add(self, tokens: float, seconds: float) -> None:
        if self._tokens.value:
            self._error.add(abs(seconds - self.seconds(tokens)))
        self._tokens.add(max(1.0, tokens))
        self._seconds.add(seconds)
        self._squares.add(tokens * tokens)
        self._products.add(tokens * seconds)
        self._fit()

    def _fit(self) -> None:
        tokens = self._tokens.value
        seconds = self._seconds.value
        in_proportion = seconds / tokens
        prior = (_LEAST_SPREAD * tokens) ** 2
        variance = max(0.0, self._squares.value - tokens * tokens)
        covariance = self._products.value - tokens * seconds
        slope = (covariance + prior * in_proportion) / (variance + prior)
        self.seconds_per_token = min(max(slope, 0.0), in_proportion)
        self._fixed_s = seconds - self.seconds_per_token * tokens
