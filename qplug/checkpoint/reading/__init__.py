"""Reads the checkpoints of other tools into qplug's own layers, through the hook `qplug_read_format`."""
