"""The OpenAI-compatible routing proxy. Nothing here imports torch."""
