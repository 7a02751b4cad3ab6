"""The routing proxy, which puts prefillers and decoders behind one endpoint. It needs no torch.

One request goes this way:

1. `server.py` maps its route to the handler.
2. `handler.py` admits it, reads its body, and later writes its line in the log.
3. `request/exchange.py` takes a decoder from `fleet/chooser.py`, and starts the prefill.
4. `request/prefill.py` calls a prefiller, and waits for the reports that the KV has arrived.
5. `request/relay.py` passes the decoder's answer to the client.

Each folder imports only those below it:

- `request/` serves one client request.
- `fleet/` knows the engines: which there are, how they fare, and which may pair.
- `routing/` has the policies that choose among engines. A new one goes in `routing/policies.py`.
- `http/` knows HTTP, JSON and vLLM's APIs. A new route goes in `http/apis.py`.
"""
