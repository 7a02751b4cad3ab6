"""What the proxy knows of HTTP, JSON and vLLM's APIs, apart from any request or engine."""
