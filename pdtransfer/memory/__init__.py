"""Paged KV, pools of pages, and the copies between them."""
