"""`pdtransfer replay`: a trace goes through the proxy's own queue, to modelled engines.

- `trace.py` reads a trace.
- `engine.py` models an engine's scheduler and cache, from its measured speeds.
- `run.py` runs one trace through one fleet.
- `hits.py` compares the routing policies' hits, and `sizing.py` finds the fleet that a trace needs.
"""
