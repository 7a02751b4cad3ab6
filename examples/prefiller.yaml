# A prefiller. Check it with its decoder: pdtransfer check prefiller.yaml decoder.yaml
enable_pd: true
transfer_channel: nixl
pd_role: sender

# Chunks wait here between the pack and the write. The pool lives on the KV cache's device
# unless pd_buffer_device says otherwise.
pd_buffer_size: 1073741824

# Who hears that a request's KV has arrived, unless the request names its own proxy.
pd_proxy_host: "127.0.0.1"
pd_proxy_port: 7500
