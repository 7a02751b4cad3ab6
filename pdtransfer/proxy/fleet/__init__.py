"""The engines behind the proxy. `fleet.py` puts these parts together.

- Which there are: `discovery.py` lists their addresses (`address.py`), and `roster.py` holds an
  `Engine` (`engine.py`) for each.
- How they fare: `monitor.py` checks one's health and asks who it is (`description.py`).
  `watchdog.py` finds one that is frozen, and `breaker.py` takes out one that fails.
  `patience.py` lets the proxy's own requests wait in one that is only full.
- Which may pair: `pairing.py` has `canary.py` try a pair, and `agreement.py` compares the answers.
- Which serve a request: `chooser.py` offers the usable ones to the queue.
- Whether KV has arrived: `reports.py` matches the prefillers' reports to requests.
"""
