"""A seeded simulation of the production state machines: `python -m tests.sim FIRST COUNT`.

Pages hold labels in place of bytes, and nothing is checksummed, so a wrong byte that only the
checksum would have stopped counts as a failure here.
"""
