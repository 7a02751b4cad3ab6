"""The places where the cache keeps chunks: RAM, drives and the remote store."""
