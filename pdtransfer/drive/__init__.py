"""Threads that connect the state machines to sockets, NIXL and the kernels."""
