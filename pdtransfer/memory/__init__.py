"""Paged KV, pools of pages, and the copies between them. See docs/kernels.md."""

from pdtransfer.memory._host import checksum_bytes
from pdtransfer.memory._job import Job
from pdtransfer.memory._lane import Lane
from pdtransfer.memory._native import kernels
from pdtransfer.memory._paged import PagedKV, Region
from pdtransfer.memory._pool import Pool

__all__ = ["Job", "Lane", "PagedKV", "Pool", "Region", "checksum_bytes", "kernels"]
