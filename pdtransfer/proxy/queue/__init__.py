"""The one place where requests wait, since waiting costs nothing here. It has no I/O and no clock.

The proxy, the simulation and `pdtransfer replay` all run this code.

- `ticket.py` is a request, as the queue sees it.
- `line.py` says whose turn it is: by priority, and then by fair shares between tenants.
- `station.py` says whether one engine needs work or will have room, by its own reports.
- `target.py` says whether a request can meet its target, by what `forecast.py` has learned.
- `pool.py` has a line and a target for each model, and says what is not worth a prefiller.
- `scaling.py` says how many engines a pool's load needs.
- `machine.py` puts them together: it starts a request and chooses its engines, or refuses it.
"""
