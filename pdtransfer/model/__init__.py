"""What a KV cache looks like and what its chunks are called: plain values and arithmetic."""
