"""The routing proxy, which puts prefillers and decoders behind one endpoint. It needs no torch.

One request goes this way:

1. `server.py` maps its route to the handler.
2. `handler.py` admits it, reads its body, and later writes its line in the log.
3. `request/exchange.py` waits until the queue has chosen its engines, and starts the prefill.
4. `request/prefill.py` calls a prefiller, and waits for the reports that the KV has arrived.
5. `request/relay.py` passes the decoder's answer to the client.

Each folder imports only those below it:

- `request/` serves one client request.
- `admission/` runs the queue, with a clock and sockets.
- `models/` finds a request's model and version, and keeps the engines' adapters loaded.
- `fleet/` knows the engines: which there are, how they fare, and which may pair.
- `replay/` runs a trace through the queue, to size a fleet.
- `queue/` says when a request starts and where, or that it is refused.
- `routing/` has the policies that choose among engines. A new one goes in `routing/policies.py`.
- `http/` knows HTTP, JSON and vLLM's APIs. A new route goes in `http/apis.py`.
"""
