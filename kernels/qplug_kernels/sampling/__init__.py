"""Draws each row's next token under top-k, top-p and min-p, in two launches."""
