"""The sender's state machine."""
