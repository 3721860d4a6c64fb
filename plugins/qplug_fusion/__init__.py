"""Forwards for the blocks of known model families, which ask each layer's runner what it can fuse."""
