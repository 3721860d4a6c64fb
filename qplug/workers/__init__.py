"""Runs jobs in fresh processes, here or on a cluster. Nothing here knows what a job does."""
