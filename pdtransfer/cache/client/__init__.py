"""An engine's side of the cache. This file imports nothing, so that index.py loads no torch.

index       is the scheduler's client, which looks prompts up
client      is a rank's client, which saves and loads
saves       reserves pages at the server, and packs chunks into them
loads       locates chunks at the server, and unpacks them
share       cuts a batch of one section into runs
route       reaches the server's pages, by mapping them or through NIXL
connection  puts a client's machine on a loop
session     is that machine, which runs each operation as a generator
"""
