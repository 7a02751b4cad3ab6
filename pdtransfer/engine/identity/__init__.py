"""What an engine computes, which decides whose KV it may use."""
