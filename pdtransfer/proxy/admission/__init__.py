"""Runs the queue in the proxy, with a clock and sockets.

- `dispatcher.py` lets a request wait for its turn, and passes events on to the queue.
- `rooms.py` asks the engines how much room they have.
- `tenants.py` reads a request's priority and tenant.
"""
