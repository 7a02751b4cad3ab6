"""A small transformers engine on paged KV, and the launcher of `pdtransfer demo`."""
