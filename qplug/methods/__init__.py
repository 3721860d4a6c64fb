"""Algorithms that several backends share. Each takes the number format as an argument."""
