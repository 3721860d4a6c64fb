"""Quicker forwards for blocks and language models, which ask each layer's runner what it can fuse."""
