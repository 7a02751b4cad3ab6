"""Takes in each CommitRequest. A chunk becomes readable when its slices cover its page."""

from __future__ import annotations

from typing import Any

from pdtransfer.core.actions import Caller, Reply
from pdtransfer.core.ledger import Chunk
from pdtransfer.core.messages import STALE, CommitRequest, CommitResponse, Fault
from pdtransfer.core.receive.inbound import IncomingLeg
from pdtransfer.core.receive.requests import Requests
from pdtransfer.core.receive.sessions import Sessions
from pdtransfer.core.states import InboundState
from pdtransfer.errors import PDError, PeerLost, ProtocolError
from pdtransfer.model.sharding import Slice


class Commits:
    def __init__(self, *, sessions: Sessions, requests: Requests, out: list[Any]) -> None:
        self._sessions = sessions
        self._requests = requests
        self._out = out

    def receive(self, caller: Caller, commit: CommitRequest, now: float) -> None:
        response = CommitResponse(transfer=commit.transfer, batch=commit.batch)
        session = self._sessions.find(commit.sender, commit.receiver, now)
        if session is None:
            response.error = STALE
        elif (leg := session.legs.get(commit.transfer)) is None:
            response.error = Fault.of(PeerLost("the receiver does not know this transfer"))
        else:
            self._record_or_fail(leg, commit, now)
            if commit.wait and leg.inbound.state is InboundState.OPEN:
                leg.waiter = caller, commit.batch
                return
            response.error = leg.inbound.fault
            response.notify = leg.may_notify()
        self._out.append(Reply(caller, response))

    def _record_or_fail(self, leg: IncomingLeg, commit: CommitRequest, now: float) -> None:
        inbound = leg.inbound
        if inbound.state is not InboundState.OPEN:
            return
        try:
            self._check(leg, commit)
            has_news = self._record(leg, commit)
        except PDError as error:
            self._requests.fail(inbound, error, now)
            return
        if has_news:
            self._requests.admission.offer(inbound)
            self._requests.settle(inbound, now)

    def _check(self, leg: IncomingLeg, commit: CommitRequest) -> None:
        if (
            len(commit.checksums) != len(commit.slices)
            or any(len(row) != len(commit.chunks) for row in commit.checksums)
            or any(number >= len(leg.session.plan.slices) for number in commit.slices)
            or any(index >= len(leg.inbound.answers) for index in commit.chunks)
        ):
            raise ProtocolError("a commit names slices or chunks that were never granted")
        if not commit.compressed:
            return
        if list(map(len, commit.compressed)) != list(map(len, commit.checksums)):
            raise ProtocolError("a commit must say of each part whether it is compressed")
        if not self._sessions.welcome.compression:
            raise ProtocolError("a commit has compressed parts, but pd_compression is off here")

    def _record(self, leg: IncomingLeg, commit: CommitRequest) -> bool:
        """Add each part to its chunk. Return whether any was new."""
        inbound = leg.inbound
        has_news = False
        rows = zip(commit.slices, commit.checksums, self._compressed_parts(commit), strict=True)
        for number, checksums, compressed in rows:
            piece = leg.session.plan.slices[number]
            parts = zip(commit.chunks, checksums, compressed, strict=True)
            for index, checksum, is_compressed in parts:
                chunk = inbound.filling.get(index)
                if chunk is None or self._is_repeat(chunk, piece):
                    continue
                is_chunk_of_state = not chunk.tokens
                if piece.is_state != is_chunk_of_state:
                    raise ProtocolError("a commit puts a slice into the wrong kind of chunk")
                has_news = True
                chunk.checksums[piece] = checksum
                chunk.committed_bytes += piece.nbytes
                if is_compressed:
                    chunk.compressed += (piece,)
                if self._is_covered(chunk):
                    self._requests.commit(inbound, index)
        return has_news

    def _compressed_parts(self, commit: CommitRequest) -> list[list[bool]]:
        """Say of each part whether it is compressed. One that would not shrink stayed raw."""
        if commit.compressed:
            return commit.compressed
        return [[False] * len(commit.chunks)] * len(commit.slices)

    def _is_repeat(self, chunk: Chunk, piece: Slice) -> bool:
        return piece in chunk.checksums

    def _is_covered(self, chunk: Chunk) -> bool:
        """Whether all of a chunk's bytes have landed. No key may lead to it before that."""
        return chunk.committed_bytes == chunk.page_bytes
