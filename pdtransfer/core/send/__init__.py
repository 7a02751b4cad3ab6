"""The sender's state machine. Each module imports only those below it in this list.

machine    takes the engine's calls, the messages and the time, and drives each request
replies    acts on what receivers answer
pipeline   takes a batch through its pack, its write and its commit
held       keeps a request until a receiver pulls it
promises   tells receivers of the requests in the engine's queue
steps      says when a step's KV may be packed, and when its Futures end
requests   starts, completes and fails requests
deadlines  says when a request has waited too long
legs       asks one receiver rank for pages, closes the leg, and reports to the proxy
batching   cuts granted chunks into batches, and lends them pages
peers      shakes hands with receivers, and sends them heartbeats
outbound   has the records
"""
