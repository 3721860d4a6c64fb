"""How many tokens a decoder's cache has room for. Each new capacity costs a capture."""

from __future__ import annotations

# A generous `max_new_tokens` is seldom reached, so a new cache has room for no more than this many of them.
_FIRST_ROOM = 1024
_CAPACITY_STEP = 256


def first_capacity(prompt_length: int, max_length: int) -> int:
    """Give the capacity with which a call starts."""
    return _rounded(min(prompt_length + _FIRST_ROOM, max_length))


def next_capacity(capacity: int, max_length: int) -> int:
    """Give the capacity to which a full cache grows."""
    return _rounded(min(2 * capacity, max_length))


def _rounded(capacity: int) -> int:
    return capacity + -capacity % _CAPACITY_STEP
