"""The engines behind the proxy: which there are, how they fare, and which may pair."""
