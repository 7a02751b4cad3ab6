"""Paged KV, pools of pages, and the copies between them. See docs/kernels.md."""
