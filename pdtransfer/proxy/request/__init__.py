"""The way of one client request through the proxy.

A request that generates meets these, in this order:

- `forwarded.py` holds its method, path and headers, and `timeline.py` its times.
- `completion.py` reads what routing needs from its body, and builds each engine's body.
- `exchange.py` queues it for the engines that `needs.py` allows, and again if a decoder fails.
- `prefill.py` gets its KV from a prefiller to that decoder.
- `flows.py` has all that differs between the streamed and the staged flow.
- `relay.py` passes the answer on, and `usage.py` corrects the cached tokens in it.
- `resume/` lets a stream go on from another decoder.

A request that generates nothing takes the same way, with no completion and no prefill.
`broadcast.py` serves the routes that need several engines, and `realtime.py` a WebSocket.
`context.py` and `stored.py` hold what all requests share.
"""
