"""Clocks, statistics, memory and output error: how each figure of a report is taken."""
