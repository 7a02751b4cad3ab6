"""Thin adapters for other packages, and the only importers of them."""
