"""Benchmarks. Each times pdtransfer beside a plain copy of the same bytes, in the same run."""
