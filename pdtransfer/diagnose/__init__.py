"""The commands that try a live set-up, and name what is wrong with it.

- `doctor.py` is `pdtransfer doctor`. It tries a pair of engines over HTTP, as the proxy would, and
  needs no torch. `counters.py` reads the prefiller's metrics for it, and `engines.py` checks each
  engine. `rounds.py` does so for many pairs and cache servers, and `through_proxy.py` asks a proxy.
- `selftest.py` is `pdtransfer check --connect`. It tries a receiver's ports, as a sender would.
- `speed.py` has what both say of a transfer's speed.
"""
