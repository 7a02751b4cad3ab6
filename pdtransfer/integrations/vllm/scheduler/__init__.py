"""The connector's side in vLLM's scheduler: it decides what to load and to save."""
