"""Runs jobs in fresh processes. Nothing here knows what a job does."""
