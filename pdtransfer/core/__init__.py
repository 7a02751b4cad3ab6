"""The wire's messages, the page ledger, and both roles' state machines.

Nothing here has a socket, thread, tensor or clock. A machine takes an event and the time, and
appends actions to its `out` list, so production and the simulation run the same code.
"""
