"""An engine's side of the cache. This file imports nothing, so that index.py loads no torch."""
