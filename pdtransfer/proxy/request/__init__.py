"""The way of one client request through the proxy. It begins in exchange.py."""
