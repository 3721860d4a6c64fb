"""Reads other tools' checkpoints, with their codes as they are."""
