"""Every way in which pdtransfer fails, each with a stable code and a word on retrying."""

from __future__ import annotations

from typing import ClassVar


class PDError(Exception):
    """The base of all our errors.

    `code` names the cause on the wire and in metrics. `retryable` says whether the same call
    could succeed later with nothing changed.
    """

    code: ClassVar[str] = "internal"
    retryable: ClassVar[bool] = False


class ConfigError(PDError, ValueError):
    """A setting is wrong, or cannot be honoured on this machine."""

    code = "config"


class UsageError(PDError, ValueError):
    """The caller passed something that cannot be right."""

    code = "usage"


class ProtocolError(PDError):
    """A peer sent a message that is malformed, unknown or over a limit."""

    code = "protocol"


class IncompatiblePeer(PDError):
    """The peer differs in protocol version, model or layout, or is not pdtransfer."""

    code = "incompatible"


class NotAllowed(PDError):
    """The peer is not on the list of those that this process may talk to."""

    code = "not_allowed"


class TooLarge(PDError):
    """The request could not fit even an empty pool."""

    code = "too_large"


class PromptMismatch(PDError):
    """The two sides hold different prompts under one request id."""

    code = "mismatch"


class PoolFull(PDError):
    """No room came free in time, or too many requests are waiting for it."""

    code = "full"
    retryable = True


class DeadlineExceeded(PDError, TimeoutError):
    """A request made no progress for too long."""

    code = "timeout"
    retryable = True


class PeerLost(PDError):
    """The peer did not answer, went silent, ended or restarted."""

    code = "peer_lost"
    retryable = True


class TransferFailed(PDError):
    """A copy or a write failed."""

    code = "transfer"
    retryable = True


class ChecksumError(PDError):
    """The bytes that were read are not the bytes that were packed."""

    code = "checksum"
    retryable = True


class Cancelled(PDError):
    """Either side, or the proxy, called the request off."""

    code = "cancelled"


class Closed(PDError):
    """The sender or receiver was closed."""

    code = "closed"
    retryable = True


class Preempted(Cancelled):
    """The sender's engine has taken the request's blocks back, and will send it again."""


class TokenRefused(Cancelled):
    """A held request's KV serves only with its first token, which the receiver does not take."""


_BY_CODE = {kind.code: kind for kind in PDError.__subclasses__()}


def from_code(code: str, message: str) -> PDError:
    """Rebuild a peer's error. A code from a later release becomes a plain PDError."""
    return _BY_CODE.get(code, PDError)(message)
