"""The choice of an engine for a prompt. Nothing here has I/O or a clock.

`prompts.py` turns a prompt into block ids, and a policy chooses a worker by them.

To add a policy, subclass `Policy` in `policies.py`, and name it in the table `POLICIES` there.
`--routing` then accepts that name.
"""
