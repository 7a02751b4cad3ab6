"""A RAM and SSD cache of whole chunks, shared by a host's engines. See docs/cache.md."""
