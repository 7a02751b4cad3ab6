"""The receiver's state machine. Each module imports only those below it in this list.

machine    takes the engine's calls, the messages and the time, and passes each to its owner
allocs     checks an AllocRequest, and joins the sender's ranks into one request
commits    checks a CommitRequest, and makes whole chunks readable
sessions   knows the senders, by their handshakes and heartbeats
by_key     serves an engine that reads chunks straight from the pool
pulls      renews a held request's lease, and asks its senders for it
mailbox    keeps first tokens, from a prefiller's scheduler to the decoder's
loads      finds each load and each claim its request, or the chunks that have arrived
requests   opens, completes, ends and fails requests
claims     knows the requests in the engine's queue
unpacks    copies a load's chunks into its blocks, and ends its Future
admission  says who gets pages next
turnstile  keeps one order of staged requests on all ranks
matching   says whether chunks belong to a prompt
inbound    has the records
"""
