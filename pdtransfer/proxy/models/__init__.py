"""The models that a fleet serves, as its engines list them.

- `targets.py` says which model's engines a request is for, and which version's.
- `adapters.py` gives each engine the adapters that were loaded through this proxy.
"""
