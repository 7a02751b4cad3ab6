"""Sends and receives ZeroMQ frames without giving up the GIL.

These calls never block, yet pyzmq releases the GIL for each frame, and a busy engine thread then
keeps it for up to 5 ms. So we call pyzmq's own libzmq directly, where its symbols can be found.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import sys
from typing import Any

import zmq

from pdtransfer.protocol.messages import MAX_MESSAGE_BYTES

# pyzmq's enums and Python-level wrappers cost more than the calls themselves.
_NOWAIT, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_EVENTS, _POLLIN, _RCVMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.RCVMORE)
_Raw: Any = zmq.backend.Socket
# A longer frame is cut to this, and so is still seen to be over the limit.
_BUFFER_BYTES = MAX_MESSAGE_BYTES + 1


def _find_libzmq() -> Any:
    try:
        library = ctypes.PyDLL(sys.modules[_Raw.__module__].__file__, use_errno=True)
        for function in (library.zmq_send, library.zmq_recv):
            function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        library.zmq_getsockopt.argtypes = ctypes.c_void_p, ctypes.c_int, *[ctypes.c_void_p] * 2
    except (AttributeError, OSError):
        return None
    return library


_libzmq = _find_libzmq()


def readable(raw: zmq.Socket[bytes]) -> bool:
    return bool(_Raw.get(raw, _EVENTS) & _POLLIN)


class Frames:
    """For the sockets of one thread."""

    def __init__(self) -> None:
        self._buffer = mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE)  # untouched, it costs nothing
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._buffer))
        self._more = ctypes.c_int()
        self._more_arguments = ctypes.pointer(self._more), ctypes.pointer(ctypes.c_size_t(4))

    def send(self, raw: zmq.Socket[bytes], frames: tuple[bytes, ...]) -> None:
        """A message is dropped, as the network could drop it, when its socket's queue is full."""
        handle, left = raw.underlying, len(frames)
        for frame in frames:
            left -= 1
            flags = _MORE if left else _NOWAIT
            if _libzmq is None or _libzmq.zmq_send(handle, frame, len(frame), flags) < 0:
                try:
                    _Raw.send(raw, frame, flags)
                except zmq.Again:
                    return

    def receive(self, raw: zmq.Socket[bytes]) -> list[bytes] | None:
        if _libzmq is None:
            return raw.recv_multipart(_NOWAIT) if readable(raw) else None
        handle, frames = raw.underlying, list[bytes]()
        while not frames or self._more.value:
            size = _libzmq.zmq_recv(handle, self._address, _BUFFER_BYTES, _NOWAIT)
            if size >= 0:
                frames.append(self._buffer[:size])
                _libzmq.zmq_getsockopt(handle, _RCVMORE, *self._more_arguments)
            elif not frames and ctypes.get_errno() != errno.EINTR:
                return None
        return frames
