"""The cache server, which answers lookups and saves from its tiers.

server   runs the machine, with its RAM, its port and its worker threads
machine  answers each message, and keeps the claims
search   finds the longest prefix for a lookup
fetch    brings that prefix into RAM
reserve  finds pages for a save
clears   answers a clear when it will hold
claims   has the record of a lookup or a reservation, and how either gets room
"""
