"""The receiver's state machine."""
