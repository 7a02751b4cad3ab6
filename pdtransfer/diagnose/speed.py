"""What counts as a slow transfer, and what to do about one."""

# This is 10 Gbit/s. Below it, moving an 8B model's KV takes about as long as computing it.
SLOW_BYTES_PER_S = 1.25e9
SLOW_WARNING = (
    "warning: that is under 10 Gbit/s. If the link is faster, UCX has fallen back to a slow "
    "transport: check UCX_TLS and UCX_NET_DEVICES on both sides."
)
