"""The cache server, which answers lookups and saves from its tiers."""
