"""What a vLLM engine computes: its settings, its loader's files, and its requests' media."""
