# A decoder. Check it with its prefiller: pdtransfer check prefiller.yaml decoder.yaml
enable_pd: true
transfer_channel: nixl
pd_role: receiver

# Chunks wait here between the write and the unpack. Sizes such as 2GiB work too.
pd_buffer_size: 2147483648

# The address to bind, and one port of each kind for each tensor-parallel rank.
# Anything but loopback needs pd_secret_file on both sides, or pd_trusted_network: true.
pd_peer_host: "127.0.0.1"
pd_peer_init_port: [7300]
pd_peer_alloc_port: [7400]
