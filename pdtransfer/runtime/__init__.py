"""What runs a state machine: its thread, the mover, ZeroMQ, NIXL and shared memory."""
