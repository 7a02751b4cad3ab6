"""The cache's formats: its messages, its namespaces, and what it writes to a drive or a store."""
