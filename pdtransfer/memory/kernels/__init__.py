"""The kernels behind a stream. backend.py is the interface, and its siblings implement it."""
