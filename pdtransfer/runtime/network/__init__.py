"""The ZeroMQ sockets, and the rules on who may listen, dial and connect."""
