"""Runs comparisons: the jobs, the worker processes that do them, and the runner that hands them out."""
