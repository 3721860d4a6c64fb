"""The `bsr` backend: linear layers pruned by whole blocks."""
