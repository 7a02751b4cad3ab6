"""The choice of an engine for a prompt. Nothing here has I/O or a clock."""
